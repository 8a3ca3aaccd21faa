"""Keeps the ranks of a group on one sequence of collectives, whatever each rank's model does.

A *pass* is a forward or a backward. In it, every rank issues the whole of the pass's plan, in order, whether or not
it needs each step. All else is settled by *votes* on the host. A rank votes only once it has issued the whole plan,
so at a vote all ranks have issued the same collectives, and they can agree on the next:

    someone needs a task      all run it; those who were waiting vote again
    a pass is open            it closes, and its plan learns from the ranks' traces
    someone begins a pass     it opens; the others follow its plan as spectators, adding zeros
    all are at one meeting    they go on; if the meetings differ, all raise

Ranks that agree pay two votes for a pass, each an exchange of one number. The order belongs to the process group,
so all engines on a group share one schedule.

A rank that waits in a collective of the model's own cannot vote. A model that knows where those are may have an empty
plan instead, and put a *fence* before each: it serves the other ranks until all have reached a fence or the end.
"""

import collections
import hashlib
import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from deepspeed._comm.collectives import get_world_group
from deepspeed._comm.host import RanksOutOfStep, by_rank
from deepspeed._comm.selection import open_transport
from deepspeed._comm.transport import Transport
from deepspeed._utils.torch_internals import after_backward, in_backward, unrecorded

from .loans import Edit, Loans
from .plan import Plan, Task
from .residency import Residency
from .slot import Slot

if TYPE_CHECKING:
    from .bucket import Bucket

# Full buckets that may wait for their turn in the plan before their memory forces the issue.
_MOST_WAITING = 2


class Pass(NamedTuple):
    """A kind of pass. Each has a plan of its own."""

    name: str
    backward: bool
    variant: Hashable


class Owner(Protocol):
    key: int

    def plan(self, kind: Pass) -> Plan: ...


class Ballot(NamedTuple):
    place: str
    detail: Hashable = None  # Must match too, for two ranks to be at one meeting.
    begins: tuple[int, Pass] | None = None
    needs: tuple[int, ...] = ()
    inside: bool = False  # The rank is in the middle of the open pass.
    trace: tuple[int, ...] | None = None
    gradients: tuple[tuple[int, int], ...] = ()  # For each bucket, a bit for each parameter that had a gradient.
    summed: tuple[tuple[int, int], ...] = ()
    edits: tuple[Edit, ...] = ()
    loaded: tuple[int, ...] = ()
    stale: bool = False
    fence: bool = False


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest(), "little") >> 1


