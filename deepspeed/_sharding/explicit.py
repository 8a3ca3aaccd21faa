"""Explicit gathers, which give the program full parameters outside the plan, and the way its edits reach the shards.

One is opened by `GatheredParameters`, by a use of a placeholder outside any pass, or by a parameter's birth under
`zero.Init`. Once nothing pins it, an agreement closes it. Each rank reports the parameters that it may have edited,
and the ranks find out together, by comparing every byte, which of those have changed and whether they changed alike.
"""

import collections
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from deepspeed._comm.host import RanksOutOfStep
from deepspeed._comm.transport import Transport, same_bytes
from deepspeed._utils.torch_internals import in_backward, referent, set_data

from .ledger import Ledger
from .parameter import ShardedParameter, State, read_full

STILL_RUNNING = "If other ranks were merely still in a forward, wait for them with torch.distributed.barrier()."


class Edit(NamedTuple):
    """A rank's word that it may have changed a parameter."""

    key: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    newborn: bool


@dataclass
class _Open:
    final: bool = False  # It closes at the next agreement, even if the program still holds a view.
    # The values that it had at first, if it is persistent, and so small and edited in place, or was read alone.
    before: Tensor | None = None


def source_among(source: int, among: Transport, holders: Transport) -> int:
    """A rank of `among`, as a rank of `holders`. Ranks that hold another expert than it does follow their first."""
    rank = among.host.ranks[source]
    return holders.host.ranks.index(rank) if rank in holders.host.ranks else 0


