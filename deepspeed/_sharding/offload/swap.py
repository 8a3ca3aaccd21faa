"""Tensors that live in a file.

Each is a mapping of its region of the file, so loads and other rare users treat it as any host tensor. Passes
and steps go round the mapping, with direct I/O into staging buffers. Linux keeps the two views coherent while they
take turns: direct I/O first writes back the dirty pages of its range, and a direct write drops the cached ones.

The file loses its name as soon as it is open, so its space comes back however the process ends.
"""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import secrets
import shutil
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from deepspeed._comm.pool import Pool
from deepspeed._comm.streams import streams_for
from deepspeed._comm.waits import Cause, waiting_for
from deepspeed.ops.aio.files import File, Queue, Request, aligned

_PREFIX = "deepspeed-swap-"
_LEAST_STAGING = 1 << 16  # The pool leaves smaller buffers to malloc, which does not align them.
_regions: dict[int, tuple["Swap", int]] = {}  # From the address of a mapping to its offset in a file.


class SwapError(OSError):
    """The swap folder is full or unusable, or its disk has failed."""


class Swap:
    def __init__(self, folder: Path, aio: Any, pinned: bool) -> None:
        self.folder = folder
        self._end = 0
        self.queue = Queue(aio.block_size, aio.queue_depth * max(aio.intra_op_parallelism, aio.thread_count))
        self.staging = Pool(lambda nbytes: streams_for().pages(nbytes, pinned).untyped_storage())
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.file = self._create()
        except OSError as error:
            raise SwapError(error.errno, f"nvme_path {folder} cannot hold a swap file: {error.strerror}") from None

    def _create(self) -> File:
        file = File(self.folder / f"{_PREFIX}{secrets.token_hex(8)}", os.O_RDWR | os.O_CREAT | os.O_EXCL)
        os.unlink(file.name)
        for other in self.folder.glob(f"{_PREFIX}{'[0-9a-f]' * 16}"):
            with contextlib.suppress(OSError):  # One that is still there a minute later has lost its process.
                if other.stat().st_mtime < os.fstat(file.buffered).st_mtime - 60:
                    other.unlink()
        return file

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Its space is reserved now, so a full disk shows here, and not in the middle of a step."""
        nbytes = aligned(numel * dtype.itemsize)
        offset = self._end
        descriptor = self.file.buffered
        if not nbytes:
            return torch.empty(0, dtype=dtype, device="cpu")
        try:
            os.posix_fallocate(descriptor, offset, nbytes)
        except OSError as error:
            os.ftruncate(descriptor, offset)  # A part may have been reserved.
            raise SwapError(
                error.errno,
                f"nvme_path {self.folder} has no room for {nbytes:,} more bytes of offloaded state ({error.strerror}; "
                f"{shutil.disk_usage(self.folder).free:,} bytes are free). Free some space, or choose another folder",
            ) from None
        self._end += nbytes
        # Python's mmap would keep a descriptor open for every tensor.
        address = _libc().mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, offset)
        if address == ctypes.c_void_p(-1).value:
            code = ctypes.get_errno()
            raise SwapError(code, f"the swap file in nvme_path {self.folder} cannot be mapped: {os.strerror(code)}")
        memory = (ctypes.c_char * nbytes).from_address(address)
        _regions[address] = (self, offset)
        weakref.finalize(memory, _free, address, nbytes, os.getpid()).atexit = False
        return torch.frombuffer(memory, dtype=dtype, count=numel)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer = ctypes.c_void_p
    size = ctypes.c_size_t
    integer = ctypes.c_int
    libc.mmap.restype = pointer
    libc.mmap.argtypes = [pointer, size, integer, integer, integer, ctypes.c_int64]
    libc.madvise.argtypes = [pointer, size, integer]
    libc.munmap.argtypes = [pointer, size]
    return libc


def _free(address: int, nbytes: int, owner: int) -> None:
    del _regions[address]
    if os.getpid() == owner:  # A forked child shares the file.
        _libc().madvise(address, nbytes, mmap.MADV_REMOVE)
    _libc().munmap(address, nbytes)


def is_swapped(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().data_ptr() in _regions


def swap_of(tensor: torch.Tensor) -> Swap | None:
    """The file in which the tensor lies, or in which the tensors lie that its class wraps."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return next(filter(None, map(swap_of, filter(torch.is_tensor, vars(tensor).values()))), None)
    return _regions[tensor.untyped_storage().data_ptr()][0] if is_swapped(tensor) else None


def _place_of(tensor: torch.Tensor) -> tuple[int, int]:
    base = tensor.untyped_storage().data_ptr()
    swap, offset = _regions[base]
    return swap.file.buffered, offset + tensor.data_ptr() - base


def read_swapped(tensor: torch.Tensor) -> torch.Tensor:
    """A flat tensor's values: a copy if it lies in a file, since pages read through the mapping stay in memory."""
    if not (tensor.numel() and tensor.is_contiguous() and is_swapped(tensor)):
        return tensor
    descriptor, offset = _place_of(tensor)
    data = bytearray(tensor.nbytes)
    if os.preadv(descriptor, [data], offset) < tensor.nbytes:
        raise SwapError(errno.EIO, "a read from the swap file in nvme_path was cut short")
    os.posix_fadvise(descriptor, offset, len(data), os.POSIX_FADV_DONTNEED)
    return torch.frombuffer(data, dtype=tensor.dtype)


def write_swapped(tensor: torch.Tensor, blocks: Iterable[memoryview]) -> None:
    """Fill a contiguous tensor in a file with these bytes, without its mapping."""
    descriptor, offset = _place_of(tensor)
    for block in blocks:
        while len(block):
            count = os.pwrite(descriptor, block, offset)
            os.posix_fadvise(descriptor, offset, count, os.POSIX_FADV_DONTNEED)  # This starts the write to the disk.
            offset += count
            block = block[count:]


class Staged:
    """A tensor's values in memory: a copy, read in the background, or the tensor itself if it is not in a file.

    One that is must begin on a page. Its last page is moved whole.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._home = self._values = tensor
        self._request: Request | None = None
        base = tensor.untyped_storage().data_ptr()
        self._swap: Swap | None = None
        if base in _regions:
            self._swap, offset = _regions[base]
            nbytes = aligned(tensor.nbytes)
            self._offset = offset + tensor.data_ptr() - base
            self._pages = self._swap.staging.empty(max(nbytes, _LEAST_STAGING), torch.uint8)[:nbytes]
            self._values = self._pages[: tensor.nbytes].view(tensor.dtype)
            self._start(writing=False)

    def _start(self, writing: bool) -> None:
        if self._swap:
            self._request = self._swap.queue.submit(writing, self._pages, self._swap.file, self._offset)

    def wait(self) -> torch.Tensor:
        request = self._request
        self._request = None
        if request and self._swap:
            try:
                with waiting_for(Cause.OFFLOAD):
                    request.wait()
            except OSError as error:
                raise SwapError(
                    error.errno,
                    f"the swap file in nvme_path {self._swap.folder} failed ({error.strerror}), so the offloaded "
                    "state cannot be trusted. Resume from a checkpoint",
                ) from error
        return self._values

    def store(self) -> None:
        """Start writing the values back. `wait` before anything else reads the tensor."""
        self._start(writing=True)
