"""Sees all the work that a step gives to a device: torch's operators, collectives, and this package's own kernels."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# These operators change only what the host knows of a tensor, although their schemas do not call them views.
_ONLY_METADATA = ("set_", "_unsafe_view", "_has_compatible_shallow_copy_type", "record_stream", "resize_")
# These are part of another collective or carry no data. A send stands for its receive too.
_NOT_COLLECTIVES = ("recv_", "barrier", "wait_tensor", "_wrap_tensor_autograd")

# How often a kernel passes over each tensor of a row. An update reads the gradient, and reads and writes the parameter,
# its 16-bit copy and the two states.
_PASSES = {"step": (2, 1, 2, 2, 2), "sum_of_squares": (1,)}


class Watcher(TorchDispatchMode):
    """Runs each operator, and then reports it to the method for its kind. Views and allocations are not reported."""

    def on_launch(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """An operator has written memory."""

    def on_collective(self, operator: Any, args: tuple[Any, ...], result: Any) -> None:
        """A collective has been issued."""

    def on_host_read(self) -> None:
        """The host has read a value, for which it would have waited on a GPU."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor then runs, and the operators on its local tensors come back here.
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():  # A sharded parameter must not take the watching for a use.
            result = func(*args, **kwargs)
            kind = _kind_of(func)
            if kind == "launch":
                self.on_launch(func, args, kwargs, result)
            elif kind == "collective":
                self.on_collective(func, args, result)
            elif kind == "host read":
                self.on_host_read()
        return result


@functools.cache
def _kind_of(operator: Any) -> str | None:
    name = operator._opname
    if operator.namespace in ("c10d", "_c10d_functional"):
        return None if name in _NOT_COLLECTIVES else "collective"
    if name == "_local_scalar_dense":
        return "host read"
    if operator.namespace in ("profiler", "prim") or operator.is_view or "empty" in name or name in _ONLY_METADATA:
        return None
    return "launch"


def tensors_of(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
    return []


@contextlib.contextmanager
def own_kernels(report: Callable[[int], None]) -> Iterator[None]:
    """Report the bytes that each of this package's kernels moves. They run outside torch's dispatcher."""
    from deepspeed.ops.native import Table

    def watch(name: str) -> Any:
        method = getattr(Table, name)

        def watched(table: Table, *args: Any, **kwargs: Any) -> Any:
            if table.has_work:
                report(_bytes_moved(table, _PASSES[name]))
            return method(table, *args, **kwargs)

        return mock.patch.object(Table, name, watched)

    with watch("step"), watch("sum_of_squares"):
        yield


def _bytes_moved(table: Any, passes: tuple[int, ...]) -> int:
    rejected = set(table.rejected)  # These rows go through torch's operators, and are seen there.
    width = len(passes)
    total = 0
    for row in range(table._rows):
        if row in rejected:
            continue
        tensors = table._tensors[row * width : (row + 1) * width]
        # A rule with a single state lists it twice.
        distinct = {id(tensor): (tensor, count) for tensor, count in zip(tensors, passes, strict=True)}
        total += sum(count * tensor.nbytes for tensor, count in distinct.values() if tensor is not None)
    return total
