"""Runs a region once whole and once split, on its first real input.

Names and shapes cannot tell whether the code between the layers treats each feature or head alone. This can.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from deepspeed._comm.splits import splits
from deepspeed._sharding import original_of
from deepspeed._utils.torch_internals import unrecorded

from .layout import Region
from .rules import CannotSplit

_ABSENT = object()
_WAY_OUT = 'Leave its layers whole with "partition_type": "skip", or give them the right `shape` or gather_output'


@contextlib.contextmanager
def _showing(changes: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Set attributes for a while. One in an object's own dict also hides a parameter of that name."""
    undo = []
    try:
        for holder, name, value in changes:
            undo.append((holder, name, vars(holder).get(name, _ABSENT)))
            vars(holder)[name] = value
        yield
    finally:
        for holder, name, value in reversed(undo):
            vars(holder).pop(name) if value is _ABSENT else vars(holder).update({name: value})


def _spare(value: Any) -> Any:
    """The call may write to its arguments, and a cache of keys and values would grow."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if not type(value).__name__.endswith("Cache"):
        return value
    parts = (part for layer in getattr(value, "layers", ()) for part in vars(layer).values())
    return copy.deepcopy(value, {id(part): _spare(part) for part in parts if isinstance(part, Tensor)})


def _whole_weights(region: Region) -> Iterator[tuple[Any, str, Tensor]]:
    """Collective. Yields the module, the name and the joined values of each split parameter of the region."""
    places = [(region.owner, name) for name in region.per_head]
    for layer in region.layers:
        for module in layer.module.modules():
            places += [(module, name) for name, _ in module.named_parameters(recurse=False)]
    for module, name in places:
        param = getattr(module, name)
        if split := splits.get(original_of(param)):
            yield module, name, split.join(param.detach())


@unrecorded
def prove(region: Region, hooks: Any, args: tuple, kwargs: dict) -> None:
    """Collective over the tensor-parallel group, whose ranks all come to the same verdict."""
    outputs: list[Tensor] = []

    def run() -> Tensor:
        outputs.clear()
        result = region.owner.forward(*tree_map(_spare, args), **tree_map(_spare, kwargs))
        if not outputs:  # The row layer was not called, but its weight may have been read.
            outputs.extend(leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
        return torch.cat([output.flatten().float() for output in outputs])

    calm = [(module, "training", False) for module in region.owner.modules()]
    record: Callable[..., None] = lambda _, __, output: outputs.append(output.clone())
    with torch.no_grad(), _showing(calm), region.row.module.register_forward_hook(record):
        weights = list(_whole_weights(region))
        try:
            with _showing([*weights, *region.originals, (hooks, "whole", True)]):
                expected = run()
        except Exception:
            return  # The input is at fault, or it cannot be copied. The real call will tell.
        del weights
        try:
            found = run()
        except Exception as error:  # The same input has just run on whole layers, so the split is the cause.
            raise CannotSplit(region.name, f"its forward fails on split layers ({error!r}). {_WAY_OUT}") from error
    coarse = outputs[0].element_size() < 4 or (found.is_cuda and torch.get_float32_matmul_precision() != "highest")
    if found.shape != expected.shape or (found - expected).norm() > (0.05 if coarse else 1e-3) * expected.norm():
        raise CannotSplit(region.name, f"it computes something else once its layers are split. {_WAY_OUT}")
