"""Lets this package's LAMB and Muon compute on whole parameters, of which each rank has a piece.

Sums take one all-reduce. For a function of a whole matrix, the matrices are dealt out to the ranks (dealing.py).
"""

import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from deepspeed._comm import collectives as comm
from deepspeed._comm import groups
from deepspeed._comm.host import host_group
from deepspeed._comm.splits import splits
from deepspeed.ops.whole import Pieces, Source, Transform, WholeTensorOptimizer

from ..parameter import ShardedParameter
from .dealing import LARGEST_HAND, Team, broadcast, collect, deal, hand_back, teams, whole_shape
from .shardable import ZeRORuntimeException
from .update import Updater


class ShardedPieces(Pieces):
    """A tensor that is not one of the updater's masters is whole, as all are once that has closed."""

    def __init__(self, updater: Updater) -> None:
        self._updater = weakref.ref(updater)  # The client's optimizer may outlive the engine.
        self._hand = min(updater.model.config.zero_config.reduce_bucket_size, LARGEST_HAND)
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
        return whole_shape(record) if (record := self._record(tensor)) else super().shape(tensor)

    def zeros(self, tensor: Tensor, key: str) -> Tensor:
        # Lean state takes its form only when the step's results are rounded.
        if self._record(tensor) and (updater := self._updater()) and not updater.form.narrow_moments:
            return updater.empty_state(tensor, key, tensor.dtype).zero_()
        return super().zeros(tensor, key)

    def empty_gradients(self) -> dict[Tensor, Tensor]:
        updater = self._updater()
        return {
            master: torch.empty_like(master)
            for record, master in self._masters.items()
            if updater and not master.numel() and updater.reducer.bucket_of[record].gradient(record) is not None
        }

    def _teams(self, tensors: Sequence[Tensor]) -> dict[Team, list[ShardedParameter]]:
        return teams({record: self._masters[record].dtype for record in filter(None, map(self._record, tensors))})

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
            for hands in deal(records, team.transport.size, self._hand):
                own = hands[team.transport.rank]
                pieces = {record: source(masters[record]).reshape(-1) for hand in hands for record in hand}
                wholes = {record: pieces[record] for record in own} if team.replicated else collect(team, hands, pieces)
                del pieces
                for record in own:
                    values, split = (
                        wholes[record].to(team.transport.device).view(record.shape),
                        splits.get(record.param),
                    )
                    values = transform(masters[record], split.join(values) if split else values)
                    wholes[record] = (split.take(values) if split else values).reshape(-1)
                for record, piece in (broadcast if team.replicated else hand_back)(team, hands, wholes):
                    yield masters[record], piece.to(masters[record].device).view_as(masters[record])


def lend_pieces(updater: Updater) -> None:
    """Give an optimizer that computes on whole parameters its way to the other ranks' pieces."""
    if updater.wholes:
        _check_ranks(updater)
    elif isinstance(updater.optimizer, WholeTensorOptimizer):
        updater.optimizer.pieces = ShardedPieces(updater)


def _check_ranks(updater: Updater) -> None:
    record = next((record for record in updater.masters if record.param in splits), None)
    if record and len(set(host_group(splits[record.param].group).exchange(record.buffer.transport.rank))) > 1:
        name = type(updater.optimizer).__name__
        raise ZeRORuntimeException(f"{name} needs the ranks of a tensor-parallel group at one data-parallel rank")


def _check_slices(updater: Updater) -> None:
    name = type(updater.optimizer).__name__
    records = list(updater.masters)
    if any(record.param in splits for record in records):
        _check_ranks(updater)
    elif groups.get_tensor_model_parallel_world_size() > 1:
        for record in records:
            if getattr(record.param, "tensor_model_parallel", False) or getattr(record.param, "model_parallel", False):
                raise ZeRORuntimeException(
                    f"{name} computes on whole parameters, but the program has split {record.name} among the ranks of "
                    "its mpu. Use tensor_parallel.autotp_size, or an element-wise optimizer such as AdamW."
                )
