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
from deepspeed.ops.whole import Pieces, Source, Transform, WholeTensorOptimizer

from ..parameter import ShardedParameter
from .shardable import ZeRORuntimeException
from .update import Updater

_HAND = 1 << 25  # The most elements that a rank is dealt in a round, unless one matrix has more.
_Round = list[list[ShardedParameter]]  # Each rank's hand.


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
        self._known: dict[int, ShardedParameter] = {}
        _check_slices(updater)

    @property
    def _masters(self) -> dict[ShardedParameter, Tensor]:
        return updater.masters if (updater := self._updater()) else {}

    def _record(self, tensor: Tensor) -> ShardedParameter | None:
        if len(self._known) != len(masters := self._masters):  # They are added to, or all dropped.
            self._known = {id(master): record for record, master in masters.items()}
        return self._known.get(id(tensor))

    def parameter(self, tensor: Tensor) -> Tensor:
        return record.param if (record := self._record(tensor)) else tensor

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return _whole_shape(record) if (record := self._record(tensor)) else super().shape(tensor)

    def zeros(self, tensor: Tensor, key: str) -> Tensor:
        if self._record(tensor) and (updater := self._updater()):
            return updater.empty_state(tensor, key, tensor.dtype).zero_()
        return super().zeros(tensor, key)

    def empty_gradients(self) -> dict[Tensor, Tensor]:
        updater = self._updater()
        return {
            master: torch.empty_like(master)
            for record, master in self._masters.items()
            if updater and not master.numel() and updater.reducer.bucket_of[record].gradient(record) is not None
        }

    def _teams(self, tensors: Sequence[Tensor]) -> dict[_Team, list[ShardedParameter]]:
        """In an order that all ranks share, which the optimizer's need not be."""
        teams: dict[_Team, list[ShardedParameter]] = {}
        for record in sorted(filter(None, map(self._record, tensors)), key=lambda s: (-s.buffer.transport.size, s.key)):
            team = _Team(record.buffer.transport, record.buffer.replicated, self._masters[record].dtype)
            teams.setdefault(team, []).append(record)
        return teams

    def totals(self, tensors: Sequence[Tensor], rows: Tensor) -> Tensor:
        found = dict(zip(tensors, rows, strict=True))
        for (transport, replicated, _), records in self._teams(tensors).items():
            masters = [self._masters[record] for record in records]
            table = torch.stack([found[master] for master in masters]).to(transport.device)
            if not replicated and transport.size > 1:
                transport.all_reduce(table).wait()
            if split := next((splits[record.param] for record in records if record.param in splits), None):
                if split.group.rank():  # What is not split takes the first rank's sums, so that its copies stay equal.
                    table[[index for index, record in enumerate(records) if record.param not in splits]] = 0
                comm.all_reduce(table, group=split.group)
            found.update(zip(masters, table.to(rows.device), strict=True))
        return torch.stack(list(found.values()))

    def transformed(
        self, tensors: Sequence[Tensor], source: Source, transform: Transform
    ) -> Iterator[tuple[Tensor, Tensor]]:
        yield from super().transformed([t for t in tensors if not self._record(t)], source, transform)
        masters = self._masters
        for team, records in self._teams(tensors).items():
            for hands in _deal(records, team.transport.size, self._hand):
                own = hands[team.transport.rank]
                pieces = {record: source(masters[record]).reshape(-1) for hand in hands for record in hand}
                wholes = (
                    {record: pieces[record] for record in own} if team.replicated else _collect(team, hands, pieces)
                )
                del pieces
                for record in own:
                    values, split = (
                        wholes[record].to(team.transport.device).view(record.shape),
                        splits.get(record.param),
                    )
                    values = transform(masters[record], split.join(values) if split else values)
                    wholes[record] = (split.take(values) if split else values).reshape(-1)
                for record, piece in (_broadcast if team.replicated else _hand_back)(team, hands, wholes):
                    yield masters[record], piece.to(masters[record].device).view_as(masters[record])


def lend_pieces(updater: Updater) -> None:
    """Give an optimizer that computes on whole parameters its way to the other ranks' pieces."""
    if isinstance(updater.optimizer, WholeTensorOptimizer):
        updater.optimizer.pieces = ShardedPieces(updater)


