"""Keeps a rank serving the others while it waits for a message or a collective of the program's own.

Where all ranks are sure to come to an agreement, the rank waits in agreements. That is so while a pass is open, and
ahead of a collective of all ranks. Elsewhere the other ranks may never come, so the rank waits for its partners alone
(arrivals.py), and joins an agreement only once a partner is stuck in it.

This must never hold up a program that would have gone on. So a wait also ends when the operation is through, whatever
the counts say, and when nothing else could happen.
"""

import datetime
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import torch.distributed as dist

from deepspeed._comm.arrivals import Arrivals, Outcome, Ticket
from deepspeed._comm.host import RanksOutOfStep
from deepspeed._utils.torch_internals import belongs_to_this_job, group_timeout, in_backward

from .fences import Fence
from .ledger import Ledger
from .plan import FENCE
from .reports import Report
from .runner import Runner

ON_OUR_GROUP = "a collective of the program's own"
_ON_ANOTHER_GROUP = "a collective of the program's own, on another process group"
_AT_A_MESSAGE = Report("a send or a receive of the program's own", awaits=True, defers=True)
_TAGS = 64  # Tags are told apart modulo this, since a program may use a new one for each message.
# In seconds, the first and the longest pause between two looks at the operation, and between two questions.
_LOOKS = (0.002, 0.05)
_QUESTIONS = (0.05, 1.0)

IsOver = Callable[[], bool]


class Meeting(NamedTuple):
    """An operation whose partners, among the ranks of one coordinator, may have yet to begin it."""

    waits: "ProgramWaits"
    wish: Report
    ticket: Ticket


class ProgramWaits:
    """One coordinator's side of the program's operations. `agree` and `recover` are its methods."""

    # The one whose engine this process has used last, and the thread that did.
    _latest: ClassVar[tuple[int, int]] = (0, 0)

    def __init__(
        self,
        ledger: Ledger,
        runner: Runner,
        agree: Callable[[Report, IsOver | None], bool],
        recover: Callable[[], None],
    ) -> None:
        self._ledger = ledger
        self._runner = runner
        self._agree = agree
        self._recover = recover
        self._host = ledger.transport.host
        self.arrivals = Arrivals(self._host)
        self.is_agreeing = False  # The coordinator sets this.
        self.home_thread: int | None = None  # The thread that made the engine.
        self._fences: weakref.WeakKeyDictionary[dist.ProcessGroup, Fence | None] = weakref.WeakKeyDictionary()
        self._places = {rank: index for index, rank in enumerate(self._host.ranks)}

    def note_use(self) -> None:
        if not in_backward():  # Autograd may run on a thread of its own.
            ProgramWaits._latest = id(self), threading.get_ident()

    # What distributed_patches.py calls.

    def before_collective(self, group: dist.ProcessGroup, description: str, is_timed: bool = False) -> Meeting | None:
        """Wait at a fence, or else return what to wait for.

        is_timed: the collective has a timeout of its own and names the ranks that are late, so it cannot wait for all.
        """
        fence = self._fence_of(group)
        if fence is None:
            return None
        covers_all = fence.size == self._host.size and not is_timed
        is_ours = covers_all and group is self._ledger.transport.group
        wish = Report(ON_OUR_GROUP if is_ours else _ON_ANOTHER_GROUP, description, fence=fence, defers=True)
        members = fence.members(self._host.rank)
        if self.may_serve() and (covers_all or self._all_will_agree()):
            self.wait_in_agreements(wish, group_timeout(group))
            self.arrivals.begin(group.group_name, members, tells=False)
            return None
        wish = wish._replace(place=_ON_ANOTHER_GROUP, awaits=True)
        return Meeting(self, wish, self.arrivals.begin(group.group_name, members))

    def before_batch(self, group: dist.ProcessGroup) -> None:
        """NCCL takes a batch of messages as one operation of its group, and may block in it to connect the ranks."""
        fence = self._fence_of(group)
        if fence is not None and self.may_serve() and self._all_will_agree():
            wish = Report(_ON_ANOTHER_GROUP, "batch_isend_irecv", fence=fence, defers=True)
            self.wait_in_agreements(wish, group_timeout(group))

    def after_message(
        self, group: dist.ProcessGroup, ends: tuple[int, int] | None, tag: int, is_batched: bool
    ) -> Meeting | None:
        """`ends` are the sender and the receiver, as the group numbers them, or None for a receive from any rank."""
        fence = self._fence_of(group)
        if fence is None:
            return None
        if ends is None:
            return Meeting(self, _AT_A_MESSAGE, Ticket.for_any_of(fence.members(self._host.rank)))
        ranks = {dist.get_global_rank(group, rank) for rank in ends}
        members = sorted(self._places[rank] for rank in ranks if rank in self._places)
        if len(members) < 2:
            return None
        ticket = self.arrivals.begin((group.group_name, *ends, tag % _TAGS), members)
        has_had_a_fence = is_batched and self._all_will_agree()
        return None if has_had_a_fence else Meeting(self, _AT_A_MESSAGE, ticket)

    # What a wait calls.

    @property
    def has_open_pass(self) -> bool:
        return self._runner.plan is not None

    def may_serve(self) -> bool:
        """Threads that have nothing to do with the engine are left alone."""
        if self.is_agreeing or self._host.failure or self._host.has_left:
            return False
        if not in_backward():
            if threading.get_ident() not in (ProgramWaits._latest[1], self.home_thread):
                return False
            self._recover()
        return True

    def wait_in_agreements(self, wish: Report, patience: datetime.timedelta, is_over: IsOver | None = None) -> bool:
        """Return whether the wish was granted, as it always is without `is_over`."""
        if self._ledger.depth and self._runner.trace is not None:
            self._runner.reach(FENCE)
        with self._host.waiting_at_least(patience):
            return self._agree(wish, is_over)

    def _all_will_agree(self) -> bool:
        """A backward may reach a collective before it has opened its pass."""
        return self.has_open_pass or (in_backward() and ProgramWaits._latest[0] == id(self))

    def _fence_of(self, group: dist.ProcessGroup) -> Fence | None:
        if self._host.failure or self._host.has_left:
            return None
        if group not in self._fences:
            own = self._ledger.transport.group_if_alive()  # The program may have made a new world since.
            is_current = own is not None and belongs_to_this_job(own)
            self._fences[group] = Fence.of(group, self._host.ranks) if is_current else None
        return self._fences[group]


