"""Whole parameters on loan to the program, outside the plan, and the way its edits get back to the shards.

A loan is opened by `GatheredParameters`, by a stray use of a released parameter, or by a parameter's birth under
`zero.Init`. Once nothing pins it, a vote closes it: each rank reports the loans whose values have changed.
"""

import collections
import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch

from deepspeed._comm.host import RanksOutOfStep
from deepspeed._utils.torch_internals import has_saved_tensor_hooks, in_backward, tensors_on

from .flat import Flat, Placement, fingerprint
from .offload import Offload
from .parameter import released_class
from .slot import Slot, source_among

if TYPE_CHECKING:
    from .schedule import Ballot, Schedule

_STILL_RUNNING = "If other ranks were merely still in a forward, wait for them with engine.empty_partition_cache()."


class Edit(NamedTuple):
    key: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    digest: bytes | None  # None at birth.


class Builder(Protocol):
    def adopt_copy(self, param: torch.nn.Parameter, name: str) -> None: ...


@dataclass
class Loan:
    pins: int = 0
    newborn: bool = False
    lent: torch.Tensor | None = None  # The fingerprint of the values that were lent, if anything will compare them.
    final: bool = False  # Close it even though the program still holds a view.


def _digest(values: torch.Tensor) -> bytes:
    return hashlib.blake2b(fingerprint(values).cpu().numpy().tobytes()).digest()


def shard_alone(slot: Slot, offload: Offload | None) -> None:
    """Give a slot an empty flat of its own."""
    with torch.inference_mode(False):
        Flat([slot], Placement.SHARDED, offload, lone=True)
    slot.expose()


