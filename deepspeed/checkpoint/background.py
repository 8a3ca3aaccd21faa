"""Asynchronous saves: copy the tensors, then write them from a thread.

The copy is in host memory, except that what is offloaded to NVMe is copied within its swap file.
"""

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
from deepspeed._sharding import Swap, SwapError, swap_of, write_swapped
from deepspeed._utils.logging import logger, warn_once
from deepspeed.accelerator import get_accelerator
from deepspeed.checkpoint.errors import CheckpointError, Peers, share
from deepspeed.checkpoint.stored import blocks_of

_Entry = tuple[dict[str, torch.Tensor], str, torch.Tensor]  # A tensor, and where a save refers to it.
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
        # The room for the copy in each swap file, and under None in memory. It is reused, since fresh pages are slow.
        self._blocks: dict[Swap | None, list[torch.Tensor]] = {}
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
                self._blocks[None] = [block]

        if total:
            self._job = _Job(allocate)

    def start(self, tensors: list[dict[str, torch.Tensor]], complete: Callable[[Peers], None], peers: Peers) -> bool:
        """Collective. Replace the tensors in these dicts by copies, and run `complete` in the background.

        It returns False, and starts nothing, if some rank's swap folder has no room for the copy.
        """
        if shortage := next(filter(None, share(peers, lambda: self._copy(tensors))), None):
            if peers.rank == 0:
                warn_once(f"Saves hold up training in spite of checkpoint.async_save: {shortage}")
            return False
        self._job = _Job(lambda: complete(self._peers))
        return True

    def wait(self) -> None:
        if self._job is not None:
            self._job.wait()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._blocks = {}

    def _copy(self, holders: list[dict[str, torch.Tensor]]) -> str | None:
        """If a swap folder is too full, it copies nothing and returns the reason."""
        entries = [(tensors, key, tensor) for tensors in holders for key, tensor in tensors.items()]
        entries.sort(key=lambda entry: -entry[2].nbytes)  # Small ones fill the gaps.
        device = next((tensor.device for *_, tensor in entries if not tensor.is_cpu), torch.device("cpu"))
        by_home: dict[Swap | None, list[_Entry]] = {}
        for entry in entries:
            by_home.setdefault(swap_of(entry[2]), []).append(entry)
        try:
            places = {home: self._places(home, [t for *_, t in own], device) for home, own in by_home.items()}
        except SwapError as error:
            return error.strerror
        for home, own in by_home.items():
            for (tensors, key, tensor), place in zip(own, places[home], strict=True):
                if home is None:
                    place.copy_(tensor, non_blocking=True)
                else:
                    write_swapped(place, blocks_of(tensor))
                tensors[key] = place
        if device.type != "cpu":
            get_accelerator().synchronize(device.index)
        return None

    def _places(self, home: Swap | None, tensors: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        """Room for a copy of each tensor."""
        blocks = self._blocks.setdefault(home, [])
        free = list(blocks)
        left = sum(_aligned(tensor.nbytes) for tensor in tensors)
        places = []
        for tensor in tensors:
            size = _aligned(tensor.nbytes)
            if all(len(room) < size for room in free):
                free = [home.empty(left, torch.uint8) if home else _host_memory(left, device)]
                blocks += free
            at = next(index for index, room in enumerate(free) if len(room) >= size)
            places.append(free[at][: tensor.nbytes].view(tensor.dtype).view(tensor.shape))
            free[at] = free[at][size:]
            left = left - size
        return places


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
