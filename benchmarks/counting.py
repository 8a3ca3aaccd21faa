"""Counts collectives and memory at torch's dispatcher, where nothing depends on the package's own bookkeeping."""

import collections
import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_NAMES = {"_allgather_base_": "all_gather", "_reduce_scatter_base_": "reduce_scatter", "allreduce_": "all_reduce"}


class Counter(TorchDispatchMode):
    """A collective's bytes are those of its whole buffer. Memory is followed from the first time that it is seen."""

    def __init__(self) -> None:
        super().__init__()
        self.held = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.reset()

    def reset(self) -> None:
        self.calls: collections.Counter[str] = collections.Counter()
        self.bytes: collections.Counter[str] = collections.Counter()
        self.allocations: list[int] = []
        self.host_reads = 0  # Each would make the host wait for a GPU.
        self.peak = self.held

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            inputs = _tensors([args, *(kwargs or {}).values()])
            if func.namespace == "c10d":
                name = _NAMES.get(func._opname, func._opname.strip("_"))
                self.calls[name] += 1
                self.bytes[name] += max(tensor.nbytes for tensor in inputs)
            self.host_reads += func is torch.ops.aten._local_scalar_dense.default
            old = [tensor.untyped_storage() for tensor in inputs if func._opname != "set_"]
            for storage in (tensor.untyped_storage() for tensor in _tensors(result)):
                if storage not in self._storages and storage not in old:
                    self._follow(storage)
        return result

    def _follow(self, storage: torch.UntypedStorage) -> None:
        self._storages.add(storage)
        self.allocations.append(storage.nbytes())
        self.held += storage.nbytes()
        self.peak = max(self.peak, self.held)
        weakref.finalize(storage, self._forget, storage.nbytes())

    def _forget(self, nbytes: int) -> None:
        self.held -= nbytes


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []
