"""Lets LAMB and Muon compute on whole parameters, of which ZeRO and tensor parallelism leave each rank a piece.

Sums take one all-reduce. For a function of a whole matrix, the matrices are dealt out to the ranks in *rounds*:

    pieces    rank 0: aaaaab    rank 1: bbbbcc
    dealt     rank 0: aaaaa     rank 1: bbbbb cc     one all-to-all; each rank computes, and another goes back

The ranks of a tensor-parallel group deal alike, from the whole shapes, and so meet to join their slices.
"""

import heapq
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deepspeed._comm import collectives as comm
from deepspeed._comm import groups
from deepspeed._comm.host import host_group
from deepspeed._comm.splits import splits
from deepspeed._comm.transport import Transport
from deepspeed.ops.whole import Pieces, Source, Transform

from .flat import Placement
from .slot import Slot
from .update import Updater
from .utils import ZeRORuntimeException

_HAND = 1 << 25  # The most elements that a rank is dealt in a round, unless one matrix has more.
_Round = list[list[Slot]]  # Each rank's hand.


class _Team(NamedTuple):
    """Parameters that travel together."""

    transport: Transport
    replicated: bool
    dtype: torch.dtype


class ShardedPieces(Pieces):
    """A tensor that is not one of the updater's masters is whole, as all are once that has closed."""

    def __init__(self, updater: Updater) -> None:
        self._updater = weakref.ref(updater)  # The client's optimizer may outlive the engine.
        self._hand = min(updater.model.config.zero_config.reduce_bucket_size, _HAND)
        self._known: dict[int, Slot] = {}
        _check_slices(updater)

    @property
    def _masters(self) -> dict[Slot, Tensor]:
        return updater.masters if (updater := self._updater()) else {}

    def _slot(self, tensor: Tensor) -> Slot | None:
        if len(self._known) != len(masters := self._masters):  # They are added to, or all dropped.
            self._known = {id(master): slot for slot, master in masters.items()}
        return self._known.get(id(tensor))

    def parameter(self, tensor: Tensor) -> Tensor:
        return slot.param if (slot := self._slot(tensor)) else tensor

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return _whole_shape(slot) if (slot := self._slot(tensor)) else super().shape(tensor)

    def zeros(self, tensor: Tensor, key: str) -> Tensor:
        if self._slot(tensor) and (updater := self._updater()):
            return updater.empty_state(tensor, key, tensor.dtype).zero_()
        return super().zeros(tensor, key)

    def empty_gradients(self) -> dict[Tensor, Tensor]:
        return {
            master: torch.empty_like(master)
            for slot, master in self._masters.items()
            if not master.numel() and slot.bucket and slot.bucket.gradient(slot) is not None
        }

    def _teams(self, tensors: Sequence[Tensor]) -> dict[_Team, list[Slot]]:
        """In an order that all ranks share, which the optimizer's need not be."""
        teams: dict[_Team, list[Slot]] = {}
        for slot in sorted(filter(None, map(self._slot, tensors)), key=lambda s: (-s.flat.transport.size, s.key)):
            team = _Team(slot.flat.transport, slot.flat.placement is Placement.REPLICATED, self._masters[slot].dtype)
            teams.setdefault(team, []).append(slot)
        return teams

    def totals(self, tensors: Sequence[Tensor], rows: Tensor) -> Tensor:
        found = dict(zip(tensors, rows, strict=True))
        for (transport, replicated, _), slots in self._teams(tensors).items():
            masters = [self._masters[slot] for slot in slots]
            table = torch.stack([found[master] for master in masters]).to(transport.device)
            if not replicated and transport.size > 1:
                transport.all_reduce(table).wait()
            if split := next((splits[slot.param] for slot in slots if slot.param in splits), None):
                if split.group.rank():  # What is not split takes the first rank's sums, so that its copies stay equal.
                    table[[index for index, slot in enumerate(slots) if slot.param not in splits]] = 0
                comm.all_reduce(table, group=split.group)
            found.update(zip(masters, table.to(rows.device), strict=True))
        return torch.stack(list(found.values()))

    def transformed(
        self, tensors: Sequence[Tensor], source: Source, transform: Transform
    ) -> Iterator[tuple[Tensor, Tensor]]:
        yield from super().transformed([t for t in tensors if not self._slot(t)], source, transform)
        masters = self._masters
        for team, slots in self._teams(tensors).items():
            for hands in _deal(slots, team.transport.size, self._hand):
                own = hands[team.transport.rank]
                pieces = {slot: source(masters[slot]).reshape(-1) for hand in hands for slot in hand}
                wholes = {slot: pieces[slot] for slot in own} if team.replicated else _collect(team, hands, pieces)
                del pieces
                for slot in own:
                    values, split = wholes[slot].to(team.transport.device).view(slot.shape), splits.get(slot.param)
                    values = transform(masters[slot], split.join(values) if split else values)
                    wholes[slot] = (split.take(values) if split else values).reshape(-1)
                for slot, piece in (_broadcast if team.replicated else _hand_back)(team, hands, wholes):
                    yield masters[slot], piece.to(masters[slot].device).view_as(masters[slot])