class Schedule:
    def __init__(self, transport: Transport) -> None:
        self.transport, self.device = transport, transport.device
        self.residency = Residency(self)
        self.loans = Loans(self)
        self.depth = 0  # Of nested passes on this rank; only the outermost counts.
        self.summed: collections.Counter[int] = collections.Counter()  # By owner: reductions since it last cleared.
        self._ballots: list[Ballot] = []
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._keys = itertools.count()
        self._plan: Plan | None = None
        self._pass = Pass("", False, None)
        self._cursor = 0
        self._missed = False
        self._trace: list[int] | None = None
        self._waiting: list[Bucket] = []
        self._reduced: dict[int, Bucket] = {}
        self._joined_backward = False
        self._place = self._last_place = "the start"
        transport.host.whereabouts = lambda: (f"waiting at {self._place}", self._last_place)

    def register(self, thing: object) -> int:
        """A key that means the same on all ranks, as they all build the same things in the same order."""
        key = next(self._keys)
        if thing is not None:
            self._known[key] = thing
        return key

    def lookup(self, key: int) -> Any:
        if key not in self._known:
            raise RanksOutOfStep("another rank uses a parameter that this one lacks; all must build the same model")
        return self._known[key]

    # What a rank says about itself.

    def enter(self, owner: Owner, kind: Pass) -> None:
        if self.depth == 0:
            self.loans.finish()
            self._vote_until_done(Ballot(f"the start of {kind.name}", begins=(owner.key, kind)))
            self._trace = []
            self.residency.count_references(kind.backward or bool(kind.variant))
        self.depth += 1

    def leave(self, failed: bool = False) -> None:
        """A rank that failed does not wait here, so that its error comes out. Its next vote finishes the pass."""
        self.depth -= 1
        if self.depth == 0:
            self.residency.unbind_all()
            if failed:
                self._trace = None
            elif self._plan is not None:
                self._vote_until_done(Ballot(f"the end of {self._pass.name}"), ends=True)

    def join_backward(self, owner: Owner, kind: Pass) -> None:
        """From inside autograd: be in a pass until the running backward ends."""
        if self.depth == 0:
            self.enter(owner, kind)
            self._joined_backward = True
            after_backward(self._leave_backward)

    def _leave_backward(self) -> None:
        self._joined_backward = False
        self.leave()

    def recover(self) -> None:
        """A backward that raised never ran its callbacks."""
        if self._joined_backward and not in_backward():
            self._joined_backward = False
            self.abandon()

    def abandon(self) -> None:
        self.residency.running.clear()
        if self.depth:
            self.depth = 1
            self.leave(failed=True)

    def finish_abandoned(self) -> None:
        if self._plan is not None and not self.depth:
            self._vote_until_done(Ballot(f"the end of {self._pass.name}"), ends=True)

    def uneven(self, owner: Owner) -> str:
        """Empty if, at the last vote, all ranks' shards of the owner's gradient summed the same reductions."""
        counts = [str(dict(ballot.summed).get(owner.key, 0)) for ballot in self._ballots]
        return by_rank(zip(self.transport.host.ranks, counts, strict=True)) if len(set(counts)) > 1 else ""

    def meet(self, place: str, detail: Hashable = None) -> None:
        """Wait until every rank is here, serving those that are not."""
        self.recover()
        self._vote_until_done(Ballot(place, detail))

    def settle(self, place: str, detail: Hashable = None, finish: bool = True) -> None:
        """A meeting after which the shards hold every edit, and no gathered copy is left to go out of date.

        finish: also wait for copies to and from the host, so that it may touch offloaded memory.
        """
        self.loans.finish()
        self.residency.stale = True
        self.meet(place, detail)
        if finish:
            self.transport.streams.finish()

    def compare(self, what: str, lines: list[str]) -> None:
        """Straight after a meeting. Raise, with the first difference, unless all ranks give the same lines."""
        if not self.transport.unanimous(_digest(lines)):
            rows = itertools.zip_longest(*self.transport.host.exchange(lines), fillvalue="nothing more")
            where = by_rank(zip(self.transport.host.ranks, next(row for row in rows if len(set(row)) > 1), strict=True))
            raise RanksOutOfStep(f"all ranks must have the same {what}, in the same order, but they differ:{where}")

    def request(self, things: Sequence[Slot | Task], place: str) -> None:
        self.recover()
        self._vote_until_done(Ballot(place, needs=tuple(thing.key for thing in things)))

    def reach(self, unit: Task, held: bool, name: str) -> None:
        """This rank is about to use a unit. On return its gather has been issued."""
        assert self._plan is not None and self._trace is not None
        self._trace.append(unit.key)
        at = self._plan.find(unit, self._cursor)
        if at is not None and (at == self._cursor or not held):
            self._run_through(at)
            self._run_waiting()
        elif not held:
            self.request([unit], f"a gather of {name} in {self._pass.name}")

    def due(self, bucket: "Bucket", can_wait: bool) -> None:
        """A bucket's gradients are ready. It goes out at its turn in the plan."""
        assert self._plan is not None and self._trace is not None
        self._trace.append(bucket.key)
        self._add_waiting(bucket)
        self._run_waiting()
        while not can_wait and len(self._waiting) > _MOST_WAITING:
            turns = [at for b in self._waiting if (at := self._plan.find(b, self._cursor)) is not None]
            if turns:
                self._run_through(min(turns))
            else:
                self.request(self._waiting, f"a reduction of gradients in {self._pass.name}")

    def hold(self, bucket: "Bucket") -> None:
        """A bucket's gradients are ready, in a pass with no plan. It goes out at the next vote."""
        self._add_waiting(bucket)
        if len(self._waiting) > _MOST_WAITING:
            self.request(self._waiting, f"a reduction of gradients in {self._pass.name}")

    def _add_waiting(self, bucket: "Bucket") -> None:
        if bucket not in self._waiting:
            self._waiting.append(bucket)

    def fence(self, place: str) -> None:
        self._vote_until_done(Ballot(place, fence=True))

    def is_waiting(self, bucket: "Bucket") -> bool:
        return bucket in self._waiting

    # What all ranks do alike.

    def _run_through(self, last: int) -> None:
        assert self._plan is not None
        while self._cursor <= last:
            task: Any = self._plan.tasks[self._cursor]
            self._cursor += 1
            if task.gathers:
                self.residency.step(self._plan, self._cursor - 1)
            else:
                self._reduce(task)

    def _run_waiting(self) -> None:
        assert self._plan is not None
        tasks = self._plan.tasks
        while self._waiting and self._cursor < len(tasks) and tasks[self._cursor] in self._waiting:
            self._run_through(self._cursor)

    def _reduce(self, bucket: "Bucket") -> None:
        if bucket in self._waiting:
            self._waiting.remove(bucket)
        self._reduced[bucket.key] = bucket
        self.summed[bucket.model.key] += 1
        bucket.reduce()

    @unrecorded
    def _vote_until_done(self, wish: Ballot, ends: bool = False) -> None:
        self._place = wish.place
        while True:
            if self._plan is not None:
                self._run_through(len(self._plan.tasks) - 1)
            ballots = self._vote(wish)
            if needs := sorted({key for ballot in ballots for key in ballot.needs}):
                self._serve([self.lookup(key) for key in needs], wish.needs)
                if wish.needs or (wish.fence and all(ballot.fence or not ballot.inside for ballot in ballots)):
                    break
            elif any(ballot.fence for ballot in ballots):
                if wish.fence:
                    break
            elif self._plan is not None and not any(ballot.inside for ballot in ballots):
                self._close(ballots)
                if ends:
                    break
            elif self._plan is None and (begins := [ballot.begins for ballot in ballots if ballot.begins]):
                # Forwards go first: a rank that is ahead waits for the others' extra ones.
                first = min(begins, key=lambda begin: begin[1].backward)
                self._open(*first)
                if wish.begins == first:
                    break
            else:
                self._check_same_place(ballots)
                break
        self._last_place = wish.place
        self._place = f"a collective after {wish.place}"

    def _vote(self, wish: Ballot) -> list[Ballot]:
        """All ranks' ballots, or one that stands for all."""
        mine = wish._replace(
            needs=(*wish.needs, *(bucket.key for bucket in self._waiting if self._plan is not None)),
            inside=self.depth > 0,
            trace=None if self.depth or self._trace is None else tuple(self._trace),
            gradients=tuple((key, bucket.sent) for key, bucket in self._reduced.items()),
            summed=tuple(sorted(self.summed.items())),
            edits=self.loans.report(),
            loaded=tuple(self.loans.loaded),
            stale=self.residency.stale,
        )
        ballots = [mine] if self.transport.unanimous(_digest(mine)) else self.transport.host.exchange(mine)
        self._ballots = ballots
        self.loans.apply(ballots)
        if any(ballot.stale or ballot.edits for ballot in ballots):
            self.residency.drop_all()
        return ballots

    def _serve(self, things: list[Any], mine: tuple[int, ...]) -> None:
        self.loans.serve([thing for thing in things if isinstance(thing, Slot)], mine)
        tasks = [thing for thing in things if not isinstance(thing, Slot)]
        for task in tasks:
            if not task.gathers:
                self._reduce(task)
        self.residency.serve([task for task in tasks if task.gathers])
        self._missed |= bool(tasks)

    def _open(self, owner: int, kind: Pass) -> None:
        self._plan, self._pass = self.lookup(owner).plan(kind), kind
        self._cursor, self._missed = 0, False
        assert self._plan is not None
        self.residency.begin(self._plan)

    def _close(self, ballots: list[Ballot]) -> None:
        plan, reduced = self._plan, self._reduced
        assert plan is not None
        self._plan, self._trace, self._reduced = None, None, {}
        traces = dict.fromkeys(ballot.trace for ballot in ballots if ballot.trace is not None)
        if traces:
            plan.learn([[self.lookup(key) for key in trace] for trace in traces], self._missed)
        self.residency.end(plan)
        for ballot in ballots:
            for key, bits in ballot.gradients:
                reduced[key].used |= bits
        for bucket in reduced.values():
            bucket.end_pass()

    def _check_same_place(self, ballots: list[Ballot]) -> None:
        if len({(ballot.place, ballot.detail) for ballot in ballots}) > 1:
            same = len({ballot.place for ballot in ballots}) == 1
            places = [f"at {ballot.place}" + (f", with {ballot.detail}" if same else "") for ballot in ballots]
            where = by_rank(zip(self.transport.host.ranks, places, strict=True))
            raise RanksOutOfStep(f"every rank must make this call, with the same arguments, but they differ:{where}")


_schedules: "weakref.WeakKeyDictionary[dist.ProcessGroup, Schedule]" = weakref.WeakKeyDictionary()


def schedule_for(group: dist.ProcessGroup | None, device: torch.device) -> Schedule:
    """Collective, the first time."""
    group = group or get_world_group()
    if group not in _schedules:
        _schedules[group] = Schedule(open_transport(group, device))
    return _schedules[group]
