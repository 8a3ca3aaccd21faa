"""The one owner of streams, events and pinned memory. Two rules make its users right:

1. The device touches a buffer, or lets go of it, only after `Pending.wait()`, which does not block the host.
2. The host touches offloaded memory only after `Streams.finish()`, which does. A step calls it once, through `read`.

What this rests on, as torch 2.6 and 2.13 state it in the headers and docstrings that they ship:

- An asynchronous collective runs on NCCL's own stream, after what the current stream held when it was issued.
  `wait()` blocks the stream that is current then, and not the host (ProcessGroupNCCL.hpp).
- The caching allocator reuses a block on the stream that allocated it as soon as its last tensor dies
  (`Tensor.record_stream`). So a side stream starts by waiting for the compute stream, which may still be using the
  block under an older name, and a `Pending` holds the buffers until the compute stream has waited in turn.
  Memory then comes back at a known point, which it does not with `record_stream`.
- NCCL's buffers are protected by `record_stream` in 2.6, and by references that last until `wait()` in 2.13.
  Rule 1 needs neither. A backend may have buffers of its own, made on the compute stream and read inside `wait()`,
  as gloo's reduce-scatter does. So a job that waits for an earlier collective holds its `Pending`, and that its work.
- The pinned allocator rounds sizes up to a power of two and keeps what is freed; it delays reuse until a
  non-blocking copy is over (CachingHostAllocator.h). That suits activations. Lasting buffers would waste up to half,
  so they are registered with the driver instead, and nothing but rule 2 protects them.

tests/offload/delayed.py stands in for `torch.cuda` here, and checks both rules on a CPU.
"""

import collections
import enum
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from deepspeed.accelerator import get_accelerator

from .waits import Cause, waiting_for

_MOST_STAGED = 2  # Staging buffers that the device may have yet to read.
_WORTH_REGISTERING = 1 << 16
MOST_PEEKED_BYTES = 1 << 23


class Pending:
    """An operation in flight, together with the buffers that it needs. `kept` lasts beyond the wait."""

    def __init__(self, finish: Callable[[], None] | None = None, kept: object = None) -> None:
        self._finish = finish
        self._kept = kept

    def wait(self) -> None:
        finish = self._finish
        self._finish = None
        if finish:
            finish()


class Lane(enum.Enum):
    """A side stream for each direction, since the bus carries both at once."""

    TO_DEVICE = enum.auto()
    TO_HOST = enum.auto()


class Streams:
    """For a CPU, where the device's memory is the host's and everything is over when it returns."""

    apart = False  # Whether host and device have memories of their own.

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.epoch = 0  # Counts the host's turns. What was read from offloaded memory in an earlier one may be stale.

    def aside(self, lane: Lane, job: Callable[[], object], staged: bool = False) -> Pending:
        """Queue the job's work on a side stream, after all the work so far. Its closure must hold its buffers.

        staged: it reads a host buffer that will be reused, so the closure is kept until the host knows that it is over.
        """
        job()
        return Pending()

    def copy(self, lane: Lane, target: torch.Tensor, source: torch.Tensor) -> Pending:
        return self.aside(lane, lambda: target.copy_(source, non_blocking=True))

    def joined(self, pending: Pending) -> Pending:
        """The same operation, for which the stream that is current now waits too, whichever stream waits for it."""
        return pending

    def finish(self) -> None:
        """Block the host until every job is over."""
        self.epoch += 1

    def read(self, values: torch.Tensor) -> list[float]:
        """`finish`, and fetch a small vector in the same wait."""
        landing = self.passing(values)
        self.copy(Lane.TO_HOST, landing, values)
        self.finish()
        return landing.tolist()

    def mark(self) -> Any:
        """The moment at which compute gets this far, or None inside the job of a side stream."""
        return time.perf_counter()

    def milliseconds(self, start: Any, end: Any) -> float:
        """The time between two marks. The host waits until compute has reached them."""
        return 1000 * (end - start)

    def start_reading(self, values: torch.Tensor) -> Callable[[], list]:
        """Start fetching a small vector. The function that is returned waits for it, and for no later work."""
        return values.tolist

    def mark_writes(self) -> None:
        """`peek` will see what the device has been asked to write so far."""

    def peek(self, raw: torch.Tensor) -> torch.Tensor:
        """For any thread. A host copy of some bytes, which waits for no work that came after `mark_writes`."""
        return raw.clone()

    def host_empty(self, numel: int, dtype: torch.dtype, pinned: bool) -> torch.Tensor:
        """Lasting host memory."""
        return torch.empty(numel, dtype=dtype, device="cpu")

    def passing(self, like: torch.Tensor) -> torch.Tensor:
        """Short-lived host memory, pinned, with the strides of a dense tensor."""
        return torch.empty_like(like, device="cpu", pin_memory=self.device.type == "cuda")

    def pages(self, nbytes: int, pinned: bool) -> torch.Tensor:
        """Bytes that begin on a page, as direct I/O needs."""
        return torch.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), dtype=torch.uint8)


