"""Plans: the order of collectives in one kind of pass, which all ranks learn from the same traces.

A trace lists the tasks that one rank reached. A plan is a sequence that holds each recent trace as a subsequence.
"""

import bisect
import difflib
import functools
import itertools
from collections.abc import Sequence
from typing import Protocol

# A plan that is longer than needed, or out of order, gives way to a trace that came this many times running.
_PATIENCE = 3


class Task(Protocol):
    """A collective that ranks can ask for by key: gathering a group, or reducing a bucket."""

    key: int
    gathers: bool
    numel: int


class _FenceMark:
    """Stands in a trace, and in a plan, where the program had a collective of its own."""

    key = -1
    gathers = False
    numel = 0


FENCE: Task = _FenceMark()


def merge(first: Sequence[Task], second: Sequence[Task]) -> list[Task]:
    """A short sequence that has both as subsequences."""
    merged: list[Task] = []
    matcher = difflib.SequenceMatcher(None, [t.key for t in first], [t.key for t in second], autojunk=False)
    for kind, a, a_end, b, b_end in matcher.get_opcodes():
        merged += first[a:a_end]
        if kind != "equal":
            merged += second[b:b_end]
    return merged


class Plan:
    def __init__(self, tasks: Sequence[Task] = (), is_backward: bool = False, backward_follows: bool = False) -> None:
        self.is_backward = is_backward
        self.backward_follows = backward_follows
        self.learned = False
        self._candidate: list[Task] = []
        self._repeats = 0
        self._adopt(list(tasks))

    def find(self, task: Task, start: int) -> int | None:
        places = self._places.get(task.key, ())
        at = bisect.bisect_left(places, start)
        return places[at] if at < len(places) else None

    def next_fence(self, start: int) -> int:
        """The place of the next fence, or else the end."""
        at = self.find(FENCE, start)
        return len(self.tasks) if at is None else at

    def distance(self, task: Task, start: int) -> float:
        """Elements gathered from step `start` until the task's next turn, its own included."""
        at = self.find(task, start)
        if at is not None:
            return self._before[at + 1] - self._before[start]
        if self.backward_follows and task.key in self._places:  # Backward retraces the pass from its end.
            return 2 * self._before[-1] - self._before[start] - self._before[self._places[task.key][-1]]
        return float("inf")

    def learn(self, traces: Sequence[list[Task]], missed: bool) -> None:
        """`missed` says that some rank needed a task that the plan did not offer in time."""
        if len(traces) > 1 and self.learned and not missed:
            # The plan has served every rank, so their traces need no merging. Only unused tasks could be spared.
            reached = {task for trace in traces for task in trace}
            wanted = [task for task in self.tasks if task in reached]
        else:
            wanted = functools.reduce(merge, traces)
        self._repeats = self._repeats + 1 if wanted == self._candidate else 1
        self._candidate = wanted
        if wanted != self.tasks:
            if not self.learned or self._repeats >= _PATIENCE:
                self._adopt(wanted)
            elif missed:
                both = merge(self.tasks, wanted)
                # Paths that never repeat must not grow the plan for ever.
                self._adopt(both if len(both) <= len(wanted) + 2 * len({task.key for task in both}) else wanted)
        self.learned = True

    def _adopt(self, tasks: list[Task]) -> None:
        self.tasks = tasks
        self._before = [0, *itertools.accumulate(task.numel if task.gathers else 0 for task in tasks)]
        self._places: dict[int, list[int]] = {}
        for index, task in enumerate(tasks):
            self._places.setdefault(task.key, []).append(index)
