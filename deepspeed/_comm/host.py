"""Small messages between the hosts of a group. They never touch a device, so they never stall one."""

import atexit
import collections
import contextlib
import functools
import itertools
import pickle
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from deepspeed._utils.torch_internals import default_store, group_timeout

from .collectives import get_world_group

_ROLL_CALL_SECONDS = 2.0
# A receiver must know a message's length in advance, so the first part always has this many bytes. It holds the true
# length, and a longer message continues in a second part.
_HEAD_BYTES = 1024
# The gloo tags of the two parts. They are no powers of two, because `unanimous` uses those.
_HEAD_TAG = 3
_REST_TAG = 5
_shared: "weakref.WeakKeyDictionary[dist.ProcessGroup, HostGroup]" = weakref.WeakKeyDictionary()
_made: "weakref.WeakKeyDictionary[dist.ProcessGroup, collections.Counter]" = weakref.WeakKeyDictionary()


@atexit.register
def _let_gloo_finish() -> None:
    """Give gloo's threads a moment to drop their last tensors, since doing so during exit aborts the process.

    `HostGroup._recent` avoids this for small messages by keeping them alive. Large buffers cannot be kept like that.
    """
    if _made:
        time.sleep(0.05)


class RanksOutOfStep(RuntimeError):
    """The ranks cannot go on together: one has died, is late, or is doing something else."""


def by_rank(places: Iterable[tuple[int, str]]) -> str:
    """Format (rank, text) pairs for an error message. Consecutive ranks with the same text share a line."""
    lines = []
    for place, run in itertools.groupby(places, key=lambda pair: pair[1]):
        ranks = [rank for rank, _ in run]
        who = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"
        lines.append(f"\n  {who}: {place}")
    return "".join(lines)