class Loans:
    def __init__(self, schedule: "Schedule") -> None:
        self._schedule, self._transport = schedule, schedule.transport
        self._open: dict[Slot, Loan] = {}
        self._closing: list[Slot] = []
        self.building: list[Builder] = []  # The open zero.Init blocks.
        self.reshaped = 0  # Parameters that have left their flat by changing shape or dtype.
        self.loaded: list[int] = []  # Slots that this rank has set, outside any loan. All ranks must do so.

    def adopt(self, slot: Slot) -> None:
        """A new parameter stays whole while its module initialises it. Its values will be the first rank's."""
        self._open[slot] = slot.loan = Loan(newborn=True)

    def disown(self, slots: Sequence[Slot]) -> None:
        """Construction failed. The parameters that were not sharded yet become plain ones again."""
        for slot in slots:
            if slot.loan and slot.loan.newborn:
                del self._open[slot]
                slot.forget()

    def borrow(self, slots: Sequence[Slot], compare: bool = True) -> None:
        """Make the parameters whole and pin them. `compare` is False when one rank's values will win in any case."""
        self._schedule.recover()
        for slot in slots:
            if slot.loan:
                slot.loan.pins += 1
        new = [slot for slot in slots if not slot.loan]
        for unit in {slot.flat.unit for slot in new if slot.bound and slot.flat.unit}:
            unit.unbind()  # Inside a pass: the unit's edits go to the shards before these are read.
        if missing := [slot for slot in new if slot.whole is None]:
            self._schedule.request(missing, f"a gather of {missing[0].name}, which every rank must reach")
            if not self._schedule.depth and torch.is_grad_enabled() and has_saved_tensor_hooks():
                self._schedule.residency.keep_for_hooks(missing)
        for slot in new:
            self._open[slot] = slot.loan = Loan(pins=1)
        for slot in slots:
            assert slot.loan is not None
            if compare and slot.loan.lent is None and not slot.loan.newborn:
                slot.loan.lent = fingerprint(slot.values())
        self._rebind(new)

    def give_back(self, slots: Sequence[Slot], source: int | None) -> None:
        """Collective. Keep the values of rank `source`, or else an edit that all ranks made alike."""
        place = "the end of GatheredParameters"
        if source is None:
            self.unpin(slots, final=True)
            self._schedule.meet(place)
        else:
            self._schedule.meet(place, (f"modifier_rank={source}", *self._summary(slots)))
            for index, slot in enumerate(slots):
                assert slot.loan is not None
                values = slot.values()
                try:
                    sender = source_among(source, self._transport, slot.transport)
                    self._store(slot, values.shape, values.dtype, sender, stays_open=slot.loan.pins > 1)
                except BaseException:
                    self.cancel(slots[index:])
                    raise
                slot.loan.pins -= 1
                if slot.loan.pins:
                    slot.loan.lent, slot.loan.newborn = fingerprint(slot.values()), False
                else:
                    self._close(slot)
            self._schedule.residency.drop_all()
        self._rebind(slots)

    def unpin(self, slots: Sequence[Slot], final: bool) -> None:
        for slot in slots:
            assert slot.loan is not None
            slot.loan.pins -= 1
            slot.loan.final = final and not slot.loan.pins and not slot.loan.newborn

    def cancel(self, slots: Sequence[Slot]) -> None:
        """After an exception, when the other ranks cannot be counted on: unpin, and forget any edit."""
        self.unpin(slots, final=True)
        for slot in slots:
            if slot.loan and slot.loan.final:
                self._close(slot)

    @contextlib.contextmanager
    def using(self, slots: Sequence[Slot]) -> Iterator[None]:
        """Bind released parameters for one operation: through the plan in a pass, and as loans otherwise."""
        schedule = self._schedule
        schedule.recover()
        if others := [slot for slot in slots if slot.schedule is not schedule]:
            with others[0].schedule.loans.using(others), self.using([s for s in slots if s not in others]):
                yield
            return
        check_loaded(slots)
        units = list(dict.fromkeys(slot.flat.unit for slot in slots if slot.flat.unit))
        if units and in_backward():
            units[0].model.join_backward()
        planned = units if schedule.depth else []
        loose = [slot for slot in slots if slot.flat.unit not in planned]
        self.borrow(loose)
        try:
            schedule.residency.push(planned)
            yield
        finally:
            schedule.residency.pop()
            self.unpin(loose, final=False)
            for slot in loose:
                if self._is_done(slot) and not self._edit(slot):
                    self._close(slot)

    def close_if_unchanged(self, slot: Slot) -> None:
        """After `.data` was assigned its own values. Left open, the loan would show a shape that its peers hide."""
        if slot.loan and not slot.loan.pins and not self._edit(slot):
            self._close(slot)

    def finish(self) -> None:
        """Let the next vote close every loan that is not pinned."""
        for loan in self._open.values():
            loan.final = not loan.pins

    def serve(self, slots: Sequence[Slot], mine: Sequence[int]) -> None:
        wanted, by_flat = set(mine), collections.defaultdict(list)
        for slot in slots:
            by_flat[slot.flat].append(slot)
        with torch.inference_mode(False):
            for flat, members in by_flat.items():
                for slot, values in zip(members, flat.read(members), strict=True):
                    if slot.key in wanted:
                        if slot.unloaded and slot.dtype.is_floating_point:
                            values.fill_(torch.nan)
                        slot.bind(values)

    def report(self) -> tuple[Edit, ...]:
        self._closing = [slot for slot in self._open if self._is_done(slot)]
        return tuple(sorted(filter(None, map(self._edit, self._closing))))

    def apply(self, ballots: Sequence["Ballot"]) -> None:
        """Act on a vote. One ballot stands for all ranks."""
        closing, self._closing = self._closing, []
        reports: dict[int, dict[int, Edit]] = collections.defaultdict(dict)
        for rank, ballot in enumerate(ballots):
            for edit in ballot.edits:
                reports[edit.key][rank] = edit
        try:
            self._check_loads(ballots)
            for key in sorted(reports):
                slot = self._schedule.lookup(key)
                voters = self._holders(slot) if len(ballots) > 1 else [0]
                if edits := {index: reports[key][rank] for index, rank in enumerate(voters) if rank in reports[key]}:
                    self._resolve(slot, edits, len(voters))
        finally:
            for slot in closing:
                self._close(slot)

    def _holders(self, slot: Slot) -> list[int]:
        """The ranks, as this schedule numbers them, that have the same parameter under the slot's key."""
        return [self._transport.host.ranks.index(rank) for rank in slot.transport.host.ranks]

    def _resolve(self, slot: Slot, edits: dict[int, Edit], voters: int) -> None:
        source = min(edits)
        edit = edits[source]
        if len({(e.shape, e.dtype) for e in edits.values()}) > 1:
            found = ", ".join(f"{e.shape} {e.dtype} on rank {rank}" for rank, e in edits.items())
            raise RanksOutOfStep(f"{slot.name} is {found}; all ranks of a group must build the same model")
        alike = edit.digest is not None and len(edits) == voters and len(set(edits.values())) == 1
        # Until an engine has packed it, the first rank's values win, as they do for a plain model in `initialize`.
        if not alike and edit.digest is not None and not self.building and not (slot.flat.lone and source == 0):
            who = "differently on different ranks" if len(edits) == voters else f"only on rank(s) {sorted(edits)}"
            raise RuntimeError(
                f"{slot.name} is partitioned by ZeRO-3 and was edited {who}, so the edit cannot be kept. Make it "
                "inside `with deepspeed.zero.GatheredParameters(params, modifier_rank=0):` on every rank. "
                + _STILL_RUNNING
            )
        self._store(slot, torch.Size(edit.shape), edit.dtype, None if alike else source)

    def _check_loads(self, ballots: Sequence["Ballot"]) -> None:
        self.loaded = []
        loads = [set(ballot.loaded) for ballot in ballots]
        partial = [self._schedule.lookup(key) for key in sorted(set.union(*loads) - set.intersection(*loads))]
        if not partial:
            return
        # The program may have sent a resident weight to the other ranks by itself.
        digests = self._transport.host.exchange([s.whole is not None and _digest(s.whole) for s in partial])
        for slot, found in zip(partial, zip(*digests, strict=True), strict=True):
            holders = self._holders(slot)
            ranks = [rank for rank in holders if slot.key in loads[rank]]
            if 0 < len(ranks) < len(holders) and (slot.whole is None or len({found[rank] for rank in holders}) > 1):
                raise RuntimeError(
                    f"load_state_dict() or an edit set {slot.name} only on rank(s) {ranks}, each of which keeps just "
                    "its own part under ZeRO. Do it on every rank, or on one rank inside "
                    f"`deepspeed.zero.GatheredParameters(params, modifier_rank=0)`. {_STILL_RUNNING}"
                )

    def check_none_pinned(self, model: object) -> None:
        for slot, loan in self._open.items():
            if loan.pins and slot.whole is None and slot.bucket and slot.bucket.model is model:
                raise RuntimeError(
                    f"{slot.name} is still gathered, and would miss the update; leave GatheredParameters, or call "
                    "partition() after all_gather(), before step()"
                )

    def _store(
        self, slot: Slot, shape: torch.Size, dtype: torch.dtype, source: int | None, stays_open: bool = False
    ) -> None:
        """Move a loan's values to the shards: those of rank `source` (collective), or else each rank's own."""
        was_unloaded = slot.unloaded
        if (shape, dtype) != (slot.shape, slot.dtype):
            slot.describe(torch.empty(shape, dtype=dtype, device="meta"))
            shard_alone(slot, slot.flat.offload)
            self.reshaped += 1
        values = slot.values() if slot.bound else None
        if source is not None and slot.transport.size > 1:
            values = self._spread(slot, values, source, scatters=slot.flat.lone and not stays_open)
        assert values is not None
        slot.keep(values)
        if slot.whole is not None:
            slot.bind(slot.whole.view(slot.shape))
        # It was lent as NaN, so any that are left were not written. Each rank judges its own range.
        slot.unloaded = was_unloaded and bool(slot.shard.isnan().any())

    def _spread(self, slot: Slot, values: torch.Tensor | None, source: int, scatters: bool) -> torch.Tensor:
        """The source's values, or at least this rank's range of them where nothing else will be read."""
        transport = slot.transport
        sending = transport.rank == source
        length = slot.flat.layout.length if scatters else slot.numel
        usable = values is not None and values.is_contiguous() and values.device == transport.device
        if values is not None and usable and values.numel() == length and values.dtype == slot.dtype:
            buffer = values.view(-1)
        else:
            buffer = transport.empty(length, slot.dtype)
            if sending:
                assert values is not None
                buffer[: slot.numel].copy_(values.reshape(-1))
        (transport.scatter if scatters else transport.broadcast)(buffer, source).wait()
        result = buffer[: slot.numel].view(slot.shape)
        if not scatters and values is not None and values.data_ptr() != result.data_ptr():
            slot.bind(result.clone())
        return result

    def _summary(self, slots: Sequence[Slot]) -> tuple[str, ...]:
        described = [(s.key, tuple(s.values().shape), s.values().dtype, s.loan and s.loan.pins) for s in slots]
        digest = hashlib.blake2b(repr(described).encode(), digest_size=4).hexdigest()
        return f"{len(slots)} parameter(s) from {slots[0].name}", f"keys and shapes {digest}"

    def _is_done(self, slot: Slot) -> bool:
        """Not while the program holds a view, through which it may yet write."""
        loan = self._open[slot]
        return not loan.pins and (loan.final or tensors_on(slot.param.untyped_storage()) <= 1)

    def _edit(self, slot: Slot) -> Edit | None:
        loan, values = self._open[slot], slot.values()
        if loan.newborn:
            return Edit(slot.key, tuple(values.shape), values.dtype, None)
        now = fingerprint(values).cpu()
        if loan.lent is not None and values.shape == slot.shape and torch.equal(now, loan.lent.cpu()):
            return None
        return Edit(slot.key, tuple(values.shape), values.dtype, hashlib.blake2b(now.numpy().tobytes()).digest())

    def _close(self, slot: Slot) -> None:
        del self._open[slot]
        slot.loan = None
        if slot.whole is None:
            slot.release(released_class(slot.own_class))
        if slot.bucket and slot.accumulator is not None and not in_backward():
            slot.bucket.model.reducer.hook(slot)  # It may have been in another dtype, or on another device.

    def _rebind(self, slots: Sequence[Slot]) -> None:
        for unit in dict.fromkeys(slot.flat.unit for slot in slots if slot.flat.unit):
            self._schedule.residency.rebind(unit)


def check_loaded(slots: Sequence[Slot]) -> None:
    if names := [slot.name for slot in slots if slot.unloaded]:
        raise RuntimeError(
            f"{len(names)} weight(s) were made under zero.Init(skip_init=True) and never loaded: "
            f"{', '.join(names[:8])}{', ...' if len(names) > 8 else ''}. Fill them with "
            "deepspeed.zero.load_pretrained(), or inside GatheredParameters(params, modifier_rank=0)."
        )
