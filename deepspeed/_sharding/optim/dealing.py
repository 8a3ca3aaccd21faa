"""Deals whole parameters out to the ranks that hold their pieces, in *rounds* that bound the memory in flight.

    pieces    rank 0: aaaaab    rank 1: bbbbcc
    dealt     rank 0: aaaaa     rank 1: bbbbb cc     one all-to-all; each rank computes, and another goes back

The ranks of a tensor-parallel group deal alike, from the whole shapes, and so meet to join their slices.
"""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deepspeed._comm import collectives as comm
from deepspeed._comm.splits import splits
from deepspeed._comm.transport import Transport

from ..parameter import ShardedParameter

LARGEST_HAND = 1 << 25  # The most elements that a rank is dealt in a round, unless one matrix has more.
Round = list[list[ShardedParameter]]  # Each rank's hand.


class Team(NamedTuple):
    """Parameters that travel together."""

    transport: Transport
    replicated: bool
    dtype: torch.dtype


def teams(dtypes: Mapping[ShardedParameter, torch.dtype]) -> dict[Team, list[ShardedParameter]]:
    """In an order that all ranks share, which the optimizer's need not be."""
    found: dict[Team, list[ShardedParameter]] = {}
    for record in sorted(dtypes, key=lambda record: (-record.buffer.transport.size, record.key)):
        found.setdefault(Team(record.buffer.transport, record.buffer.replicated, dtypes[record]), []).append(record)
    return found


def whole_shape(record: ShardedParameter) -> tuple[int, ...]:
    return split.whole_shape(record.shape) if (split := splits.get(record.param)) else tuple(record.shape)


def deal(records: Sequence[ShardedParameter], ranks: int, limit: int) -> list[Round]:
    """Largest first, each to the smallest hand, so that the ranks of a round finish together."""
    sizes = {record: math.prod(whole_shape(record)) for record in records}
    rounds: list[Round] = []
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


def collect(team: Team, hands: Round, pieces: dict[ShardedParameter, Tensor]) -> dict[ShardedParameter, Tensor]:
    own = hands[team.transport.rank]
    lengths = [_lengths(record) for record in own]
    expected = [[each[rank] for each in lengths] for rank in range(len(hands))]
    received = _exchange(team, [[pieces[record] for record in hand] for hand in hands], expected)
    return {record: torch.cat([parts[index] for parts in received]) for index, record in enumerate(own)}


def hand_back(
    team: Team, hands: Round, wholes: dict[ShardedParameter, Tensor]
) -> Iterator[tuple[ShardedParameter, Tensor]]:
    cut = [whole.split(_lengths(record)) for record, whole in wholes.items()]
    expected = [[record.stop - record.start for record in hand] for hand in hands]
    received = _exchange(team, [[parts[rank] for parts in cut] for rank in range(len(hands))], expected)
    for hand, parts in zip(hands, received, strict=True):
        yield from zip(hand, parts, strict=True)


def broadcast(
    team: Team, hands: Round, wholes: dict[ShardedParameter, Tensor]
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


def _exchange(team: Team, sent: list[list[Tensor]], expected: list[list[int]]) -> list[Sequence[Tensor]]:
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
