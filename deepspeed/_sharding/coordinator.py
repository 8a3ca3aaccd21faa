"""Keeps the ranks of a process group on one sequence of collectives, whatever each rank's model does.

A *pass* is a forward or a backward. In it, every rank issues the steps of the pass's plan, in order, whether or not
it needs each. All else is decided by *agreements* on the host, in which each rank sends a `Report`. A rank reports
only once it has issued the plan up to its next fence or its end, so at an agreement all ranks have issued the same
collectives, and they can choose the next. The first line that applies decides:

    someone's partners have come   it goes on into the program's operation, and all pass that fence of the plan
    a whole group is at a fence    its ranks do the same
    someone needs a task           all run it, or pass a fence behind which it lies; then they report again
    nobody is in the open pass     it closes, and its plan learns from the ranks' traces
    someone begins a pass          it opens, and the others follow its plan as spectators, adding zeros
    some could go on alone         they do, since they may be what a fence is waiting for
    someone still awaits partners  it goes on, and the backend decides what becomes of its operation
    all are at one barrier         they go on; if the barriers differ, all raise

Ranks that behave alike pay two agreements for a pass and one for a fence, each an exchange of one number. The order of
collectives belongs to the process group, so all engines on a group share one coordinator.
"""

import collections
import contextlib
import itertools
import operator
import threading
import time
import weakref
from collections.abc import Callable, Container, Hashable, Sequence

import torch
import torch.distributed as dist

from deepspeed._comm.collectives import get_world_group
from deepspeed._comm.host import RanksOutOfStep, by_rank, digest
from deepspeed._comm.selection import open_transport
from deepspeed._comm.transport import Transport
from deepspeed._comm.watchdog import Progress
from deepspeed._utils.logging import warn_once
from deepspeed._utils.signals import signals_held_back
from deepspeed._utils.torch_internals import after_backward, in_backward, unrecorded
from deepspeed._utils.turns import turn

from . import claims, distributed_patches, fences
from .bucket import Bucket
from .explicit import STILL_RUNNING, ExplicitGathers
from .group import ParameterGroup
from .ledger import Ledger
from .parameter import ShardedParameter
from .plan import Task
from .prefetch import Prefetcher
from .program_waits import ON_OUR_GROUP, IsOver, ProgramWaits
from .reports import Pass, Planner, Report
from .runner import Runner
from .usage import Usage

# A signal for the whole job reaches its ranks within this time.
_SIGNAL_SKEW_SECONDS = 1.0
# The pauses in which a message that is on its way gets through, before the ranks conclude that it will not.
_GRACE_SECONDS = (0.002, 0.01, 0.05, 0.2)
_EDIT_ALIKE = "Make the same edit on every rank. For an embedding's `max_norm`, renormalise all rows after each step."
_SET_ALIKE = (
    f"{_EDIT_ALIKE} An edit on one rank belongs inside `deepspeed.zero.GatheredParameters(params, modifier_rank=0)`. "
    + STILL_RUNNING
)
_has_failed = operator.attrgetter("has_failed")