class _Wait:
    """One meeting, in the course of one wait."""

    def __init__(self, meeting: Meeting, patience: datetime.timedelta, is_through: IsOver) -> None:
        self._waits, self._wish, self._ticket = meeting
        self._patience = patience
        self._is_through = is_through
        self._deadline = time.monotonic() + patience.total_seconds()
        self._look_pause = _LOOKS[0]
        self._question_pause = _QUESTIONS[0]
        self._next_question = time.monotonic() + self._question_pause

    def advance(self) -> bool:
        """Wait a little, or serve, and return whether the wait is over."""
        if not self._waits.has_open_pass:
            outcome = self._look()
            if outcome is not Outcome.NEEDED:
                return outcome is Outcome.ARRIVED
            # A partner that has just needed this rank will soon do so again.
            self._look_pause = self._question_pause = _LOOKS[0]
            self._next_question = 0.0
        return self._waits.wait_in_agreements(self._wish, self._patience, self._is_over)

    def _is_over(self) -> bool:
        return self._waits.arrivals.have_arrived(self._ticket) or self._is_through()

    def _look(self) -> Outcome:
        arrivals = self._waits.arrivals
        if arrivals.wait(self._ticket, self._look_pause) or self._is_through():
            return Outcome.ARRIVED
        self._look_pause = min(2 * self._look_pause, _LOOKS[1])
        now = time.monotonic()
        if now < min(self._next_question, self._deadline):
            return Outcome.COMING
        self._question_pause = min(2 * self._question_pause, _QUESTIONS[1])
        self._next_question = now + self._question_pause
        outcome = arrivals.inquire(self._ticket, self._deadline - now)
        if outcome is not Outcome.ARRIVED and self._is_through():
            return Outcome.ARRIVED
        if outcome is not Outcome.ARRIVED and now >= self._deadline:
            place = self._wish.detail or self._wish.place
            raise RanksOutOfStep(
                f"rank {dist.get_rank()} timed out after {self._patience.total_seconds():g} s at {place}, "
                f"which rank(s) {arrivals.absent(self._ticket)} had not reached"
            )
        return outcome


def wait_for(meetings: Sequence[Meeting], patience: datetime.timedelta, is_through: IsOver = lambda: False) -> None:
    """Serve until the partners have come. They may be stuck at any of several coordinators, so those take turns."""
    waits = [_Wait(meeting, patience, is_through) for meeting in meetings if meeting.waits.may_serve()]
    try:
        while waits:
            waits = [wait for wait in waits if not wait.advance()]
    finally:
        for meeting in meetings:
            meeting.waits.arrivals.end_wait()