class ExplicitGathers:
    """This class never waits for another rank's program. The coordinator calls its collective methods on all ranks."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._open: dict[ShardedParameter, _Open] = {}
        self._closing: list[ShardedParameter] = []

    # What a rank does alone.

    def adopt(self, record: ShardedParameter) -> None:
        """A new parameter stays full while its module initialises it. Its values will be the first rank's."""
        self._open[record] = _Open()

    def disown(self, records: Sequence[ShardedParameter]) -> None:
        """Construction failed, so the parameters that were not sharded yet become plain ones again."""
        for record in records:
            if record.state is State.NEWBORN and record in self._open:
                del self._open[record]
                record.forget(record.values())

    def receive_alone(self, record: ShardedParameter, on_host: Tensor) -> None:
        """Hold values that this rank has read by itself. No agreement follows, so edits are found with the original."""
        record.receive(on_host.to(self._ledger.device, copy=True))
        self._open[record] = _Open(before=on_host)

    def close_lone_reads(self) -> bool:
        """Close those that were not edited, and cannot be any more. Return False if some edit needs an agreement."""
        unedited = True
        for record, entry in list(self._open.items()):
            if record.state is State.PENDING and entry.before is not None and not record.lent_storages():
                if same_bytes(entry.before, record.values()):
                    self.close(record)
                else:
                    unedited = False
        return unedited

    def pin(self, records: Sequence[ShardedParameter], compare: bool) -> None:
        """Keep parameters full whose values are here. `compare` is False if one rank's values will win in any case."""
        for record in records:
            entry = self._open.setdefault(record, _Open())
            record.pins += 1
            if record.state is State.PENDING:
                record.show()
            if compare and record.full is not None and entry.before is None:
                entry.before = record.values().clone()

    def unpin(self, records: Sequence[ShardedParameter], final: bool) -> None:
        for record in records:
            record.pins -= 1
            self._open[record].final = final and not record.pins and record.state is not State.NEWBORN
            if record.state is State.GATHERED and not record.pins:
                record.hide()

    def close_unedited(self, records: Sequence[ShardedParameter]) -> None:
        """What cannot have been edited needs no agreement, so its memory is freed at once."""
        for record in records:
            if record.state is State.PENDING and not record.touched:
                self.close(record)

    def cancel(self, records: Sequence[ShardedParameter]) -> None:
        """Unpin and forget any edit, after an exception, when the other ranks cannot be counted on."""
        self.unpin(records, final=True)
        for record in records:
            if self._open[record].final:
                self.close(record)

    def close(self, record: ShardedParameter) -> None:
        del self._open[record]
        record.pins = 0
        if record.full is None:
            record.reshard()
        # An assignment to `.data` may have changed the dtype or device for a moment, which resets autograd's node.
        if record.trainer and (record.touched or record.full is not None) and not in_backward():
            record.trainer.rehook(record)
        record.touched = False

    def finish(self) -> None:
        """Let the next agreement close everything that is not pinned."""
        for record, entry in self._open.items():
            entry.final = not record.pins

    def pinned(self) -> list[ShardedParameter]:
        return [record for record in self._open if record.pins]

    def report(self) -> tuple[Edit, ...]:
        """Choose what the coming agreement closes, and list what may have been edited among that."""
        self._closing = [record for record in self._open if self._is_over(record)]
        edits = []
        for record in self._closing:
            if self._may_be_edited(record):
                values = record.values()
                edits.append(Edit(record.key, tuple(values.shape), values.dtype, record.state is State.NEWBORN))
        return tuple(sorted(edits))

    def _is_over(self, record: ShardedParameter) -> bool:
        """It stays open while the program has a view through which it may yet write."""
        if record.pins:
            return False
        if self._open[record].final:
            return True
        if record.state is State.NEWBORN:
            return _move_unless_viewed(record)
        return record.full is not None or not record.lent_storages()

    def _may_be_edited(self, record: ShardedParameter) -> bool:
        before = self._open[record].before
        if record.full is None and before is None:
            return record.touched or record.state is State.NEWBORN or _differs_from_its_shard(record)
        return before is None or not same_bytes(before, record.values())

    # What all ranks do together.

    def serve(self, records: Sequence[ShardedParameter], mine: Sequence[int]) -> None:
        """Gather what any rank has asked for. This rank keeps the values of the keys in `mine`."""
        wanted = set(mine)
        by_buffer = collections.defaultdict(list)
        for record in records:
            by_buffer[record.buffer].append(record)
        for members in by_buffer.values():
            for record, values in read_full(members).items():
                if record.key in wanted:
                    record.receive(values)
                    self._open[record] = _Open()

    def apply(self, edits: Sequence[Sequence[Edit]]) -> None:
        """Act on an agreement. `edits` has one entry for each rank, or a single one that stands for all."""
        closing = self._closing
        self._closing = []
        by_key: dict[int, dict[int, Edit]] = collections.defaultdict(dict)
        for rank, reported in enumerate(edits):
            for edit in reported:
                by_key[edit.key][rank] = edit
        try:
            for key in sorted(by_key):
                record = self._ledger.lookup(key)
                own = {}
                for holder, rank in enumerate(self._holders(record)):
                    if edit_there := by_key[key].get(rank if len(edits) > 1 else 0):
                        own[holder] = edit_there
                if own:
                    self._resolve(record, own)
        finally:
            for record in closing:
                self.close(record)

    def take_from(self, records: Sequence[ShardedParameter], source: int) -> None:
        """Store the values that rank `source` has for pinned parameters, and unpin them."""
        for index, record in enumerate(records):
            values = record.values()
            try:
                sender = source_among(source, self._ledger.transport, record.buffer.holders)
                self._store(record, values.shape, values.dtype, sender, stays_open=record.pins > 1)
            except BaseException:
                self.cancel(records[index:])
                raise
            record.pins -= 1
            if not record.pins:
                self.close(record)
            elif record.full is None:
                record.show(record.values())
            else:
                self._open[record].before = record.values().clone()

    def _holders(self, record: ShardedParameter) -> list[int]:
        """The ranks, as the ledger numbers them, that have the same parameter under the record's key."""
        ranks = self._ledger.transport.host.ranks
        holders = record.buffer.holders.host.ranks
        return list(range(len(ranks))) if holders == ranks else [ranks.index(rank) for rank in holders]

    def _resolve(self, record: ShardedParameter, edits: Mapping[int, Edit]) -> None:
        """`edits` has the reports of the parameter's holders, by their rank among the holders."""
        if len({(edit.shape, edit.dtype) for edit in edits.values()}) > 1:
            found = ", ".join(f"{edit.shape} {edit.dtype} on rank {rank}" for rank, edit in edits.items())
            raise RanksOutOfStep(f"{record.name} is {found}; all ranks of a group must build the same model")
        edit = edits[min(edits)]
        shape = torch.Size(edit.shape)
        # While a model is being built, the first rank's values win, as they do for a plain model in `initialize`.
        if edit.newborn or self._ledger.builders:
            self._store(record, shape, edit.dtype, min(edits))
            return
        editors = sorted(edits)
        if record.full is None and (shape, edit.dtype) == (record.shape, record.dtype):
            editors = _changed_by(record, has_values=record in self._open)
        if not editors:
            return
        everyone = len(editors) == record.buffer.holders.size
        if not record.buffer.packed and editors[0] == 0:
            self._store(record, shape, edit.dtype, 0)
        elif everyone and record.buffer.holders.all_alike(record.values()):
            self._store(record, shape, edit.dtype, None)
        else:
            who = "differently on different ranks" if everyone else f"only on rank(s) {editors}"
            raise RuntimeError(
                f"{record.name} is partitioned by ZeRO-3 and was edited {who}, so the edit cannot be kept. Make it "
                "inside `with deepspeed.zero.GatheredParameters(params, modifier_rank=0):` on every rank. "
                + STILL_RUNNING
            )

    def _store(
        self,
        record: ShardedParameter,
        shape: torch.Size,
        dtype: torch.dtype,
        source: int | None,
        stays_open: bool = False,
    ) -> None:
        """Move gathered values to the shards: those of rank `source` (collective), or else each rank's own."""
        was_unloaded = record.unloaded
        values = record.values() if record in self._open else None
        if values is not None:
            record.note_format(values)
        if (shape, dtype) != (record.shape, record.dtype):
            record.describe(shape, dtype)
            record.place_alone(record.buffer.mesh, record.buffer.offload)
            self._ledger.reshaped += 1
        if source is not None and record.buffer.holders.size > 1:
            scatters = record.buffer.is_for_one and not stays_open
            values = _spread(record, values, source, scatters)
        assert values is not None
        record.keep(values)
        if record.full is not None:
            record.persist()
        elif stays_open and values.data_ptr() != record.values().data_ptr():
            record.show(values.clone())
        # An unloaded parameter is gathered as NaN, so any that are left were not written. Each rank judges its range.
        record.unloaded = was_unloaded and bool(record.shard.isnan().any())