class HostGroup:
    """A gloo group with the same ranks as a process group. Making one is collective, but among those ranks only."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        group = group or get_world_group()
        self.rank = group.rank()
        self.size = group.size()
        self.ranks = dist.get_process_group_ranks(group)
        self.timeout = group_timeout(group)
        # This describes what this rank is doing, and the last point that all ranks reached. It is a function so that
        # the text is built only for an error.
        self.whereabouts: Callable[[], tuple[str, str]] = lambda: ("waiting for the other ranks", "the start")
        self.failure: RanksOutOfStep | None = None
        # The latest operations are kept alive here. Otherwise a gloo thread could drop the last reference to a tensor,
        # which needs the GIL, and during exit that aborts the process.
        self._recent: collections.deque[list[Any]] = collections.deque(maxlen=4)
        made = _made.setdefault(get_world_group(), collections.Counter())
        made[group.group_name] += 1
        prefix = f"deepspeed/{group.group_name}/{self.ranks[0]}/{made[group.group_name]}"
        self._store = dist.PrefixStore(prefix, default_store())
        # torch's fake backend simulates one rank of many, whose peers always agree with it.
        self.alone = self.size == 1 or dist.get_backend(group) == "fake"
        if not self.alone:
            self._gloo: Any = dist.ProcessGroupGloo(self._store, self.rank, self.size, self.timeout)

    def unanimous(self, digest: int) -> bool:
        """Whether every rank gave the same 63-bit number, in log2(size) rounds."""
        # Each round spreads the largest number and the largest negated number twice as far as the round before.
        extremes = torch.tensor([digest, -digest], device="cpu")
        received = torch.empty_like(extremes)
        distance = 1
        while distance < self.size and not self.alone:
            self._wait(functools.partial(self._pass_on, extremes, received, distance))
            extremes = torch.maximum(extremes, received)
            distance *= 2
        return extremes.tolist() == [digest, -digest]

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order."""
        if self.alone:
            return [value] * self.size
        message = pickle.dumps(value)
        lengths = self._all_gather(torch.tensor([len(message)], device="cpu")).flatten().tolist()
        padded = torch.frombuffer(bytearray(message.ljust(max(lengths), b"\0")), dtype=torch.uint8)
        return [pickle.loads(row.numpy().tobytes()) for row in self._all_gather(padded)]

    def send(self, value: Any, to: int) -> list[Any]:
        """Start sending to one rank. Pass the result to `wait` later, once that rank can have posted its receive."""
        message = pickle.dumps(value)
        message = len(message).to_bytes(8, "little") + message
        parts = {_HEAD_TAG: message[:_HEAD_BYTES].ljust(_HEAD_BYTES, b"\0"), _REST_TAG: message[_HEAD_BYTES:]}
        tensors = {tag: torch.frombuffer(bytearray(part), dtype=torch.uint8) for tag, part in parts.items() if part}
        return self._explained(lambda: [self._gloo.send([tensor], to, tag) for tag, tensor in tensors.items()])

    def listen(self, source: int) -> Callable[[], Any]:
        """Start receiving the next message from one rank. Returns a function that waits and gives the message."""

        def start(count: int, tag: int) -> Callable[[], bytes]:
            tensor = torch.empty(count, dtype=torch.uint8, device="cpu")
            works = self._explained(lambda: [self._gloo.recv([tensor], source, tag)])

            def read() -> bytes:
                self.wait(works)
                return tensor.numpy().tobytes()

            return read

        def finish() -> Any:
            head = read_head()
            message = head[8:]
            remaining = int.from_bytes(head[:8], "little") - len(message)
            if remaining > 0:
                read_rest = start(remaining, _REST_TAG)
                message += read_rest()
            return pickle.loads(message)

        read_head = start(_HEAD_BYTES, _HEAD_TAG)
        return finish

    def wait(self, works: list[Any]) -> None:
        self._explained(lambda: [work.wait() for work in works])

    def _pass_on(self, sent: torch.Tensor, received: torch.Tensor, distance: int) -> list[Any]:
        """Start a send to the rank `distance` ahead in a ring, and a receive from the rank as far behind."""
        return [
            self._gloo.recv([received], (self.rank - distance) % self.size, distance),
            self._gloo.send([sent], (self.rank + distance) % self.size, distance),
        ]

    def _all_gather(self, mine: torch.Tensor) -> torch.Tensor:
        rows = mine.new_empty(self.size, len(mine))
        self._wait(lambda: [self._gloo.allgather([list(rows)], [mine])])
        return rows

    def _wait(self, start: Callable[[], list[Any]]) -> None:
        works = self._explained(start)
        self._recent.append(works)
        self.wait(works)

    def _explained(self, call: Callable[[], Any]) -> Any:
        """Run a gloo call. If it fails, raise an error that says where each rank is."""
        if self.failure:
            raise self.failure
        try:
            return call()
        except RuntimeError as error:
            raise self.roll_call(error) from error

    def note_interrupt(self) -> None:
        """This rank has left an exchange half way, so it can join no other. The others' roll call will say so."""
        here = f"interrupted while {self.whereabouts()[0]}"
        self.failure = RanksOutOfStep(f"this rank was {here}, so the ranks cannot go on together")
        with contextlib.suppress(RuntimeError):
            self._store.set(f"where/{self.rank}", here)

    def roll_call(self, cause: Exception) -> RanksOutOfStep:
        """Build the error for a failed wait. Each rank posts what it is doing in the store, and reads the others'."""
        if self.failure:
            return self.failure
        here, last = self.whereabouts()
        answers = {self.rank: here}
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        with contextlib.suppress(RuntimeError):  # The store may have died with its rank.
            self._store.set(f"where/{self.rank}", here)
            while len(answers) < self.size and time.monotonic() < deadline:
                time.sleep(0.05)
                for rank in set(range(self.size)) - set(answers):
                    if self._store.check([f"where/{rank}"]):
                        answers[rank] = self._store.get(f"where/{rank}").decode()
        silent = f"no answer: it has died, or is in the program's own code, some time after {last}"
        places = by_rank((self.ranks[rank], answers.get(rank, silent)) for rank in range(self.size))
        timeout = f"{self.timeout.total_seconds():g} s"
        self.failure = RanksOutOfStep(f"a rank has died, or did not arrive within {timeout}:{places}\nCause: {cause}")
        return self.failure


def host_group(group: dist.ProcessGroup | None = None) -> HostGroup:
    """The host group that all users of `group` share, on the main thread."""
    group = group or get_world_group()
    if group not in _shared:
        _shared[group] = HostGroup(group)
    return _shared[group]
