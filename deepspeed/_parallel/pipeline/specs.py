"""Layers that are described, and built only by the stage that runs them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from deepspeed._paths import pickled_as
from deepspeed._utils.logging import logger


@pickled_as("deepspeed.runtime.pipe.module")
class LayerSpec:
    """How to build a layer, so that only the stage that runs it has to hold it.

    Args:
        typename: A subclass of `torch.nn.Module`.
        *module_args: The positional arguments of its constructor.
        **module_kwargs: The keyword arguments of its constructor.
    """

    def __init__(self, typename: type[nn.Module], *module_args: Any, **module_kwargs: Any) -> None:
        if not (isinstance(typename, type) and issubclass(typename, nn.Module)):
            raise TypeError(f"a LayerSpec needs a subclass of torch.nn.Module and its arguments, not {typename!r:.80}")
        self.typename = typename
        self.module_args = module_args
        self.module_kwargs = module_kwargs

    def __repr__(self) -> str:
        arguments = [*map(repr, self.module_args), *(f"{key}={value!r}" for key, value in self.module_kwargs.items())]
        return f"{self.typename.__name__}({', '.join(arguments)})"

    def build(self, log: bool = False) -> nn.Module:
        """Make the layer.

        Args:
            log: Say so in the log.
        """
        if log:
            logger.info(f"Building {self!r}")
        return self.typename(*self.module_args, **self.module_kwargs)

    def builds_like(self, other: "LayerSpec") -> bool:
        """Whether two specs have the same class and arguments.

        Args:
            other: The second spec.
        """
        try:
            arguments = (self.module_args, self.module_kwargs) == (other.module_args, other.module_kwargs)
        except (RuntimeError, ValueError):  # Comparing distinct tensors or arrays gives no single truth value.
            return False
        return arguments and self.typename is other.typename


@pickled_as("deepspeed.runtime.pipe.module")
class TiedLayerSpec(LayerSpec):
    """The specs with one `key` are one module, wherever they lie.

    A spec whose class or arguments differ from the first's is a module of its own, and shares only `tied_weight_attr`.

    Args:
        key: The name of the shared module.
        typename: A subclass of `torch.nn.Module`.
        *module_args: The positional arguments of its constructor.
        forward_fn: Here, `forward_fn(module, inputs)` replaces the module's call.
        tied_weight_attr: The name or names of the weights that even such a module shares.
        **module_kwargs: The keyword arguments of its constructor.
    """

    def __init__(
        self,
        key: str,
        typename: type[nn.Module],
        *module_args: Any,
        forward_fn: Callable[..., Any] | None = None,
        tied_weight_attr: str | Sequence[str] = ("weight",),
        **module_kwargs: Any,
    ) -> None:
        super().__init__(typename, *module_args, **module_kwargs)
        self.key = key
        self.forward_fn = forward_fn
        self.tied_weight_attr = [tied_weight_attr] if isinstance(tied_weight_attr, str) else list(tied_weight_attr)


def name_of(layer: Any) -> str:
    return getattr(layer.typename if isinstance(layer, LayerSpec) else layer, "__name__", type(layer).__name__)


def trainable_sizes(layers: Sequence[Any]) -> list[int]:
    """The number of trainable elements in each layer.

    One spec of each kind is built for real and then dropped. Built on the meta device, a layer could leave empty
    tensors in a cache of its own.
    """
    known: list[tuple[LayerSpec, int]] = []

    def size(layer: Any) -> int:
        if isinstance(layer, nn.Module):
            return sum(param.numel() for param in layer.parameters() if param.requires_grad)
        if not isinstance(layer, LayerSpec):
            return 0
        found = next((numel for spec, numel in known if spec.builds_like(layer)), None)
        if found is None:
            found = size(layer.build())
            known.append((layer, found))
        return found

    with torch.random.fork_rng(devices=[]):
        return list(map(size, layers))


def given_parameters(layers: Sequence[Any]) -> dict[Tensor, str]:
    """The parameters that exist before any spec is built, in modules or in arguments, each with its first name."""
    found: dict[Tensor, str] = {}
    for index, layer in enumerate(layers):
        parts = tree_leaves((layer.module_args, layer.module_kwargs)) if isinstance(layer, LayerSpec) else [layer]
        for part in parts:
            if isinstance(part, nn.Parameter):
                found.setdefault(part, f"an argument of layer {index}")
            elif isinstance(part, nn.Module):
                for name, param in part.named_parameters(str(index)):
                    found.setdefault(param, name)
    return found
