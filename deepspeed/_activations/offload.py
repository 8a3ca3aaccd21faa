"""What autograd holds of a checkpointed call's input, and the order in which such inputs go to the host and back.

An input leaves while a call runs, and comes back while the call after its own is recomputed. So the device holds those
of a few calls at most, and the host never waits.
"""

import collections
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from deepspeed._comm.streams import Lane, Pending, streams_for
from deepspeed._utils.torch_internals import is_wrapper_subclass


def is_dense(tensor: Tensor) -> bool:
    """Whether a copy of its memory has the same strides. Other strides could pick other kernels."""
    if tensor.layout is not torch.strided or tensor.is_nested or is_wrapper_subclass(tensor):
        return False
    return torch.empty_like(tensor, device="meta").stride() == tensor.stride()


class SavedInput:
    """It lies on the device until it is told to leave."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = Pending()
        # An output that was not detached would keep its own graph alive.
        self.values: Tensor | None = tensor.detach()
        self.earlier: Iterable[SavedInput] = ()  # What backward will need next.
        self._device = tensor.device
        self._version = tensor._version  # Autograd does not check the version of what a hook has saved.
        self._is_intact = True
        self._host: Tensor | None = None
        self._back: Tensor | None = None
        self._rebuild: Callable[[Tensor], Tensor] | None = None

    def replace(self, part: Tensor, rebuild: Callable[[Tensor], Tensor]) -> None:
        """Keep only `part`, from which `rebuild` makes the input again."""
        self._check_version()
        self.values = part
        self._version = part._version
        self._rebuild = rebuild

    def start_leaving(self, pinned: bool) -> None:
        """Start the copy to the host. Follow it with `leave`."""
        values = self.values
        assert values is not None
        streams = streams_for(self._device)
        if pinned:
            self._host = streams.passing(values)
        else:
            flat = streams.host_empty(values.numel(), values.dtype, pinned=False)
            self._host = flat.as_strided(values.shape, values.stride())
        self._copy = streams.copy(Lane.TO_HOST, self._host, values)

    def leave(self) -> None:
        """Let go of the device's memory."""
        self._copy.wait()
        self._check_version()
        self.values = None

    def _check_version(self) -> None:
        if self.values is not None and self.values._version != self._version:
            self._is_intact = False

    @property
    def has_host_copy(self) -> bool:
        """Whether it has left, or started to."""
        return self._host is not None

    def _start_returning(self) -> None:
        if self.values is None and self._back is None:
            assert self._host is not None
            self._back = torch.empty_like(self._host, device=self._device)
            self._copy = streams_for(self._device).copy(Lane.TO_DEVICE, self._back, self._host)

    def take(self) -> Tensor:
        """The input, on the device. A graph that is retained may ask again."""
        self._check_version()
        if not self._is_intact:
            raise RuntimeError("a tensor that was saved for backward has been modified by an inplace operation")
        for each in (self, *self.earlier):
            each._start_returning()
        values = self.values
        if values is None:
            self._copy.wait()
            values = self._back
            self._back = None
        assert values is not None
        return self._rebuild(values) if self._rebuild else values

    def __del__(self) -> None:
        self._copy.wait()  # A copy that nothing used must not touch memory that has been handed on.


class HostQueue:
    """Sends inputs to the host in the order of their calls. It keeps none of them alive.

    pinned: whether their memory on the host is pinned. If it is not, the copies block the host.
    """

    def __init__(self, pinned: bool = True) -> None:
        self._pinned = pinned
        self._last: weakref.WeakSet[SavedInput] = weakref.WeakSet()
        self._earlier = self._last
        self._staying: collections.deque[weakref.ref[SavedInput]] = collections.deque()
        self._leaving: collections.deque[weakref.ref[SavedInput]] = collections.deque()

    def begin_call(self) -> None:
        """When backward takes an input that is added from now on, those of the call before start to return."""
        self._earlier = self._last
        self._last = weakref.WeakSet()

    def add(self, saved: SavedInput, keep: int = 0) -> list[Tensor]:
        """Start the copies of all but the newest `keep` inputs, and return their values."""
        saved.earlier = self._earlier
        self._last.add(saved)
        self._staying.append(weakref.ref(saved))
        started = []
        while len(self._staying) > keep:
            if (oldest := self._staying.popleft()()) and oldest.values is not None:
                oldest.start_leaving(self._pinned)
                self._leaving.append(weakref.ref(oldest))
                started.append(oldest.values)
        return started

    def flush(self, in_flight: int = 0) -> None:
        """Free the device of the inputs that are leaving, apart from the newest `in_flight`."""
        while len(self._leaving) > in_flight:
            if oldest := self._leaving.popleft()():
                oldest.leave()
