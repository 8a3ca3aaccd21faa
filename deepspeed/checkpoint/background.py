"""Asynchronous saves: copy the tensors to host memory, then write them from a thread."""

import atexit
import contextlib
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable

import torch

from deepspeed._comm.host import HostGroup
from deepspeed._comm.streams import streams_for
from deepspeed._utils.logging import logger
from deepspeed.accelerator import get_accelerator
from deepspeed.checkpoint.errors import CheckpointError, Peers, agree

_ALIGNMENT = 64
_MADV_WIPEONFORK = 18  # Linux's, which Python does not name.
_writers: "weakref.WeakKeyDictionary[object, Writer]" = weakref.WeakKeyDictionary()
# The saves that are running or have failed. They outlive their engines, so that a failure is still reported at exit.
_unreported: set["_Job"] = set()
os.register_at_fork(after_in_child=_unreported.clear)


class _Job:
    """Work on a thread. Once that has ended it holds only a failure, and so keeps no host copy or connection alive."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._failure: Exception | None = None
        # The thread is not a daemon, so the interpreter waits for it before it exits.
        self._thread = threading.Thread(target=self._run, args=(work,), name="deepspeed-checkpoint", daemon=False)
        _unreported.add(self)
        try:
            self._thread.start()
        except RuntimeError:
            _unreported.discard(self)
            raise

    def join(self) -> None:
        self._thread.join()

    def wait(self) -> None:
        self.join()
        _unreported.discard(self)
        failure = self._failure
        self._failure = None
        if failure is not None:
            raise failure

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            logger.error(f"An asynchronous checkpoint save failed: {error}")
            _drop_tracebacks(error)
            self._failure = error
        else:
            _unreported.discard(self)


def _drop_tracebacks(error: BaseException | None) -> None:
    """The frames of a traceback would keep all that the save was using."""
    if error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        _drop_tracebacks(error.__cause__)
        _drop_tracebacks(error.__context__)


class Writer:
    """Runs one engine's asynchronous saves, one at a time."""

    def __init__(self) -> None:
        self._peers = HostGroup()  # The thread needs its own group, since training goes on using the shared one.
        self._blocks: list[torch.Tensor] = []  # Memory for the host copy. It is reused, since fresh pages are slow.
        self._job: _Job | None = None

    def reserve(self, sizes: Iterable[int], device: torch.device) -> None:
        """Get memory for tensors of these byte sizes in the background, so that the first save need not."""
        total = sum(map(_aligned, sizes))

        def allocate() -> None:
            with contextlib.suppress(RuntimeError):  # The save tries again, and says why it cannot.
                if device.type != "cpu":
                    get_accelerator().set_device(device.index)  # A new thread starts on the first device.
                block = _host_memory(total, device)
                block[:: mmap.PAGESIZE].zero_()
                self._blocks.append(block)

        if total:
            self._job = _Job(allocate)

    def start(self, tensors: list[dict[str, torch.Tensor]], complete: Callable[[Peers], None], peers: Peers) -> None:
        """Replace the tensors in these dicts by copies, and run `complete` in the background."""
        agree(peers, lambda: self._copy(tensors))
        self._job = _Job(lambda: complete(self._peers))

    def wait(self) -> None:
        if self._job is not None:
            self._job.wait()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._blocks = []

    def _copy(self, holders: list[dict[str, torch.Tensor]]) -> None:
        entries = [(tensors, key, tensor) for tensors in holders for key, tensor in tensors.items()]
        device = next((tensor.device for *_, tensor in entries if not tensor.is_cpu), torch.device("cpu"))
        free = list(self._blocks)
        left = sum(_aligned(tensor.nbytes) for *_, tensor in entries)
        for tensors, key, tensor in sorted(entries, key=lambda entry: -entry[2].nbytes):  # Small ones fill the gaps.
            size = _aligned(tensor.nbytes)
            if all(len(room) < size for room in free):
                free = [_host_memory(left, device)]
                self._blocks += free
            at = next(index for index, room in enumerate(free) if len(room) >= size)
            place = free[at][: tensor.nbytes]
            free[at] = free[at][size:]
            left = left - size
            tensors[key] = place.view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=True)
        if device.type != "cpu":
            get_accelerator().synchronize(device.index)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _host_memory(size: int, source: torch.device) -> torch.Tensor:
    try:
        with torch.inference_mode(False):
            if source.type != "cpu":
                # torch's pinned allocator is avoided: it may round the size up to twice as much, and never frees it.
                return streams_for(source).pages(size, pinned=True)
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            # Page faults are most of the cost of a copy, and each fork of a data loader would bring them back.
            if sys.platform == "linux":
                for advice in (_MADV_WIPEONFORK, mmap.MADV_HUGEPAGE):
                    with contextlib.suppress(OSError):
                        memory.madvise(advice)
            return torch.frombuffer(memory, dtype=torch.uint8)
    except (MemoryError, OSError) as error:
        raise CheckpointError(f"There is no host memory for {size:,} bytes: turn checkpoint.async_save off") from error


def writer_of(engine: object) -> Writer:
    """The engine's writer. The first call makes it, and is collective."""
    if engine not in _writers:
        _writers[engine] = Writer()
    return _writers[engine]


def wait(engine: object) -> None:
    if engine in _writers:
        _writers[engine].wait()


def close(engine: object) -> None:
    """Wait for the engine's save, and free the host copy."""
    if engine in _writers:
        _writers[engine].close()


def join_all() -> None:
    """Let every engine's save end. A failure stays with its engine, to be raised there."""
    for job in list(_unreported):
        job.join()


def wait_for_saves() -> None:
    """Return once this process's asynchronous saves are on the disk, or raise the failure of one."""
    join_all()
    for job in list(_unreported):
        job.wait()


@atexit.register
def _report_at_exit() -> None:
    try:
        wait_for_saves()
    except Exception as error:
        logger.error(f"The last checkpoint was not saved: {error}")
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # An exception here would leave the exit status at 0.