def _differs_from_its_shard(record: ShardedParameter) -> bool:
    """A kernel can write to gathered values unseen. If it did so on all ranks, some rank finds it in its own range."""
    if record.shard_may_differ or record.unloaded:  # The shard itself may have changed, or has no values.
        return False
    record.buffer.wait_for_copies()
    return not same_bytes(record.values().reshape(-1)[record.start : record.stop], record.shard)


def _changed_by(record: ShardedParameter, has_values: bool) -> list[int]:
    """Collective. The ranks whose gathered values are no longer those of the shards."""
    transport = record.buffer.holders
    stored = read_full([record])[record]
    changed = has_values and not same_bytes(stored, record.values())
    return [rank for rank, flag in enumerate(transport.flags(changed)) if flag]


def _spread(record: ShardedParameter, values: Tensor | None, source: int, scatters: bool) -> Tensor:
    """Collective. The source's values. If `scatters` is true, only this rank's range of the result is right."""
    transport = record.buffer.holders
    length = record.buffer.layout.length if scatters else record.numel
    fits = values is not None and (values.numel(), values.dtype, values.device) == (
        length,
        record.dtype,
        transport.device,
    )
    if values is not None and fits and values.is_contiguous():
        message = values.view(-1)
    else:
        message = transport.empty(length, record.dtype)
        if transport.rank == source:
            assert values is not None
            message[: record.numel].copy_(values.reshape(-1))
    send = transport.scatter if scatters else transport.broadcast
    send(message, source).wait()
    return message[: record.numel].view(record.shape)


def _move_unless_viewed(record: ShardedParameter) -> bool:
    """Move a newborn to a copy. If its old memory lives on, the program has a view: move back and return False."""
    values = record.values()
    storage = weakref.ref(values.untyped_storage())
    geometry = (values.storage_offset(), values.shape, values.stride())
    with torch.inference_mode(False):
        values = values.clone()
        set_data(record.param, values)
        survivor = referent(storage)
        if survivor is not None:
            set_data(record.param, values.new_empty(0).set_(survivor, *geometry))
    return survivor is None
