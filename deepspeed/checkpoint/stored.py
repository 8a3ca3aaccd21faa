"""Tensors that lie in files, read by range.

Everything goes through `read` calls rather than memory maps: an I/O error is then an exception and not a signal,
and what has been read does not stay in the process's memory.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
import xxhash

from deepspeed._sharding import read_swapped, swap_of
from deepspeed._utils.torch_internals import is_wrapper_subclass
from deepspeed.checkpoint.errors import CheckpointError, damaged, listed, missing
from deepspeed.checkpoint.filesystem import appears
from deepspeed.ops.moments import QuantizedMoment, decode

BLOCK_BYTES = 4 << 20  # One checksum covers this many bytes. Changing it would change the format.
_CACHE_BYTES = 256 << 10  # This much is read and hashed at a time, while it is still in the CPU's cache.
_STAGING_BYTES = 16 << 20
_KEPT_FILES = 128  # A process may be limited to 1,024 descriptors, and the program needs its own.
_kept: contextvars.ContextVar[dict[Path, BinaryIO] | None] = contextvars.ContextVar("kept", default=None)


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, without a copy."""
    if not tensor.numel():
        return memoryview(bytearray())
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def blocks_of(tensor: torch.Tensor) -> Iterator[memoryview]:
    """The bytes of any tensor, one checksum block at a time. Only a block at a time leaves the device or NVMe."""
    for block in tensor.detach().reshape(-1).split(BLOCK_BYTES // tensor.element_size()):
        if block.numel():
            yield memory_of(_in_host_memory(block).contiguous())


def _in_host_memory(block: torch.Tensor) -> torch.Tensor:
    if isinstance(block, QuantizedMoment) and swap_of(block) and (parts := block.parts()):
        codes, scales = map(_in_host_memory, parts)
        return decode(codes, scales, block.is_signed_moment)
    if type(block) is torch.Tensor:
        block = read_swapped(block)
    return block.cpu()


@contextlib.contextmanager
def keeping_files_open() -> Iterator[None]:
    """Inside the block, a file that has been read stays readable when another job's save deletes it."""
    kept: dict[Path, BinaryIO] = {}
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)
        for file in kept.values():
            file.close()


@contextlib.contextmanager
def open_stored(path: Path) -> Iterator[BinaryIO]:
    kept = _kept.get()
    file = kept.get(path) if kept else None
    if file is None:
        try:
            appears(path)
            file = open(path, "rb", buffering=0)  # noqa: SIM115
        except FileNotFoundError:
            raise missing(path) from None
    if kept is not None and (path in kept or len(kept) < _KEPT_FILES):
        kept[path] = file
        file.seek(0)
        yield file
    else:
        with file:
            yield file


def read_exactly(file: BinaryIO, memory: memoryview) -> None:
    while len(memory):
        count = file.readinto(memory)  # type: ignore[attr-defined]
        if not count:
            raise damaged(Path(file.name), "it is truncated")
        memory = memory[count:]


class Extent(NamedTuple):
    """Elements `start` to `stop` of a flattened tensor, which lie at byte `offset` of a file."""

    start: int
    stop: int
    path: Path
    offset: int
    checksums: Sequence[str] = ()


