"""Measures how long compute stands still, and for what. Nothing is measured unless a `Meter` is running.

On a GPU the host does not wait for a collective: it tells the compute stream to. So a wait is the time between two
events on that stream, one on each side of the call. The same pair measures a wait of the host's, since it counts only
the part for which the stream has run out of work. On a CPU the marks are readings of the clock.
"""

import collections
import contextlib
import enum
import itertools
from collections.abc import Iterator
from typing import Any, ClassVar, Protocol

_NOT_TIMED = contextlib.nullcontext()
_numbers = itertools.count(1)


class Cause(enum.Enum):
    """What compute can wait for. The values are the report's words."""

    GATHER = "gathers"
    REDUCTION = "reductions"
    OFFLOAD = "offload"
    RANKS = "slowest rank"


class Clock(Protocol):
    """The part of `Streams` that tells the time."""

    def mark(self) -> Any: ...

    def milliseconds(self, start: Any, end: Any) -> float: ...


class Meter:
    """Adds up the waits of this process for as long as it runs, whichever engine or thread has them."""

    running: ClassVar["Meter | None"] = None

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._is_waiting = False
        self._marks: list[tuple[tuple[int, Cause], Any, Any]] = []
        self._times: dict[tuple[int, Cause], float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        """Measure inside the block. Its end waits for the device to reach the last mark."""
        outer = Meter.running
        Meter.running = self
        try:
            yield
        finally:
            Meter.running = outer
            marks = self._marks
            self._marks = []
        for key, start, end in marks:
            self._times[key] += self._clock.milliseconds(start, end)

    def take(self) -> list[tuple[Cause, float]]:
        """The milliseconds since the last call: a total for each cause, and then each collective's in order of issue.

        So ranks that have issued the same collectives have lists that match, entry by entry.
        """
        times = self._times
        self._times = collections.defaultdict(float)
        totals = [(cause, times.pop((0, cause), 0.0)) for cause in Cause]
        return totals + [(cause, times[number, cause]) for number, cause in sorted(times)]

    @contextlib.contextmanager
    def _time(self, key: tuple[int, Cause]) -> Iterator[None]:
        start = self._clock.mark()
        if start is None:  # A side stream is about to wait, which does not hold compute up.
            yield
            return
        self._is_waiting = True
        try:
            yield
        finally:
            self._is_waiting = False
        self._marks.append((key, start, self._clock.mark()))


def waiting_for(cause: Cause, number: int = 0) -> contextlib.AbstractContextManager:
    """The context of a call that may hold compute up. A wait inside another counts as the outer one.

    number: from `next_number`, if the wait is for a collective.
    """
    meter = Meter.running
    if meter is None or meter._is_waiting:
        return _NOT_TIMED
    return meter._time((number, cause))


def next_number() -> int:
    """A number for a collective that is being issued."""
    return next(_numbers)
