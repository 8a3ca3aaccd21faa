"""Tensor subclasses that wrap other tensors, as torchao's float8 and quantized weights do.

Such a *wrapper* has no memory of its own. Its *parts* are the plain tensors that its `__tensor_flatten__` names.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


def is_wrapper(tensor: object) -> bool:
    """A DTensor follows the same protocol, but its parts differ from rank to rank."""
    kind = type(tensor)
    return hasattr(kind, "__tensor_flatten__") and isinstance(tensor, Tensor) and not hasattr(kind, "device_mesh")


@dataclass(frozen=True)
class Form:
    """All of a wrapper but its parts."""

    kind: Any
    context: Any
    shape: torch.Size
    strides: tuple[int, ...]
    inner: dict[str, "Form | None"]  # By attribute. None stands for a part, and a form for a nested wrapper.

    @staticmethod
    def of(wrapper: Any) -> "Form":
        names, context = wrapper.__tensor_flatten__()
        inner = {name: Form.of(each) if is_wrapper(each := getattr(wrapper, name)) else None for name in names}
        kind = getattr(type(wrapper), "own_class", type(wrapper))
        return Form(kind, context, wrapper.shape, wrapper.stride(), inner)

    def build(self, parts: Iterable[Tensor]) -> Any:
        """A wrapper around other parts, which come in the order of `named_parts`."""
        rest = iter(parts)
        inner = {name: form.build(rest) if form else next(rest) for name, form in self.inner.items()}
        return self.kind.__tensor_unflatten__(inner, self.context, self.shape, self.strides)


def named_parts(name: str, tensor: Any) -> Iterator[tuple[str, Tensor]]:
    """A plain tensor is its own only part."""
    if not is_wrapper(tensor):
        yield name, tensor
        return
    for attribute in tensor.__tensor_flatten__()[0]:
        yield from named_parts(f"{name}.{attribute}", getattr(tensor, attribute))


def parts_of(tensor: Any) -> list[Tensor]:
    return [part for _, part in named_parts("", tensor)] if is_wrapper(tensor) else [tensor]


def plain_parameters(module: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
    """The module's parameters, with each wrapper's parts in its place."""
    for param in module.parameters(recurse):
        yield from parts_of(param)
