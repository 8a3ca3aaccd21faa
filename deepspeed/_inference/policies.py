"""Where inference splits other layers than training would: for a few families, and by an `injection_policy`."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from deepspeed._config.base import DeepSpeedConfigError
from deepspeed._config.tensor_parallel import LayerSpec, PartitionConfig, TensorParallelConfig
from deepspeed._parallel.tensor.rules import CannotSplit, Rule, is_conv1d, rules_for

# These bias attention head by head, so it cannot compute on split activations. It stays whole, which saves
# a collective or more in each layer for every token.
_WHOLE_ATTENTION = {"bloom falcon": r"self_attention", "t5 mt5": r"(Self|EncDec)Attention"}


def _spec(pattern: str, kind: str, **more: Any) -> LayerSpec:
    return LayerSpec.model_validate({"patterns": [f"{pattern}$"], "partition_type": kind, **more})


def _linear_layers(model: nn.Module, block_class: type[nn.Module]) -> Iterator[str]:
    for prefix, block in model.named_modules():
        if not isinstance(block, block_class):
            continue
        for name, layer in block.named_modules(prefix=prefix):
            if (isinstance(layer, nn.Linear) or is_conv1d(layer)) and ".lora_" not in name:
                yield name.removesuffix(".base_layer")


def _from_policy(model: nn.Module, policy: Mapping[Any, Any]) -> Iterator[tuple[str, str]]:
    """A policy names the row layers of a class of block. The block's other linear layers are the columns."""
    for block_class, given in policy.items():
        rows = tuple(given) if isinstance(given, (tuple, list)) else (given,)
        if not (isinstance(block_class, type) and rows and all(isinstance(row, str) for row in rows)):
            raise DeepSpeedConfigError(
                f"injection_policy must map a class of module to its row layers' names, not {block_class} to {given!r}"
            )
        names = list(_linear_layers(model, block_class))
        if absent := [row for row in rows if not any(name.endswith(row) for name in names)]:
            raise DeepSpeedConfigError(
                f"injection_policy names {absent[0]!r}, but the model has no such layer in a {block_class.__name__}"
            )
        yield from ((name, "row" if name.endswith(rows) else "column") for name in names)


def section_for(model: nn.Module, given: PartitionConfig, policy: Mapping[Any, Any] | None) -> TensorParallelConfig:
    """The first match counts: the user's specs, then what is known of the model, then the policy."""
    specs = list(given.layer_specs)
    if given.use_default_specs:
        for families, name in _WHOLE_ATTENTION.items():
            specs.append(_spec(rf"(.*\.)?{name}\.\w+", "skip", model_types=families.split()))

    def section(**changes: Any) -> TensorParallelConfig:
        return TensorParallelConfig(partition_config=given.model_copy(update={"layer_specs": specs, **changes}))

    if policy:
        known: dict[str, Rule] = {}  # A policy cannot say that a layer is fused, and these rules can.
        with contextlib.suppress(CannotSplit):
            known = rules_for(model, section(strict_mode=False))
        specs += [_spec(re.escape(name), kind) for name, kind in _from_policy(model, policy) if name not in known]
    return section()
