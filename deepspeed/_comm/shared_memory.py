"""The transport for CPU ranks on one host: each rank reads what it needs straight from its peers' buffers.

Segments are anonymous files (memfd), so they vanish with their processes and the size of /dev/shm does not matter.
A CPU has no copy engine to overlap with, so every operation has finished when it returns.
"""

import contextlib
import itertools
import mmap
import os
import struct
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from .host import RanksOutOfStep
from .pool import Pool
from .sockets import Sockets
from .transport import DirectTransport, Pending, as_bytes, observed, sum_into

_STAGING_BYTES = 1 << 22
_FREED_IN_A_MESSAGE = 256  # This keeps a message within the length that the sockets receive.


@dataclass
class _Segment:
    number: int
    file: int | None  # The descriptor stays open until it has been sent to the peers.


class SharedMemoryTransport(DirectTransport):
    def __init__(self, group: dist.ProcessGroup, sockets: Sockets) -> None:
        super().__init__(group, torch.device("cpu"))
        self._sockets = sockets
        self._numbers = itertools.count()
        self._own: dict[int, _Segment] = {}  # This rank's segments, by address.
        self._freed: list[int] = []  # The numbers of freed segments that the peers have yet to unmap.
        self._mapped: dict[tuple[int, int], torch.UntypedStorage] = {}  # The peers' segments, by peer and number.
        self.pool = Pool(self._allocate)
        # A tensor in private memory is copied through this shared buffer, piece by piece.
        self._staging = self._allocate(_STAGING_BYTES)

    @property
    def usable(self) -> bool:
        return self._staging.data_ptr() in self._own

    def leave(self) -> None:
        super().leave()
        self._sockets.close()

    def _compare(self, digest: int) -> bool:
        message = struct.pack("q", digest)
        return all(theirs == message for theirs, _ in self._sockets.swap(message).values())

    @observed
    def all_gather(self, buffer: torch.Tensor, own: torch.Tensor | None = None) -> Pending:
        if own is not None:
            self.chunk(buffer).copy_(own)
        raw = as_bytes(buffer)
        width = len(raw) // self.size
        for start, stop in self._pieces(width):
            with self._sharing(self.chunk(raw)[start:stop]) as theirs:
                for peer, piece in theirs.items():
                    self.chunk(raw, peer)[start:stop].copy_(piece)
        return Pending()

    @observed
    def reduce_scatter(self, buffer: torch.Tensor, out: torch.Tensor, add: bool) -> Pending:
        rows = buffer.view(self.size, len(out))
        for start, stop in self._pieces(len(out), self.size * buffer.itemsize):
            with self._sharing(rows[:, start:stop]) as theirs:
                others = [piece[self.rank] for piece in theirs.values()]
                sum_into(out[start:stop], rows[self.rank, start:stop], others, add)
        return Pending()

    @observed
    def all_reduce(self, buffer: torch.Tensor) -> Pending:
        flat = buffer.view(-1)
        for start, stop in self._pieces(len(flat), flat.itemsize):
            piece = flat[start:stop]
            with self._sharing(piece) as theirs:
                # Each sum is made on one rank and copied from there, so all ranks get the same bits.
                own = piece.tensor_split(self.size)[self.rank]
                for other in theirs.values():
                    own.add_(other.tensor_split(self.size)[self.rank])
            with self._sharing(piece) as theirs:
                for peer, other in theirs.items():
                    piece.tensor_split(self.size)[peer].copy_(other.tensor_split(self.size)[peer])
        return Pending()

    @observed
    def broadcast(self, buffer: torch.Tensor, source: int) -> Pending:
        raw = as_bytes(buffer)
        return self._copy_from(source, raw, 0, len(raw))

    @observed
    def scatter(self, buffer: torch.Tensor, source: int) -> Pending:
        raw = as_bytes(buffer)
        width = len(raw) // self.size
        return self._copy_from(source, raw, self.rank * width, (self.rank + 1) * width)

    def _copy_from(self, source: int, raw: torch.Tensor, first: int, last: int) -> Pending:
        for start, stop in self._pieces(len(raw)):
            with self._sharing(raw[start:stop], needed=self.rank == source) as theirs:
                low = max(first, start)
                high = min(last, stop)
                if self.rank != source and low < high:
                    raw[low:high].copy_(theirs[source][low - start : high - start])
        return Pending()

    @staticmethod
    def _pieces(count: int, bytes_each: int = 1) -> list[tuple[int, int]]:
        """Cut `count` items into ranges that fit the staging buffer.

        A rank cannot know whether a peer's tensor needs staging, so every rank always cuts.
        """
        step = _STAGING_BYTES // bytes_each
        return [(start, min(start + step, count)) for start in range(0, count, step)]

    @contextlib.contextmanager
    def _sharing(self, piece: torch.Tensor, needed: bool = True) -> Iterator[dict[int, torch.Tensor]]:
        """Let the peers read `piece` for the length of the block. Yields a view of each peer's piece.

        needed: whether any peer will read this rank's piece. If not, it is not copied to the staging buffer.
        """
        if piece.untyped_storage().data_ptr() not in self._own:
            staged = piece.new_empty(0).set_(self._staging, 0, (piece.numel(),), (1,)).view(piece.shape)
            piece = staged.copy_(piece) if needed else staged
        segment = self._own[piece.untyped_storage().data_ptr()]
        files = []
        if segment.file is not None:  # The peers have not mapped this segment yet.
            files.append(segment.file)
            segment.file = None
        freed = self._freed[:_FREED_IN_A_MESSAGE]
        del self._freed[: len(freed)]
        fields = [piece.nbytes, segment.number, piece.storage_offset(), piece.stride(0), *freed]
        messages = self._sockets.swap(struct.pack(f"{len(fields)}q", *fields), files)
        for file in files:
            os.close(file)
        yield {peer: self._view(peer, piece, *message) for peer, message in messages.items()}
        self._sockets.swap(b"read")  # No rank may change its piece until all have read it.

    def _view(self, peer: int, like: torch.Tensor, message: bytes, files: list[int]) -> torch.Tensor:
        fields = struct.unpack_from(f"{len(message) // 8}q", message)
        if len(fields) < 4 or fields[0] != like.nbytes:
            raise RanksOutOfStep(f"rank {self.host.ranks[peer]} is in another collective than this rank")
        _, number, offset, stride, *freed = fields
        for gone in freed:
            self._mapped.pop((peer, gone), None)
        for file in files:
            self._mapped[peer, number] = _map(file)
            os.close(file)
        return like.new_empty(0).set_(self._mapped[peer, number], offset, like.shape, (stride, 1)[: like.dim()])

    def _allocate(self, nbytes: int) -> torch.UntypedStorage:
        file = None
        try:
            file = os.memfd_create("deepspeed")
            os.ftruncate(file, nbytes)
            storage = _map(file)
        except OSError:  # The system limits the size or number of files. Private memory is slower, but works.
            if file is not None:
                os.close(file)
            return torch.UntypedStorage(nbytes, device="cpu")
        self._own[storage.data_ptr()] = _Segment(next(self._numbers), file)
        weakref.finalize(storage, _forget, self._own, self._freed, storage.data_ptr())
        return storage


def _map(file: int) -> torch.UntypedStorage:
    return torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8).untyped_storage()


def _forget(own: dict[int, _Segment], freed: list[int], address: int) -> None:
    segment = own.pop(address)
    if segment.file is None:
        freed.append(segment.number)
    else:
        os.close(segment.file)
