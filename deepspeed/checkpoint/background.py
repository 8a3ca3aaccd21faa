"""Asynchronous saves: copy the tensors to host memory, then write them from a thread."""

import atexit
import contextlib
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

from deepspeed.accelerator import get_accelerator
from deepspeed.checkpoint.errors import Peers, agree
from deepspeed.comm.host import HostGroup
from deepspeed.utils.logging import logger

_ALIGNMENT = 64
_writers: "weakref.WeakKeyDictionary[object, Writer]" = weakref.WeakKeyDictionary()
_unreported: set["Writer"] = set()  # Outlives the engines, so that a failure is still there at exit.
os.register_at_fork(after_in_child=_unreported.clear)


class Writer:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._peers = HostGroup(group)  # The thread's own, as training goes on using the shared one.
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")  # Kept, since fresh pages are slow.
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    def start(self, tensors: dict[str, torch.Tensor], complete: Callable[[Peers], None], peers: Peers) -> None:
        """Replace `tensors` by copies, and run `complete` in the background."""
        agree(peers, lambda: self._copy(tensors))
        # Not a daemon: the interpreter waits for it before it exits.
        self._thread = threading.Thread(target=self._run, args=(complete,), name="deepspeed-checkpoint", daemon=False)
        _unreported.add(self)
        self._thread.start()

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None

    def wait(self) -> None:
        self.join()
        _unreported.discard(self)
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _run(self, complete: Callable[[Peers], None]) -> None:
        try:
            complete(self._peers)
        except Exception as error:
            logger.error(f"An asynchronous checkpoint save failed: {error}")
            self._failure = error

    def _copy(self, tensors: dict[str, torch.Tensor]) -> None:
        sizes = [tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors.values()]
        on_device = any(not tensor.is_cpu for tensor in tensors.values())
        if len(self._memory) < sum(sizes):
            self._memory = self._memory.new_empty(0)
            self._memory = _host_memory(sum(sizes), pinned=on_device)
        offset = 0
        for (key, tensor), size in zip(list(tensors.items()), sizes, strict=True):
            place = self._memory[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            tensors[key] = place.copy_(tensor, non_blocking=True)
            offset += size
        if on_device:
            get_accelerator().synchronize()


def _host_memory(size: int, pinned: bool) -> torch.Tensor:
    with torch.inference_mode(False):
        if pinned:
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)  # Page faults are most of the cost of the first copy.
        return torch.frombuffer(memory, dtype=torch.uint8)


def writer_of(engine: object, group: dist.ProcessGroup | None) -> Writer:
    """Collective on first use."""
    if engine not in _writers:
        _writers[engine] = Writer(group)
    return _writers[engine]


def wait(engine: object) -> None:
    if engine in _writers:
        _writers[engine].wait()


def join_all() -> None:
    """Let every engine's save end. A failure stays with its engine, to be raised there."""
    for writer in list(_unreported):
        writer.join()


def wait_for_saves() -> None:
    """Return once this process's asynchronous saves are on the disk, or raise the failure of one."""
    join_all()
    for writer in list(_unreported):
        writer.wait()


@atexit.register
def _report_at_exit() -> None:
    try:
        wait_for_saves()
    except Exception as error:
        logger.error(f"The last checkpoint was not saved: {error}")
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # An exception here would leave the exit status at 0.
