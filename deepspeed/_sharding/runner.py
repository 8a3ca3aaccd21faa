"""Issues the collectives of the open pass, in the order of its plan. It never waits for another rank's program."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

from .bucket import Bucket
from .group import ParameterGroup
from .ledger import Ledger
from .plan import FENCE, Plan, Task
from .prefetch import Prefetcher
from .reports import Pass, Report

# The number of full buckets that may wait for their turn in the plan, before their memory forces them out.
_MOST_WAITING = 2


class Runner:
    def __init__(self, ledger: Ledger, prefetcher: Prefetcher) -> None:
        self._ledger = ledger
        self._prefetcher = prefetcher
        self.plan: Plan | None = None  # This is None between passes.
        self.kind = Pass("", False, False)
        # The keys of the tasks that this rank has reached in the pass. It is None if the rank only follows the others.
        self.trace: list[int] | None = None
        self.waiting: list[Bucket] = []  # These are full, but their turn has not come.
        self.reduced: dict[int, Bucket] = {}  # By key, those that have gone out in this pass.
        # For each planner's key, the reductions that this rank has added up since it last cleared the gradients.
        self.reductions: collections.Counter[int] = collections.Counter()
        self._cursor = 0
        self._stop = 0  # The place in the plan of the next fence, or its end.
        self._missed = False  # Some rank has needed a task that the plan did not offer.
        # Collectives that were agreed on. One stays here if it fails for lack of memory, and is issued later.
        self._due: collections.deque[Callable[[], None]] = collections.deque()

    # What this rank's program leads to.

    def reach(self, task: Task) -> None:
        assert self.trace is not None
        self.trace.append(task.key)

    def gather_in_turn(self, group: ParameterGroup) -> bool:
        """Follow the plan as far as the group. Return False if its gather has to be asked for."""
        assert self.plan is not None
        held = self._prefetcher.held
        turn = self.plan.find(group, self._cursor)
        if turn is not None and turn < self._stop and (turn == self._cursor or group not in held):
            self._run_through(turn)
            self._run_waiting()
        return group in held

    def reduce_in_turn(self, bucket: Bucket) -> None:
        self.reach(bucket)
        if bucket not in self.waiting:
            self.waiting.append(bucket)
        self._run_waiting()

    def make_room(self) -> bool:
        """Follow the plan until few buckets wait. Return False if their reductions have to be asked for."""
        assert self.plan is not None
        while len(self.waiting) > _MOST_WAITING:
            turns = [turn for each in self.waiting if (turn := self.plan.find(each, self._cursor)) is not None]
            if not turns or min(turns) >= self._stop:
                return False
            self._run_through(min(turns))
        return True

    def run_to_fence(self) -> None:
        """Issue the plan up to its next fence or its end, as a rank must before it reports."""
        if self.plan is not None:
            self._run_through(self._stop - 1)

    # What all ranks do alike, at an agreement.

    def open(self, planner: int, kind: Pass) -> None:
        plan = self.plan = self._ledger.lookup(planner).plan(kind)
        self.kind = kind
        self._cursor = 0
        self._stop = plan.next_fence(0)
        self._missed = False
        self._prefetcher.begin(plan, kind.is_last)

    def pass_fence(self) -> None:
        if self.plan is not None and self._stop < len(self.plan.tasks):
            self._cursor = self._stop + 1
            self._stop = self.plan.next_fence(self._cursor)

    def leave_to_plan(self, needed: list[Any]) -> list[Any]:
        """Pass the next fence if the plan has some of these behind it, and return the others."""
        if self.plan is None:
            return needed
        others = [thing for thing in needed if self.plan.find(thing, self._stop) is None]
        if len(others) < len(needed):
            self.pass_fence()
        return others

    def serve(self, needed: Sequence[object]) -> None:
        """Run the tasks among these, outside the plan."""
        buckets = [thing for thing in needed if isinstance(thing, Bucket)]
        groups = [thing for thing in needed if isinstance(thing, ParameterGroup)]
        self._missed |= bool(buckets or groups)
        self._due += [functools.partial(self._reduce, bucket) for bucket in buckets]
        self._due.append(functools.partial(self._prefetcher.serve, groups))
        self._run_due()

    def close(self, reports: Sequence[Report]) -> None:
        plan = self.plan
        reduced = self.reduced
        assert plan is not None
        self.plan = None
        self.trace = None
        self.reduced = {}
        traces = dict.fromkeys(report.trace for report in reports if report.trace is not None)
        if plan.is_backward and self._missed and not plan.learned:
            self._ledger.transport.pool.clear()  # With no plan, more buckets waited at once than later passes need.
        if traces:
            lookup = self._ledger.lookup
            tasks = [[FENCE if key == FENCE.key else lookup(key) for key in trace] for trace in traces]
            plan.learn(tasks, self._missed)
        self._prefetcher.end(plan)
        for report in reports:
            for key, bits in report.gradients:
                reduced[key].used |= int(bits, 16)
        for bucket in reduced.values():
            bucket.end_pass()

    # The steps.

    def _run_through(self, last: int) -> None:
        """Issue the plan's tasks up to and including the one at `last`."""
        assert self.plan is not None
        if self._due:
            self._run_due()
        while self._cursor <= last:
            task: Any = self.plan.tasks[self._cursor]
            if task.gathers:
                self._prefetcher.step(self.plan, self._cursor)
            else:
                self._reduce(task)
            self._cursor += 1  # A step that has run out of memory is made again.

    def _run_due(self) -> None:
        while self._due:
            self._due[0]()
            self._due.popleft()

    def _run_waiting(self) -> None:
        assert self.plan is not None
        tasks = self.plan.tasks
        while self.waiting and self._cursor < len(tasks) and tasks[self._cursor] in self.waiting:
            self._run_through(self._cursor)

    def _reduce(self, bucket: Bucket) -> None:
        bucket.reduce(self.kind.is_last)
        if bucket in self.waiting:
            self.waiting.remove(bucket)
        self.reduced[bucket.key] = bucket
        self.reductions[bucket.planner_key] += 1
