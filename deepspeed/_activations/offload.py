"""Keeps the inputs of checkpointed calls on the host.

An input leaves while its own call runs, and comes back while the call after it is recomputed. So the device holds
those of two calls at most, and the host never waits.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import ClassVar

import torch

from deepspeed._comm.streams import Lane, Pending, streams_for


class _Away:
    last_call: ClassVar["weakref.WeakSet[_Away]"] = weakref.WeakSet()

    def __init__(self, tensor: torch.Tensor, earlier: "weakref.WeakSet[_Away]") -> None:
        self._copy = Pending()
        self._streams = streams_for(tensor.device)
        self._host = self._streams.passing(tensor)
        self._back: torch.Tensor | None = None
        self._original: torch.Tensor | None = tensor
        self._version = tensor._version
        self._intact = True
        self._copy = self._streams.copy(Lane.TO_HOST, self._host, tensor.detach())
        self._earlier = earlier

    def leave(self) -> None:
        if self._original is not None:
            self._copy.wait()
            self._intact = self._original._version == self._version
            self._original = None

    def _fetch(self) -> None:
        self.leave()
        if self._back is None:
            self._back = torch.empty_like(self._host, device=self._streams.device)
            self._copy = self._streams.copy(Lane.TO_DEVICE, self._back, self._host)

    def take(self) -> torch.Tensor:
        self._fetch()
        if not self._intact:
            raise RuntimeError("an input of a checkpointed call was modified by an inplace operation during the call")
        for earlier in self._earlier:
            earlier._fetch()
        self._copy.wait()
        tensor = self._back
        self._back = None
        assert tensor is not None
        return tensor

    def __del__(self) -> None:
        self._copy.wait()  # A prefetch that nothing used must not land in memory that has been handed on.


class _Staying:
    """Autograd does not check the version of what a hook has saved."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._version = tensor._version

    def take(self) -> torch.Tensor:
        if self._tensor._version != self._version:
            raise RuntimeError("an input of a checkpointed call was modified by an inplace operation before backward")
        return self._tensor


def _is_movable(tensor: torch.Tensor) -> bool:
    """Only activations are freed by the move; masks and weights live on. Other strides could pick other kernels."""
    if tensor.grad_fn is None or tensor.layout is not torch.strided or not streams_for(tensor.device).apart:
        return False
    return torch.empty_like(tensor, device="meta").stride() == tensor.stride()


@contextlib.contextmanager
def inputs_on_host() -> Iterator[None]:
    """Around a checkpoint. Its own hooks cover the call itself, so these see only its inputs."""
    leaving: list[_Away] = []
    earlier = _Away.last_call

    def pack(tensor: torch.Tensor) -> _Staying | _Away:
        if not _is_movable(tensor):
            return _Staying(tensor)
        leaving.append(_Away(tensor, earlier))
        return leaving[-1]

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.take()):
            yield
    finally:
        _Away.last_call = weakref.WeakSet(leaving)
        while leaving:
            leaving.pop().leave()