@dataclass
class StoredTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    extents: list[Extent] = field(default_factory=list)
    # A tensor that cannot be read by range has no extents, and this function returns all of it.
    load: Callable[[], torch.Tensor] | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def verify(self, start: int = 0, stop: int | None = None) -> None:
        """Check every block that the range touches."""
        for extent, first, last in self._cover(start, self.numel if stop is None else stop):
            self._verify_blocks(extent, first, last)

    def read(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The whole tensor, verified."""
        self.verify()
        result = torch.empty(self.shape, dtype=dtype or self.dtype, device="cpu")
        self.read_into(result)
        return result

    def read_into(self, target: torch.Tensor, start: int = 0) -> None:
        """Fill `target`, of any dtype and device, with the elements from `start` on. Call `verify` first."""
        target = target.detach()
        if self.load is not None:
            target.copy_(self.load().reshape(-1)[start : start + target.numel()].view(target.shape))
        elif not target.is_contiguous() or is_wrapper_subclass(target):
            dense = torch.empty(target.shape, dtype=self.dtype, device="cpu")
            self.read_into(dense, start)
            target.copy_(dense)
        else:
            for extent, first, last in self._cover(start, start + target.numel()):
                with open_stored(extent.path) as file:
                    file.seek(extent.offset + (first - extent.start) * self.dtype.itemsize)
                    self._fill(target.view(-1)[first - start : last - start], file)

    def cut(self, start: int, shape: Sequence[int]) -> "StoredTensor":
        """The elements from `start` on, as a tensor of that shape. The result has no checksums."""
        stop = start + math.prod(shape)
        if self.load is not None:
            return StoredTensor(tuple(shape), self.dtype, load=lambda: self.read().view(-1)[start:stop])
        size = self.dtype.itemsize
        extents = [
            Extent(first - start, last - start, extent.path, extent.offset + (first - extent.start) * size)
            for extent, first, last in self._cover(start, stop)
        ]
        return StoredTensor(tuple(shape), self.dtype, extents)

    def overlapping(self, start: int, stop: int) -> list[Extent]:
        """The extents that have some of these elements. Only `located` says where one lies in its file."""
        return [extent for extent in self.extents if extent.start < stop and extent.stop > start]

    def located(self, extent: Extent) -> Extent:
        return extent

    def _fill(self, target: torch.Tensor, file: BinaryIO) -> None:
        if target.is_cpu and target.dtype == self.dtype:
            read_exactly(file, memory_of(target))
            return
        length = min(target.numel(), _STAGING_BYTES // self.dtype.itemsize)
        staging = torch.empty(length, dtype=self.dtype, device="cpu")
        for part in target.split(length):
            read_exactly(file, memory_of(staging[: len(part)]))
            part.copy_(staging[: len(part)])

    def _cover(self, start: int, stop: int) -> Iterator[tuple[Extent, int, int]]:
        """The extents that together hold the range, each with the part to take from it."""
        if self.load is not None or start == stop:
            return
        ordered = sorted(self.overlapping(start, stop))
        # Node-local checkpoints repeat some ranges on every node: take the copy that is here.
        if any(left.stop > right.start for left, right in zip(ordered, ordered[1:], strict=False)):
            ordered = [extent for extent in ordered if extent.path.exists()] or ordered
        for extent in ordered:
            if extent.start <= start < min(extent.stop, stop):
                yield self.located(extent), start, min(extent.stop, stop)
                start = extent.stop
        if start < stop:
            files = sorted({str(extent.path) for extent in self.overlapping(0, self.numel)})
            raise CheckpointError(
                f"The checkpoint is incomplete: elements {start} to {stop} are in none of {listed(files, 4)}"
            )

    def _verify_blocks(self, extent: Extent, first: int, last: int) -> None:
        size = self.dtype.itemsize
        total = (extent.stop - extent.start) * size
        blocks = range((first - extent.start) * size // BLOCK_BYTES, -(-(last - extent.start) * size // BLOCK_BYTES))
        with open_stored(extent.path) as file:
            if not extent.checksums:  # Without checksums, all that can be checked is that the file opens.
                return
            for block in blocks:
                offset = extent.offset + block * BLOCK_BYTES
                length = min(BLOCK_BYTES, total - block * BLOCK_BYTES)
                verify_bytes(file, offset, length, extent.checksums[block])


def verify_bytes(file: BinaryIO, offset: int, length: int, expected: str) -> None:
    digest = xxhash.xxh3_64()
    memory = memoryview(bytearray(min(length, _CACHE_BYTES)))
    file.seek(offset)
    for done in range(0, length, _CACHE_BYTES):
        part = memory[: length - done]
        read_exactly(file, part)
        digest.update(part)
    if digest.hexdigest() != expected:
        reason = f"bytes {offset} to {offset + length} fail their checksum (altered, or from another save)"
        raise damaged(Path(file.name), reason)


def joined(parts: Sequence[StoredTensor]) -> StoredTensor:
    """One flat tensor that holds the parts end to end."""
    total = sum(part.numel for part in parts)
    if any(part.load is not None for part in parts):
        return StoredTensor((total,), parts[0].dtype, load=lambda: torch.cat([part.read().view(-1) for part in parts]))
    extents = []
    base = 0
    for part in parts:
        extents += [extent._replace(start=base + extent.start, stop=base + extent.stop) for extent in part.extents]
        base += part.numel
    return StoredTensor((total,), parts[0].dtype, extents)
