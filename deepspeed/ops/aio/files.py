"""Reads and writes tensors on a few threads, past the page cache where the file system and the alignment allow."""

import concurrent.futures
import contextlib
import errno
import mmap
import os
import weakref

import torch

ALIGNMENT = mmap.PAGESIZE  # Of addresses, offsets and lengths. No device's blocks are larger than a page.
_MOST_THREADS = 32


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Of a contiguous tensor on the host. They keep it alive."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


class File:
    """An open file. It stays open while anything is in flight."""

    def __init__(self, path: str | os.PathLike, flags: int) -> None:
        self.name = os.fspath(path)
        self.buffered = self._open(flags)
        self.direct: int | None = None
        with contextlib.suppress(OSError, AttributeError):
            self.direct = self._open(flags & ~(os.O_CREAT | os.O_EXCL) | os.O_DIRECT)

    def _open(self, flags: int) -> int:
        descriptor = os.open(self.name, flags, 0o600)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def move(self, writing: bool, memory: memoryview, offset: int, direct: bool) -> None:
        call = os.pwritev if writing else os.preadv
        while memory:
            descriptor = self.direct if direct and self.direct is not None else self.buffered
            try:
                done = call(descriptor, [memory], offset)
            except OSError as error:
                if error.errno != errno.EINVAL or descriptor == self.buffered:
                    raise OSError(error.errno, error.strerror, self.name) from None
                self.direct = None  # Some file systems open it, and refuse only now.
                continue
            if not done:
                raise OSError(errno.EIO, f"the file ends {len(memory):,} bytes or more too soon", self.name)
            memory = memory[done:]
            offset = offset + done
            direct = direct and not done % ALIGNMENT


class Request:
    def __init__(self, futures: list[concurrent.futures.Future]) -> None:
        self._futures = futures

    def wait(self) -> None:
        """Raises the first error, once every block is over."""
        futures = self._futures
        self._futures = []
        for error in [future.exception() for future in futures]:
            if error:
                raise error


class Queue:
    """Cuts requests into blocks. Each thread has one in flight, so threads are the queue's depth."""

    def __init__(self, block_size: int, depth: int) -> None:
        self._block = aligned(max(block_size, 1))
        self._threads = concurrent.futures.ThreadPoolExecutor(min(max(depth, 1), _MOST_THREADS), "deepspeed-aio")

    def submit(self, writing: bool, tensor: torch.Tensor, file: File, offset: int) -> Request:
        memory = bytes_of(tensor)
        direct = not any(number % ALIGNMENT for number in (tensor.data_ptr(), offset, len(memory)))
        return Request(
            [
                self._threads.submit(file.move, writing, memory[at : at + self._block], offset + at, direct)
                for at in range(0, len(memory), self._block)
            ]
        )