class DeviceStreams(Streams):
    apart = True

    def __init__(self, device: torch.device, cuda: Any = torch.cuda) -> None:
        super().__init__(device)
        self._cuda = cuda
        self._lanes: dict[Lane, Any] = {}
        self._last: dict[Lane, Any] = {}  # The event of each lane's last job, unless the host has seen it.
        self._staged: collections.deque[tuple[Any, object]] = collections.deque()
        self._written: Any = None
        self._peeking = threading.Lock()
        self._peek_lane: tuple[Any, torch.Tensor] | None = None

    def aside(self, lane: Lane, job: Callable[[], object], staged: bool = False) -> Pending:
        cuda = self._cuda
        if lane not in self._lanes:
            self._lanes[lane] = cuda.Stream(self.device)
        stream = self._lanes[lane]
        stream.wait_stream(cuda.current_stream(self.device))
        with cuda.stream(stream):
            job()
        done = self._last[lane] = stream.record_event()
        if staged:
            self._staged.append((done, job))
            if len(self._staged) > _MOST_STAGED:
                with waiting_for(Cause.OFFLOAD):
                    self._staged[0][0].synchronize()
                self._staged.popleft()

        def join(keep: object = job) -> None:
            with waiting_for(Cause.OFFLOAD):
                cuda.current_stream(self.device).wait_event(done)

        return Pending(join)

    def joined(self, pending: Pending) -> Pending:
        issuer = self._cuda.current_stream(self.device)

        def wait() -> None:
            pending.wait()
            waiter = self._cuda.current_stream(self.device)
            if waiter != issuer:
                issuer.wait_stream(waiter)

        return Pending(wait)

    def finish(self) -> None:
        super().finish()
        if self._last:
            _, last = self._last.popitem()
            if self._last:  # One wait stands for both lanes.
                lane, _ = self._last.popitem()
                self._lanes[lane].wait_event(last)
                last = self._lanes[lane].record_event()
            with waiting_for(Cause.OFFLOAD):
                last.synchronize()
            self._staged.clear()

    def mark(self) -> Any:
        stream = self._cuda.current_stream(self.device)
        if stream in self._lanes.values():
            return None
        return stream.record_event(self._cuda.Event(enable_timing=True))

    def milliseconds(self, start: Any, end: Any) -> float:
        end.synchronize()
        return start.elapsed_time(end)

    def start_reading(self, values: torch.Tensor) -> Callable[[], list]:
        landing = self.passing(values)
        copy = self.copy(Lane.TO_HOST, landing, values)
        done = self._last[Lane.TO_HOST]

        def read(keep: Pending = copy) -> list:
            done.synchronize()
            return landing.tolist()

        return read

    def mark_writes(self) -> None:
        if self._peek_lane is None:
            # An allocation can wait for the device, which by then may be in a collective that waits for the reader.
            landing = self.passing(torch.empty(MOST_PEEKED_BYTES, dtype=torch.uint8, device="meta"))
            self._peek_lane = self._cuda.Stream(self.device), landing
        self._written = self._cuda.current_stream(self.device).record_event()

    def peek(self, raw: torch.Tensor) -> torch.Tensor:
        assert self._peek_lane is not None
        stream, landing = self._peek_lane
        self._written.synchronize()
        if raw.device.type == "cpu":
            return raw.clone()
        with self._peeking, self._cuda.stream(stream):
            copy = landing[: len(raw)].copy_(raw, non_blocking=True)
            stream.record_event().synchronize()
            return torch.empty(len(raw), dtype=torch.uint8, device="cpu").copy_(copy)

    def host_empty(self, numel: int, dtype: torch.dtype, pinned: bool) -> torch.Tensor:
        nbytes = numel * dtype.itemsize
        if pinned and nbytes >= _WORTH_REGISTERING:
            return self.pages(nbytes, pinned).view(dtype)
        return torch.empty(numel, dtype=dtype, device="cpu", pin_memory=pinned)

    def pages(self, nbytes: int, pinned: bool) -> torch.Tensor:
        if not pinned:
            return super().pages(nbytes, pinned)
        memory = mmap.mmap(-1, nbytes)  # Shared, or forking a data loader's worker would copy every pinned page.
        lease = memoryview(memory)  # It dies with the last tensor, while the memory is still mapped.
        tensor = torch.frombuffer(lease, dtype=torch.uint8)
        if status := int(self._cuda.cudart().cudaHostRegister(tensor.data_ptr(), nbytes, 0)):
            raise MemoryError(f'could not pin {nbytes:,} bytes (CUDA error {status}); try "pin_memory": false')
        weakref.finalize(lease, self._unpin, tensor.data_ptr(), os.getpid(), memory).atexit = False
        return tensor

    def _unpin(self, address: int, owner: int, memory: mmap.mmap) -> None:
        if os.getpid() == owner:
            for stream in self._lanes.values():
                stream.synchronize()
            self._cuda.cudart().cudaHostUnregister(address)


_by_device: dict[torch.device, Streams] = {}


def streams_for(device: torch.device | None = None) -> Streams:
    device = device or torch.device(get_accelerator().current_device_name())
    if device not in _by_device:
        _by_device[device] = (DeviceStreams if device.type == "cuda" else Streams)(device)
    return _by_device[device]