class Coordinator:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.ledger = Ledger(transport)
        self.usage = Usage(self.ledger)
        self.prefetcher = Prefetcher(self.ledger, self.usage)
        self.explicit = ExplicitGathers(self.ledger)
        self.runner = Runner(self.ledger, self.prefetcher)
        self.waits = ProgramWaits(self.ledger, self.runner, self._agree, self.recover)
        # For each planner's key, a number that stands for the single gradients that the program has dropped since it
        # last cleared them all.
        self.drops: collections.Counter[int] = collections.Counter()
        # For each module call that is in progress, what cleans up after it. The outermost comes first.
        self.calls: list[Callable[[], None]] = []
        self.epoch: int | None = None  # A step sets this for its agreements, in which the ranks compare it.
        self._reports: list[Report] = []
        self._backward_ends: list[Callable[[bool], None]] = []
        # For each optimizer whose masters the program may have edited, what copies those edits to the shards.
        self.edit_stores: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._ends_of_pass = contextlib.ExitStack()
        self._place = "the start"
        self._last_place = "the start"
        transport.host.whereabouts = lambda: (f"waiting at {self._place}", self._last_place)

    # Passes.

    def enter(self, planner: Planner, kind: Pass) -> None:
        """Begin a pass, unless one is open on this rank already."""
        if self.ledger.depth == 0:
            self.explicit.finish()
            self.waits.note_use()
            if self.ledger.shard_views and not kind.backward:
                self.ledger.note_shard_views()
            if not kind.backward:  # A backward may end on another of autograd's threads, so its caller has the turn.
                self._ends_of_pass.enter_context(turn)
            # A handler that ran in the middle of a step of the plan would leave this rank out of step.
            self._ends_of_pass.enter_context(signals_held_back())
            try:
                self._agree(Report(f"the start of {kind.name}", begins=(planner.key, kind)))
            except BaseException:
                self._ends_of_pass.pop_all().close()
                raise
            self.runner.trace = []
        self.ledger.depth += 1

    def leave(self, failed: bool = False) -> None:
        """A rank that failed does not wait here, so that its error comes out. Its next agreement finishes the pass."""
        self.ledger.depth -= 1
        if self.ledger.depth:
            return
        try:
            self.usage.reshard_all()
            lost = self.ledger.take_late_edits()
            if failed:
                self.runner.trace = None
                self.ledger.has_failed = True
            else:
                self.finish_pass()
        finally:
            self._ends_of_pass.pop_all().close()  # Another thread may fill the stack as soon as it has the turn.
        if lost and not failed:
            raise RuntimeError(
                f"the forward edited {lost[0]} through a slice or a detach() after ZeRO-3 had partitioned it again, so "
                "the edit is lost. Edit the parameter itself under torch.no_grad(), or its `.data`"
            )

    def finish_pass(self) -> None:
        """Wait for the end of the open pass, if this rank has left it."""
        if self.runner.plan is not None and not self.ledger.depth:
            self._agree(Report(f"the end of {self.runner.kind.name}", ends=True))

    def join_backward(self, planner: Planner, kind: Pass) -> None:
        """From inside autograd, be in a pass until the running backward ends."""
        if self.ledger.depth == 0:
            self.enter(planner, kind)
            self.at_end_of_backward(lambda failed: self.abandon() if failed else self.leave())

    def at_end_of_backward(self, end: Callable[[bool], None]) -> None:
        """From inside autograd, have `end` called once the running backward is over, with whether it failed."""

        def succeed() -> None:
            self._backward_ends.remove(end)
            end(False)

        self._backward_ends.append(end)
        after_backward(succeed)

    def recover(self) -> None:
        """Get ready to meet the other ranks.

        This cleans up after a backward that raised, since autograd then runs no callbacks, and brings the shards up to
        date with the program's edits of masters.
        """
        while self._backward_ends and not in_backward():
            self._backward_ends.pop()(True)
        if self.edit_stores and not self.ledger.depth and not self.waits.is_agreeing:
            for reference in list(self.edit_stores):
                if store := reference():
                    store()

    def abandon(self, failed: bool = True) -> None:
        """Leave the open pass, and all module calls in it. torch calls no hook after a KeyboardInterrupt."""
        while self.calls:
            self.calls.pop()()
        self.usage.running.clear()
        if self.ledger.depth:
            self.ledger.depth = 1
            self.leave(failed)

    # Gathers.

    def fetch(self, group: ParameterGroup) -> None:
        """Make the group's gathered buffers ready to read."""
        if group is self.ledger.current:
            return
        runner = self.runner
        runner.reach(group)
        # An agreement may pass a fence instead, or drop the group again if another rank reports an edit in it.
        while not runner.gather_in_turn(group):
            self.request([group], f"a gather of {group.name} in {runner.kind.name}")
        group.wait()
        self.ledger.current = group

    @unrecorded
    def push(self, groups: Sequence[ParameterGroup]) -> None:
        """Unshard the groups until the matching `usage.pop()` at least. That must follow even if this raises."""
        self.usage.running.append(groups)
        for group in groups:
            self.fetch(group)
            self.usage.unshard(group)

    def request(self, things: Sequence[ShardedParameter | Task], place: str) -> None:
        """Have all ranks gather parameters or groups, or reduce buckets, outside the plan."""
        self.recover()
        self._agree(Report(place, needs=tuple(thing.key for thing in things)))

    # Reductions.

    def reduce_in_turn(self, bucket: Bucket, can_wait: bool) -> None:
        """A bucket's gradients are ready. It goes out at its turn in the plan."""
        runner = self.runner
        runner.reduce_in_turn(bucket)
        while not can_wait and not runner.make_room():
            self.request(runner.waiting, f"a reduction of gradients in {runner.kind.name}")

    def uneven_reductions(self, planner: Planner) -> str:
        """Each rank's count of a model's reductions at the last agreement, or an empty text if all were equal."""
        counts = [str(dict(report.reductions).get(planner.key, 0)) for report in self._reports]
        drops = {dict(report.drops).get(planner.key) for report in self._reports}
        if len(set(counts)) == len(drops) == 1:
            return ""
        return by_rank(zip(self.transport.host.ranks, counts, strict=True))

    def before_writing(self, always: bool = False) -> None:
        """Call this before a write to this rank's shards that no agreement precedes.

        If this rank has read alone, the others may be about to make the same reads, and must find the old values.
        """
        if (always or self.ledger.has_read_alone) and not self.ledger.depth:
            self.pause("a write to sharded weights", defers=True)

    def publish_shards(self) -> None:
        """Before persistent parameters are read, have the ranks send each other the ranges that they have written."""
        if self.ledger.depth or not self.ledger.shard_views:
            return
        self.ledger.note_shard_views()
        if self.ledger.unpublished:
            self.pause("a read of small parameters whose ds_tensor was used")

    # The program's own collectives and messages.

    def fence_collectives(self) -> None:
        """Serve the other ranks during the program's waits from now on. All ranks call this at the same point."""
        self.waits.home_thread = threading.get_ident()
        if not self.transport.host.alone:
            distributed_patches.watch(self.waits, order=self.transport.host.ranks)

    # Barriers.

    def pause(self, place: str, defers: bool = False) -> bool:
        """Serve the other ranks until each of them waits too, wherever that is. Return whether all are at `place`."""
        self.recover()
        self._agree(Report(place, pauses=True, defers=defers))
        return all([report.place == place for report in self._reports])

    def barrier(self, place: str, detail: Hashable = None) -> None:
        """Wait until every rank is here, and serve those that are not."""
        self.recover()
        self.waits.note_use()
        self.ledger.wait_for_weights()
        self._agree(Report(place, detail))

    def flush(self, place: str, detail: Hashable = None, for_update: bool = False) -> None:
        """A barrier after which the shards hold every edit, and no gathered copy is left to go out of date.

        It also waits for copies to and from the host, so that the host may touch offloaded memory.

        for_update: an update follows, which leaves frozen weights alone and does its own waiting.
        """
        self.explicit.finish()
        self.ledger.note_shard_views()
        self.ledger.stale |= not for_update or self.prefetcher.frozen_may_change()
        self.barrier(place, detail)
        if for_update:
            self.prefetcher.drop_all(but_frozen=True)
        else:
            self.transport.streams.finish()

    def compare(self, what: str, lines: list[str]) -> None:
        """Straight after a barrier, raise with the first difference unless all ranks give the same lines."""
        if self.transport.unanimous(digest(lines)):
            return
        rows = itertools.zip_longest(*self.transport.host.exchange(lines), fillvalue="nothing more")
        first = next(row for row in rows if len(set(row)) > 1)
        where = by_rank(zip(self.transport.host.ranks, first, strict=True))
        raise RanksOutOfStep(f"all ranks must have the same {what}, in the same order, but they differ:{where}")

    # Agreements.

    @unrecorded
    def _agree(self, wish: Report, is_over: IsOver | None = None) -> bool:
        """Take part in agreements until one grants this rank's wish, and return whether one has.

        is_over: for a wish that `awaits`, whether the partners have come. This returns once no pass is open.
        """
        if self.waits.is_agreeing:
            raise RanksOutOfStep(
                f"a signal handler or a second thread has reached {wish.place} while this rank is still waiting at "
                f"{self._place}. Let it set a flag, and make the call from the training loop"
            )
        self._place = wish.place
        Progress.place = f"waiting at {wish.place}"
        granted = False
        with signals_held_back():
            try:
                while not granted:
                    self.waits.is_agreeing = True
                    self.runner.run_to_fence()
                    granted = self._act(self._exchange(wish), wish, is_over)
                    if wish.awaits and self.runner.plan is None:
                        break
            finally:
                self.waits.is_agreeing = False
        self._last_place = wish.place
        self._place = f"a collective after {wish.place}"
        Progress.place = f"past {wish.place}"
        Progress.count += 1
        return granted

    def _exchange(self, wish: Report) -> list[Report]:
        """All ranks' reports, or one that stands for all."""
        runner = self.runner
        waiting = [] if runner.plan is None else [bucket.key for bucket in runner.waiting]
        inside = self.ledger.depth > 0
        mine = wish._replace(
            needs=(*wish.needs, *waiting),
            inside=inside,
            trace=None if inside or runner.trace is None else tuple(runner.trace),
            gradients=() if inside else tuple([(key, hex(bucket.sent)) for key, bucket in runner.reduced.items()]),
            reductions=tuple(sorted(runner.reductions.items())),
            edits=self.explicit.report(),
            drops=tuple(sorted(self.drops.items())),
            loaded=claims.claims_of_loads(self.ledger),
            edited_in_pass=() if inside else claims.claims_of_forward(self.ledger),
            unpublished=tuple(sorted(self.ledger.unpublished)),
            stale=self.ledger.stale,
            has_failed=self.ledger.has_failed,
            has_failed_update=self.ledger.has_failed_update,
            epoch=self.epoch,
        )
        self.waits.arrivals.agreements += 1
        reports = [mine] if self.transport.unanimous(digest(mine)) else self.transport.host.exchange(mine)
        self._reports = reports
        if self.epoch is not None and any(report.epoch not in (None, self.epoch) for report in reports):
            warn_once(
                "the ranks are in different epochs of the engine's loader, so their shares of the data overlap. "
                "A whole pass on only some ranks moves their epoch on: make it under torch.no_grad(), or call "
                "loader.data_sampler.set_epoch() on all ranks"
            )
        self.ledger.note_agreement()
        self.ledger.has_failed = False
        self.ledger.failures += True in map(_has_failed, reports)
        if not all([report.defers for report in reports]):
            self._apply_edits(reports)
        return reports

    def _apply_edits(self, reports: list[Report]) -> None:
        outdated = any(report.stale or report.edits for report in reports)
        if outdated:  # A gather in flight still reads the shards to which the edits are about to go.
            self.prefetcher.drop_all()
        self.ledger.loaded = {}
        self.ledger.unpublished = set()
        if keys := {key for report in reports for key in report.unpublished}:
            for buffer in dict.fromkeys(self.ledger.lookup(key).buffer for key in sorted(keys)):
                buffer.publish().wait()
        self.explicit.apply([report.edits for report in reports])
        if outdated:
            self.ledger.stale = False
        claims.check(self.ledger, [report.loaded for report in reports], "load_state_dict() or an edit set", _SET_ALIKE)

    def _act(self, reports: list[Report], wish: Report, is_over: IsOver | None) -> bool:
        """Do what the table at the top of this file says, and return whether that grants this rank's wish."""
        at_fence = any([report.fence or report.awaits for report in reports])
        if at_fence and (released := self._released(reports, is_over)):
            if all([report.place == ON_OUR_GROUP for report in reports]) and not self._check_same_place(reports):
                return False
            self.runner.pass_fence()
            return self.transport.rank in released
        if needs := sorted({key for report in reports for key in report.needs}):
            things = [self.ledger.lookup(key) for key in needs]
            if not at_fence:
                things = self.runner.leave_to_plan(things)
            self.explicit.serve([thing for thing in things if isinstance(thing, ShardedParameter)], wish.needs)
            self.runner.serve(things)
            return bool(wish.needs)
        if self.runner.plan is not None and not any(report.inside for report in reports):
            self.runner.close(reports)
            self.ledger.edited = []
            self._gather_exactly({key for report in reports for key, _ in report.edited_in_pass})
            claims.check(self.ledger, [report.edited_in_pass for report in reports], "the forward edited", _EDIT_ALIKE)
            return wish.ends
        if self.runner.plan is None and (begins := [report.begins for report in reports if report.begins]):
            self._check_updates(reports)
            # Forwards go first, so a rank that is ahead waits for the extra ones of the others.
            first = min(begins, key=lambda begin: begin[1].backward)
            self.runner.open(*first)
            return wish.begins == first
        if any(report.pauses for report in reports):
            return wish.pauses
        if at_fence:
            return self._break_tie(reports, wish, is_over)
        return self._check_same_place(reports)

    def _check_updates(self, reports: list[Report]) -> None:
        """Until the next pass, the program may find out about a failed update by itself, and load a checkpoint."""
        self.ledger.has_failed_update = False
        failed = [rank for rank, report in enumerate(reports) if report.has_failed_update]
        if 0 < len(failed) < len(reports):
            raise RanksOutOfStep(
                f"the last update raised on rank(s) {failed} only, so just a part of the model has had it. "
                "Load a checkpoint on all ranks to go on"
            )

    def _gather_exactly(self, edited: set[int]) -> None:
        """An edit in a forward starts from the gathered values, so rounding them would add up from step to step."""
        for record in map(self.ledger.lookup, sorted(edited)):
            if record.buffer.quantized:
                warn_once(f"a forward has edited {record.name} while it was quantized; it now travels exactly")
                record.buffer.quantized = False
                self.prefetcher.drop_all()

    def _released(self, reports: list[Report], is_over: IsOver | None) -> Container[int]:
        """The ranks for which all that they wait for have come."""
        if any([report.awaits for report in reports]) and (released := self._done_waiting(is_over)):
            return released
        if len(reports) == 1 and reports[0].fence:
            return range(self.transport.size)
        return fences.complete([report.fence for report in reports])

    def _done_waiting(self, is_over: IsOver | None) -> set[int]:
        """Collective."""
        return {rank for rank, flag in enumerate(self.transport.flags(bool(is_over and is_over()))) if flag}

    def _break_tie(self, reports: list[Report], wish: Report, is_over: IsOver | None) -> bool:
        """Some ranks are at a fence or wait for a message, and their partners are somewhere else."""

        def may_catch_up(report: Report) -> bool:
            # A rank that begins a pass joins the open one. No rank may leave a backward before its gradients are final.
            return report.begins is not None or (report.ends and not self.runner.kind.backward)

        if any(map(may_catch_up, reports)):
            return may_catch_up(wish)
        awaiting = [report for report in reports if report.awaits]
        if not awaiting and any(report.place == ON_OUR_GROUP for report in reports):
            return self._check_same_place(reports)
        if self._handle_signals(0):
            return False
        self.runner.pass_fence()
        if not awaiting:  # Ranks may issue asynchronous collectives on other groups in any order.
            return wish.fence == min(report.fence for report in reports if report.fence)
        for seconds in _GRACE_SECONDS:
            time.sleep(seconds)
            if released := self._done_waiting(is_over):
                return self.transport.rank in released
        # The partner may be another thread, or the backend may not block at all.
        return wish.awaits or (wish.place, wish.fence) in [(report.place, report.fence) for report in awaiting]

    def _handle_signals(self, seconds: float) -> bool:
        """Collective. Wait a little for a signal, run the handlers that are due, and return whether any rank had one.

        A signal often sends one rank to a save while another, which is holding its own back, waits somewhere else.
        """
        deadline = time.monotonic() + seconds
        while not signals_held_back.held and time.monotonic() < deadline:
            time.sleep(0.01)
        is_due = bool(signals_held_back.held) and threading.current_thread() is threading.main_thread()
        if not any(self.transport.flags(is_due)):
            return False
        self.waits.is_agreeing = False
        if is_due:
            signals_held_back.deliver()
        return True

    def _check_same_place(self, reports: list[Report]) -> bool:
        """Return False if the ranks should report again."""
        if len({(report.place, report.detail) for report in reports}) == 1:
            return True
        if self._handle_signals(_SIGNAL_SKEW_SECONDS):
            return False
        places = [f"at {report.place}" for report in reports]
        if len(set(places)) == 1:
            places = [f"at {report.place}, with {report.detail}" for report in reports]
        where = by_rank(zip(self.transport.host.ranks, places, strict=True))
        raise RanksOutOfStep(f"every rank must make this call, with the same arguments, but they differ:{where}")


_coordinators: "weakref.WeakKeyDictionary[dist.ProcessGroup, Coordinator]" = weakref.WeakKeyDictionary()


def coordinator_for(group: dist.ProcessGroup | None, device: torch.device) -> Coordinator:
    """The first call for a group is collective."""
    group = group or get_world_group()
    if group not in _coordinators:
        _coordinators[group] = Coordinator(open_transport(group, device))
    return _coordinators[group]


def coordinator_of(ledger: Ledger) -> Coordinator:
    return _coordinators[ledger.transport.group]