def _check_slices(updater: Updater) -> None:
    name, slots = type(updater.optimizer).__name__, list(updater.masters)
    if slot := next((slot for slot in slots if slot.param in splits), None):
        if len(set(host_group(splits[slot.param].group).exchange(slot.flat.transport.rank))) > 1:
            raise ZeRORuntimeException(f"{name} needs the ranks of a tensor-parallel group at one data-parallel rank")
    elif groups.get_tensor_model_parallel_world_size() > 1:
        for slot in slots:
            if getattr(slot.param, "tensor_model_parallel", False) or getattr(slot.param, "model_parallel", False):
                raise ZeRORuntimeException(
                    f"{name} computes on whole parameters, but the program has split {slot.name} among the ranks of "
                    "its mpu. Use tensor_parallel.autotp_size, or an element-wise optimizer such as AdamW."
                )


def _whole_shape(slot: Slot) -> tuple[int, ...]:
    return split.whole_shape(slot.shape) if (split := splits.get(slot.param)) else tuple(slot.shape)


def _deal(slots: Sequence[Slot], ranks: int, limit: int) -> list[_Round]:
    """Largest first, each to the smallest hand, so that the ranks of a round finish together."""
    sizes = {slot: math.prod(_whole_shape(slot)) for slot in slots}
    rounds: list[_Round] = []
    loads: list[tuple[int, int]] = []
    for slot in sorted(slots, key=lambda slot: -sizes[slot]):
        if not loads or (loads[0][0] and loads[0][0] + sizes[slot] > limit):
            rounds.append([[] for _ in range(ranks)])
            loads = [(0, rank) for rank in range(ranks)]
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + sizes[slot], rank))
        rounds[-1][rank].append(slot)
    return rounds


def _lengths(slot: Slot) -> list[int]:
    """Of each rank's piece."""
    layout = slot.flat.layout
    return [stop - start for start, stop, _ in (layout.owned(slot.index, rank) for rank in range(layout.ranks))]


def _collect(team: _Team, hands: _Round, pieces: dict[Slot, Tensor]) -> dict[Slot, Tensor]:
    own = hands[team.transport.rank]
    lengths = [_lengths(slot) for slot in own]
    expected = [[each[rank] for each in lengths] for rank in range(len(hands))]
    received = _exchange(team, [[pieces[slot] for slot in hand] for hand in hands], expected)
    return {slot: torch.cat([parts[index] for parts in received]) for index, slot in enumerate(own)}


def _hand_back(team: _Team, hands: _Round, wholes: dict[Slot, Tensor]) -> Iterator[tuple[Slot, Tensor]]:
    cut = [whole.split(_lengths(slot)) for slot, whole in wholes.items()]
    expected = [[slot.stop - slot.start for slot in hand] for hand in hands]
    received = _exchange(team, [[parts[rank] for parts in cut] for rank in range(len(hands))], expected)
    for hand, parts in zip(hands, received, strict=True):
        yield from zip(hand, parts, strict=True)


def _broadcast(team: _Team, hands: _Round, wholes: dict[Slot, Tensor]) -> Iterator[tuple[Slot, Tensor]]:
    transport = team.transport
    for rank, hand in enumerate(hands):
        if sum(sizes := [slot.numel for slot in hand]):
            buffer = transport.empty(sum(sizes), team.dtype)
            if rank == transport.rank:
                torch.cat(list(wholes.values()), out=buffer)
            if transport.size > 1:
                transport.broadcast(buffer, rank).wait()
            yield from zip(hand, buffer.split(sizes), strict=True)


def _exchange(team: _Team, sent: list[list[Tensor]], expected: list[list[int]]) -> list[Sequence[Tensor]]:
    """Send each rank some vectors, and get from each some of the lengths expected."""
    transport, parts = team.transport, [part for row in sent for part in row]
    sending, getting = [sum(map(len, row)) for row in sent], list(map(sum, expected))
    inbox = outbox = torch.empty(sum(sending), dtype=team.dtype, device=transport.device)
    for place, part in zip(outbox.split(list(map(len, parts))), parts, strict=True):
        place.copy_(part)
    if transport.size > 1:
        inbox = outbox.new_empty(sum(getting))
        comm.all_to_all_single(inbox, outbox, getting, sending, transport.group)
    return [row.split(lengths) if lengths else () for row, lengths in zip(inbox.split(getting), expected, strict=True)]
