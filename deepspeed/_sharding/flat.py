"""A flat buffer: parameters of one dtype, laid end to end and cut evenly across ranks."""

import enum
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from deepspeed._comm.streams import Lane, Pending
from deepspeed._comm.transport import as_bytes

from .layout import ALIGNMENT, Layout, round_up
from .offload import Offload
from .slot import Slot, own_storage
from .swap import Staged

if TYPE_CHECKING:
    from .residency import Unit

_LANES = 509  # A prime, so that moving rows or columns of a matrix moves values between lanes.


class Placement(enum.Enum):
    """What a rank keeps. A stage is a choice among these."""

    REPLICATED = "keeps and owns everything"
    RESIDENT = "keeps everything and owns its chunk"
    SHARDED = "keeps and owns its chunk"


class Flat:
    """Making one moves the slots in, but not their values: follow it with `fill`, or write the shards."""

    def __init__(
        self, slots: Sequence[Slot], placement: Placement, offload: Offload | None = None, lone: bool = False
    ) -> None:
        self.slots, self.placement, self.offload = list(slots), placement, offload
        self.lone = lone  # It holds one parameter that no engine has packed yet.
        self.unit: Unit | None = None
        self.dtype, self.transport = slots[0].dtype, slots[0].transport
        replicated = placement is Placement.REPLICATED
        self.rank, ranks = (0, 1) if replicated else (self.transport.rank, self.transport.size)
        self.layout = Layout.of([slot.numel for slot in slots], ranks, 1 if lone else ALIGNMENT)
        self.numel = sum(self.layout.sizes)
        self.whole: torch.Tensor | None = None
        self._ahead: tuple[int, Staged] | None = None  # With the epoch in which the read began.
        if placement is Placement.SHARDED and offload:
            self.shard = (offload.swap or offload).empty(self.layout.width, self.dtype)
        elif placement is Placement.SHARDED:
            self.shard = self._empty(self.layout.width)
        else:
            self.whole = self._empty(self.layout.length)
            self.shard = self.whole.narrow(0, self.rank * self.layout.width, self.layout.width)
        for index, slot in enumerate(slots):
            slot.flat, slot.index, slot.offset = self, index, self.layout.offsets[index]
            slot.start, slot.stop, _ = self.layout.owned(index, self.rank)
            slot.shard = self.owned(slot, self.shard)
            slot.whole = None if self.whole is None else own_storage(self.whole.narrow(0, slot.offset, slot.numel))

    def _empty(self, numel: int) -> torch.Tensor:
        return torch.empty(numel, dtype=self.dtype, device=self.transport.device)

    def owned(self, slot: Slot, chunk: torch.Tensor) -> torch.Tensor:
        """A slot's range in anything that is laid out like this rank's chunk."""
        start, stop, position = self.layout.owned(slot.index, self.rank)
        return chunk.narrow(0, position, stop - start)

    def fill(self, values: Sequence[torch.Tensor], from_first_rank: bool) -> None:
        """Store each slot's whole values: this rank's own, or those of the group's first rank (collective)."""
        buffer = self.transport.empty(self.layout.length, self.dtype) if self.whole is None else self.whole
        if not from_first_rank or self.transport.rank == 0:
            buffer.zero_()
            for slot, value in zip(self.slots, values, strict=True):
                buffer.narrow(0, slot.offset, slot.numel).view(slot.shape).copy_(value)
        if from_first_rank:
            (self.transport.scatter if self.whole is None else self.transport.broadcast)(buffer, 0).wait()
        if self.whole is None:
            self.shard.copy_(self.transport.chunk(buffer))

    def gather(self, buffer: torch.Tensor | None = None) -> tuple[torch.Tensor, Pending]:
        if buffer is None:
            buffer = self.transport.empty(self.layout.length, self.dtype)
        if self.offload:
            return buffer, self._gather_from_host(buffer)
        self.transport.chunk(buffer).copy_(self.shard)
        return buffer, self.transport.all_gather(buffer)

    def _gather_from_host(self, buffer: torch.Tensor) -> Pending:
        transport = self.transport
        self.read_ahead()
        ahead, self._ahead = self._ahead, None
        source = ahead[1].wait() if ahead else self.shard

        def upload_and_gather() -> None:
            transport.chunk(buffer).copy_(source, non_blocking=True)
            transport.all_gather(buffer).wait()

        return transport.streams.aside(Lane.TO_DEVICE, upload_and_gather, staged=bool(ahead))

    def read_ahead(self) -> None:
        """A gather will follow: start reading the shard, if it is in a file."""
        epoch = self.transport.streams.epoch
        if self.offload and self.offload.swap and not (self._ahead and self._ahead[0] == epoch):
            self._ahead = (epoch, Staged(self.shard))

    def take_turn(self) -> None:
        """Call before the host reads or writes the shard, unless the schedule has just settled."""
        if self.offload:
            self.transport.streams.finish()

    def publish(self) -> Pending:
        """Bring the other ranks' chunks of a resident flat up to date."""
        if self.placement is not Placement.RESIDENT:
            return Pending()
        assert self.whole is not None
        if self.whole.device == self.transport.device:
            return self.transport.all_gather(self.whole)
        buffer = self.whole.to(self.transport.device)  # `offload_states` has moved it.
        self.transport.all_gather(buffer).wait()
        self.whole.copy_(buffer)
        return Pending()

    def read(self, slots: Sequence[Slot]) -> list[torch.Tensor]:
        """Collective. The whole values of some slots of a sharded flat, each in memory of its own."""
        first = min(slot.offset for slot in slots)
        last = max(slot.offset + slot.numel for slot in slots)
        if self.lone or 2 * (last - first) >= self.layout.length:
            first = 0
            buffer, pending = self.gather(self._empty(self.layout.length) if self.lone else None)
        else:  # A merge moves twice its length, which pays for a small part only.
            buffer = self.transport.empty(round_up(last - first, ALIGNMENT), self.dtype).zero_()
            self.take_turn()
            for slot in slots:
                buffer.narrow(0, slot.offset - first + slot.start, len(slot.shard)).copy_(slot.shard)
            pending = self.transport.merge(buffer)
        pending.wait()
        views = [buffer.narrow(0, slot.offset - first, slot.numel).view(slot.shape) for slot in slots]
        return views if self.lone else [view.clone() for view in views]


def fingerprint(values: torch.Tensor) -> torch.Tensor:
    """Sums of 64-bit words by lane and by row of lanes, then the remaining bytes. It needs no copy to compare with.

    Either sum alone would miss an exchange of two words that it adds together.
    """
    raw = as_bytes(values.contiguous())
    raw = raw.clone() if raw.storage_offset() % 8 else raw
    body = len(raw) - len(raw) % (8 * _LANES)
    sums = [as_bytes(raw[:body].view(torch.int64).view(-1, _LANES).sum(axis)) for axis in (0, 1) if body]
    return torch.cat([*sums, raw[body:]])
