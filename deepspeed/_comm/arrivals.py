"""Tells a rank when its partners have begun a message or a collective, without the help of any other rank.

Operations that match each other in order, such as the collectives of one process group, form a *series*. Each rank
counts how many of a series it has begun, and the counts spread as in a collective of the host channel: to the members
1, 2, 4, ... places ahead, each time with the least count known so far. The channel's threads pass them on, so a rank
may go about other work. Counts only grow, so the next notice makes up for one that was never sent.

A rank that has waited for a while asks the partners that are missing for their counts, and what they are doing.
"""

import collections
import dataclasses
import enum
import math
import sys
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from .endpoint import Refusal
from .host import HostGroup, ring_distances

_LEAST_ASKING_SECONDS = 1.0


class Ticket(NamedTuple):
    """One operation of a series."""

    key: Hashable
    number: int
    members: Sequence[int]

    @classmethod
    def for_any_of(cls, members: Sequence[int]) -> "Ticket":
        """That of a receive from any rank. It is in no series, so all its partners always seem to be missing."""
        return cls(None, sys.maxsize, members)


class Outcome(enum.Enum):
    ARRIVED = "the partners have begun the operation, or there is no point in waiting for them"
    NEEDED = "a partner cannot begin it before an agreement, which needs this rank"
    COMING = "the partners that are missing may yet begin it"


class _State(NamedTuple):
    """A rank's answer to a question about a series."""

    agreements: int
    begun: float
    blocker: tuple[int, Hashable, int] | None  # The partner that it waits for, with the key and the number.


@dataclasses.dataclass
class _Series:
    members: Sequence[int] = ()
    begun: int = 0
    heard: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)  # By distance.
    told: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)  # By distance.
    answers: dict[int, float] = dataclasses.field(default_factory=dict)  # The count that each rank gave when asked.


class Arrivals:
    """Ranks are numbered as in the host group."""

    def __init__(self, host: HostGroup) -> None:
        self._host = host
        self.agreements = 0  # The number that this rank has entered. The coordinator counts them.
        self._series: dict[Hashable, _Series] = collections.defaultdict(_Series)
        self._changed = threading.Condition()
        self._blocker: tuple[int, Hashable, int] | None = None
        host.offer("begun", self._hear)
        host.offer("state", self._state)

    # Counting.

    def begin(self, key: Hashable, members: Sequence[int], tells: bool = True) -> Ticket:
        """Count an operation. `tells` is False if the partners are known to be there already."""
        with self._changed:
            series = self._series[key]
            series.members = members
            series.begun += 1
            ticket = Ticket(key, series.begun, members)
        if tells:
            self._spread(key)
        return ticket

    def _hear(self, key: Hashable, distance: int, count: int) -> None:
        with self._changed:
            heard = self._series[key].heard
            heard[distance] = max(heard[distance], count)
            self._changed.notify_all()
        self._spread(key)

    def _spread(self, key: Hashable) -> None:
        notices = []
        with self._changed:
            series = self._series[key]
            members = series.members
            least = series.begun
            for distance in ring_distances(len(members)):
                if least > series.told[distance]:
                    series.told[distance] = least
                    ahead = members[(members.index(self._host.rank) + distance) % len(members)]
                    notices.append((ahead, distance, least))
                least = min(least, series.heard[distance])
        for ahead, distance, count in notices:
            self._host.tell(ahead, "begun", key, distance, count)

    def _state(self, key: Hashable) -> tuple:
        # The count is read last. A rank that was in an agreement, and had not begun even afterwards, is stuck there.
        agreements = self.agreements
        blocker = self._blocker
        with self._changed:
            return agreements, math.inf if self._host.has_left else self._series[key].begun, blocker

    # Waiting.

    def wait(self, ticket: Ticket, seconds: float) -> bool:
        """Whether the notices say, within that time, that all partners have begun."""
        with self._changed:
            return self._changed.wait_for(lambda: self._is_complete(ticket), seconds)

    def inquire(self, ticket: Ticket, seconds: float) -> Outcome:
        """Until `end_wait`, other ranks that ask are told for whom this one waits."""
        seconds = max(seconds, _LEAST_ASKING_SECONDS)
        outcome = Outcome.ARRIVED
        for rank, state in self._missing(ticket, seconds):
            if state.agreements > self.agreements:
                return Outcome.NEEDED
            if outcome is Outcome.ARRIVED and ticket.key is not None:
                self._blocker = rank, ticket.key, ticket.number
                # NCCL lets the host go on, so a circle of waits need not be the program's fault.
                if self._leads_back_here(state, seconds):
                    return Outcome.ARRIVED
            outcome = Outcome.COMING
        return outcome

    def end_wait(self) -> None:
        self._blocker = None

    def have_arrived(self, ticket: Ticket) -> bool:
        """The exact answer if the partners stand still, since it does not rely on notices that may be on their way."""
        return not any(self._missing(ticket, self._host.timeout.total_seconds()))

    def absent(self, ticket: Ticket) -> list[int]:
        """The global ranks that have not begun the operation."""
        return [self._host.ranks[rank] for rank, _ in self._missing(ticket, _LEAST_ASKING_SECONDS)]

    def _is_complete(self, ticket: Ticket) -> bool:
        with self._changed:
            heard = self._series[ticket.key].heard
            return all([heard[distance] >= ticket.number for distance in ring_distances(len(ticket.members))])

    def _missing(self, ticket: Ticket, seconds: float) -> Iterator[tuple[int, _State]]:
        with self._changed:
            answers = self._series[ticket.key].answers
        for rank in ticket.members:
            if rank != self._host.rank and answers.get(rank, 0) < ticket.number and not self._is_complete(ticket):
                state = self._ask(rank, ticket.key, seconds)
                answers[rank] = state.begun
                if state.begun < ticket.number:
                    yield rank, state

    def _leads_back_here(self, state: _State, seconds: float) -> bool:
        """Whether the rank in that state waits, perhaps through others, for this one."""
        seen = set()
        while state.blocker is not None and state.blocker not in seen:
            seen.add(state.blocker)
            rank, key, number = state.blocker
            state = self._ask(rank, key, seconds)
            if state.begun >= number:
                return False
            if rank == self._host.rank:
                return True
        return False

    def _ask(self, rank: int, key: Hashable, seconds: float) -> _State:
        try:
            return _State(*self._host.ask(rank, "state", key, seconds=seconds))
        except ConnectionError:  # It is gone, and the operation itself will say so.
            return _State(0, math.inf, None)
        except (OSError, Refusal):
            return _State(0, 0, None)
