"""Presents the files of a transformers model under the names that the model has in memory.

Most mixtures are published with a tensor for each expert and projection, where the model has one stack. A stack is then
those tensors end to end, so it is still read by range, and a rank reads only its own experts.
"""

import dataclasses
import importlib.util
import itertools
import sys
from typing import Any

import torch

from deepspeed.checkpoint.stored import StoredTensor, joined

# The conversions that only put tensors end to end, as the name and the dimension of each of their operations.
_STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def under_model_names(entries: dict[str, Any], model: torch.nn.Module, wanted: dict[str, Any]) -> dict[str, Any]:
    """Rename and stack entries by transformers' own table. One that would get no name in `wanted` stays as it is."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if not (base and isinstance(model, base) and importlib.util.find_spec("transformers.conversion_mapping")):
        return entries
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    table = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in table if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in table if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    result = dict(entries)
    sources: dict[str, dict[str, list[str]]] = {}  # For each stack and projection, the experts' keys in their order.
    for key in sorted(entries.keys() - wanted.keys(), key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted or name in entries:
            continue
        if pattern is None:
            result[name] = result.pop(key)
        elif _only_stacks(by_pattern[pattern]):
            projections = sources.setdefault(name, {each: [] for each in by_pattern[pattern].source_patterns})
            projections[pattern].append(key)
    for name, projections in sources.items():
        if stack := _stacked([[entries[key] for key in keys] for keys in projections.values()]):
            result[name] = stack
            for key in itertools.chain(*projections.values()):
                del result[key]
    return result


def _only_stacks(converter: Any) -> bool:
    return [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations] in _STACKING


def _stacked(projections: list[list[StoredTensor]]) -> StoredTensor | None:
    """None if some are missing or differ, so that the caller reports the stack as missing."""
    parts = [part for expert in zip(*projections, strict=False) for part in expert]
    if len({len(each) for each in projections}) > 1 or len({(part.shape, part.dtype) for part in parts}) > 1:
        return None
    rows, *rest = parts[0].shape
    return dataclasses.replace(joined(parts), shape=(len(projections[0]), rows * len(projections), *rest))