def _check_slices(updater: Updater) -> None:
    name = type(updater.optimizer).__name__
    records = list(updater.masters)
    if record := next((record for record in records if record.param in splits), None):
        if len(set(host_group(splits[record.param].group).exchange(record.buffer.transport.rank))) > 1:
            raise ZeRORuntimeException(f"{name} needs the ranks of a tensor-parallel group at one data-parallel rank")
    elif groups.get_tensor_model_parallel_world_size() > 1:
        for record in records:
            if getattr(record.param, "tensor_model_parallel", False) or getattr(record.param, "model_parallel", False):
                raise ZeRORuntimeException(
                    f"{name} computes on whole parameters, but the program has split {record.name} among the ranks of "
                    "its mpu. Use tensor_parallel.autotp_size, or an element-wise optimizer such as AdamW."
                )


def _whole_shape(record: ShardedParameter) -> tuple[int, ...]:
    return split.whole_shape(record.shape) if (split := splits.get(record.param)) else tuple(record.shape)


def _deal(records: Sequence[ShardedParameter], ranks: int, limit: int) -> list[_Round]:
    """Largest first, each to the smallest hand, so that the ranks of a round finish together."""
    sizes = {record: math.prod(_whole_shape(record)) for record in records}
    rounds: list[_Round] = []
    loads: list[tuple[int, int]] = []
    for record in sorted(records, key=lambda record: -sizes[record]):
        if not loads or (loads[0][0] and loads[0][0] + sizes[record] > limit):
            rounds.append([[] for _ in range(ranks)])
            loads = [(0, rank) for rank in range(ranks)]
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + sizes[record], rank))
        rounds[-1][rank].append(record)
    return rounds


def _lengths(record: ShardedParameter) -> list[int]:
    """Of each rank's piece."""
    layout = record.buffer.layout
    return [stop - start for start, stop, _ in (layout.owned(record.index, rank) for rank in range(layout.ranks))]


def _collect(team: _Team, hands: _Round, pieces: dict[ShardedParameter, Tensor]) -> dict[ShardedParameter, Tensor]:
    own = hands[team.transport.rank]
    lengths = [_lengths(record) for record in own]
    expected = [[each[rank] for each in lengths] for rank in range(len(hands))]
    received = _exchange(team, [[pieces[record] for record in hand] for hand in hands], expected)
    return {record: torch.cat([parts[index] for parts in received]) for index, record in enumerate(own)}


def _hand_back(
    team: _Team, hands: _Round, wholes: dict[ShardedParameter, Tensor]
) -> Iterator[tuple[ShardedParameter, Tensor]]:
    cut = [whole.split(_lengths(record)) for record, whole in wholes.items()]
    expected = [[record.stop - record.start for record in hand] for hand in hands]
    received = _exchange(team, [[parts[rank] for parts in cut] for rank in range(len(hands))], expected)
    for hand, parts in zip(hands, received, strict=True):
        yield from zip(hand, parts, strict=True)


def _broadcast(
    team: _Team, hands: _Round, wholes: dict[ShardedParameter, Tensor]
) -> Iterator[tuple[ShardedParameter, Tensor]]:
    transport = team.transport
    for rank, hand in enumerate(hands):
        if sum(sizes := [record.numel for record in hand]):
            buffer = transport.empty(sum(sizes), team.dtype)
            if rank == transport.rank:
                torch.cat(list(wholes.values()), out=buffer)
            if transport.size > 1:
                transport.broadcast(buffer, rank).wait()
            yield from zip(hand, buffer.split(sizes), strict=True)


def _exchange(team: _Team, sent: list[list[Tensor]], expected: list[list[int]]) -> list[Sequence[Tensor]]:
    """Send each rank some vectors, and get from each some of the lengths expected."""
    transport = team.transport
    parts = [part for row in sent for part in row]
    sending = [sum(map(len, row)) for row in sent]
    getting = list(map(sum, expected))
    inbox = outbox = torch.empty(sum(sending), dtype=team.dtype, device=transport.device)
    for place, part in zip(outbox.split(list(map(len, parts))), parts, strict=True):
        place.copy_(part)
    if transport.size > 1:
        inbox = outbox.new_empty(sum(getting))
        comm.all_to_all_single(inbox, outbox, getting, sending, transport.group)
    return [row.split(lengths) if lengths else () for row, lengths in zip(inbox.split(getting), expected, strict=True)]
