"""The host channel: small messages between the ranks of a group. They never touch a device, so they never stall one.

A collective sends to the ranks that are 1, 2, 4, ... places ahead in a ring. So it takes log2(size) messages, and a
rank holds as many connections. Values are plain data, as wire.py defines that.
"""

import collections
import contextlib
import datetime
import hashlib
import itertools
import queue
import socket
import struct
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch.distributed as dist

from deepspeed._utils.logging import logger
from deepspeed._utils.timeouts import stall_seconds
from deepspeed._utils.torch_internals import default_store, group_timeout

from . import wire
from .addresses import SETTINGS
from .collectives import get_world_group
from .endpoint import NOTICE, Address, Endpoint, Refusal
from .watchdog import Progress, watch

_ROLL_CALL_SECONDS = 2.5
# A rank that waits asks whether the sender is still there, after pauses that grow from the first of these to the last.
_SHORTEST_PAUSE = 0.25
_LONGEST_PAUSE = 1.0
_EXTREMES = struct.Struct("<qq")
_UNREACHABLE = "unreachable"
_shared: "weakref.WeakKeyDictionary[dist.ProcessGroup, HostGroup]" = weakref.WeakKeyDictionary()
_made: "weakref.WeakKeyDictionary[dist.ProcessGroup, collections.Counter]" = weakref.WeakKeyDictionary()
_endpoints: "weakref.WeakKeyDictionary[dist.ProcessGroup, Endpoint]" = weakref.WeakKeyDictionary()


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


def digest(value: object) -> int:
    """A 63-bit number that stands for a message, so that ranks with equal messages need not exchange them."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest(), "little") >> 1


def ring_distances(size: int) -> list[int]:
    """Sending to the ranks this far ahead, in turn, takes news from each of `size` ranks to all."""
    return [2**power for power in range(max(size - 1, 0).bit_length())]


class HostGroup:
    """The ranks of a process group, on the host channel. Making one is collective, but among those ranks only."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        world = get_world_group()
        group = group or world
        self.rank = group.rank()
        self.size = group.size()
        self.ranks = dist.get_process_group_ranks(group)
        self.timeout = group_timeout(group)
        # This describes what this rank is doing, and the last point that all ranks reached. It is a function so that
        # the text is built only for an error.
        self.whereabouts: Callable[[], tuple[str, str]] = lambda: ("waiting for the other ranks", "the start")
        self.failure: RanksOutOfStep | None = None
        self.has_left = False
        # torch's fake backend simulates one rank of many, whose peers always agree with it.
        self.alone = self.size == 1 or dist.get_backend(group) == "fake"
        made = _made.setdefault(world, collections.Counter())
        made[group.group_name] += 1
        self._name = f"deepspeed/{group.group_name}/{self.ranks[0]}/{made[group.group_name]}"
        self._distances = [] if self.alone else ring_distances(self.size)
        if not self.alone:
            if world not in _endpoints:
                _endpoints[world] = Endpoint()
            self._endpoint = _endpoints[world]
            self._number = digest(self._name)
            self._channel = self._endpoint.open_channel(self._number)
            self.offer("has left", lambda: False)
            self._introduce()

    @property
    def _seconds(self) -> float:
        return self.timeout.total_seconds()

    @contextlib.contextmanager
    def waiting_at_least(self, timeout: datetime.timedelta) -> Iterator[None]:
        usual = self.timeout
        self.timeout = max(usual, timeout)
        try:
            yield
        finally:
            self.timeout = usual

    # Collectives.

    def unanimous(self, digest: int) -> bool:
        """Whether every rank gave the same 63-bit number."""
        least = most = digest
        for distance in self._distances:
            theirs = _EXTREMES.unpack(self._pass_on(_EXTREMES.pack(least, most), distance))
            least = min(least, theirs[0])
            most = max(most, theirs[1])
        return least == most

    def least(self, values: np.ndarray) -> np.ndarray:
        """The smallest of all ranks' values at each place. The arrays must have one shape."""
        for distance in self._distances:
            values = np.minimum(values, wire.decode(self._pass_on(wire.encode(values), distance)))
        return values

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order. Equal values are sent once, and come back as one object."""
        if self.alone:
            return [value] * self.size
        # Entry i is the message of the rank that is i places behind this one.
        known = [wire.encode(value)]
        for distance in self._distances:
            numbers: dict[bytes, int] = {}
            order = [numbers.setdefault(message, len(numbers)) for message in known[: self.size - distance]]
            distinct, order = wire.decode(self._pass_on(wire.encode((list(numbers), order)), distance))
            known += [distinct[number] for number in order]
        values = {message: wire.decode(message) for message in dict.fromkeys(known)}
        return [values[known[(self.rank - rank) % self.size]] for rank in range(self.size)]

    def _pass_on(self, message: bytes, distance: int) -> bytes:
        """Send to the rank `distance` ahead in a ring, and receive from the rank as far behind."""
        self._send(message, (self.rank + distance) % self.size)
        return self._receive((self.rank - distance) % self.size)

    # Between two ranks.

    def send(self, value: Any, to: int) -> None:
        """This does not wait for the other rank's program."""
        self._send(wire.encode(value), to)

    def receive(self, source: int) -> Any:
        return wire.decode(self._receive(source))

    def offer(self, topic: str, answer: Callable[..., Any]) -> None:
        """Let other ranks `ask` about a topic. `answer` runs on a thread of the channel's."""
        if not self.alone:
            self._channel.answers[topic] = answer

    def ask(self, rank: int, topic: str, *arguments: Any, seconds: float | None = None) -> Any:
        """Raises OSError if the rank is gone or silent, and `Refusal` if its answer raised."""
        question = (topic, *arguments)
        return self._endpoint.ask(self._addresses[rank], self._number, question, seconds or self._seconds)

    def tell(self, rank: int, topic: str, *arguments: Any) -> None:
        """Like `ask`, but cheap, since no answer comes. It is lost if the rank is gone."""
        with contextlib.suppress(OSError):
            message = wire.encode((topic, *arguments))
            self._endpoint.send(self._addresses[rank], self._number, NOTICE, message, self._seconds)

    def _send(self, message: bytes, to: int) -> None:
        if self.failure:
            raise self.failure
        try:
            self._endpoint.send(self._addresses[to], self._number, self.rank, message, self._seconds)
        except OSError as error:
            raise self._explain_unreachable(to, error) from error
        except BaseException:
            self.note_interrupt()
            raise

    def _receive(self, source: int) -> bytes:
        if self.failure:
            raise self.failure
        Progress.count += 1
        try:
            return self._wait_for(source)
        except (ConnectionError, TimeoutError) as error:
            raise self.roll_call(error) from error
        except BaseException:
            self.note_interrupt()
            raise

    def _wait_for(self, source: int) -> bytes:
        inbox = self._channel.inbox(source)
        deadline = time.monotonic() + self._seconds
        pause = _SHORTEST_PAUSE
        has_left = False
        while True:
            try:
                return inbox.get(timeout=max(0, min(pause, deadline - time.monotonic())))
            except queue.Empty:
                pause = min(2 * pause, _LONGEST_PAUSE)
            if time.monotonic() >= deadline:
                raise TimeoutError(f"nothing came from rank {self.ranks[source]}")
            # A rank may have sent its message just before it left, so one more pause follows that news.
            if has_left and source not in self._channel.arriving and inbox.empty():
                raise ConnectionResetError(f"rank {self.ranks[source]} has left")
            if has_left := self._has_left(source):
                pause = 2 * _SHORTEST_PAUSE

    def _has_left(self, rank: int) -> bool:
        if not self._introduced:
            self._raise_if_unreachable()
            if self._look_up(rank) is None:
                return False
        try:
            return self.ask(rank, "has left", seconds=_SHORTEST_PAUSE)
        except ConnectionError as error:
            if not self._introduced:
                raise self._explain_unreachable(rank, error) from error
            return True
        except (OSError, Refusal):
            return False

    def leave(self) -> None:
        """This rank will send nothing more, so ranks that wait for it should raise."""
        self.has_left = True
        self.offer("has left", lambda: True)

    def outwait(self, is_patient: Callable[[], bool]) -> None:
        """After `leave`, wait until all ranks have left or one has died, for as long as `is_patient` says so.

        A rank asks the next one that it does not know to have left, and learns whom that one knows of.
        """
        gone = {self.rank}
        self.offer("gone", lambda: sorted(gone))
        pause = 0.001
        while len(gone) < self.size and not self.failure and is_patient():
            rank = next(rank % self.size for rank in itertools.count(self.rank) if rank % self.size not in gone)
            try:
                gone = gone | set(self.ask(rank, "gone", seconds=_LONGEST_PAUSE))
            except ConnectionError:  # It has died, or has found that all have left. No read can succeed any more.
                return
            except (OSError, Refusal):
                time.sleep(pause)
                pause = min(2 * pause, _SHORTEST_PAUSE)

    # Finding the other ranks.

    def _store(self) -> dist.Store:
        """It is not kept, since a store that outlived its process group would keep its port and its keys."""
        return dist.PrefixStore(self._name, default_store())

    def _introduce(self) -> None:
        """Learn all addresses: a few from the store, and the rest from those ranks."""
        self._introduced = False
        self._addresses: dict[int, Address] = {}
        key = f"address/{self.rank}"
        self._store().set(key, wire.encode(self._endpoint.address))  # type: ignore[arg-type]
        start = time.monotonic()
        for distance in self._distances:
            self._wait_for_address((self.rank + distance) % self.size, start)
        self._addresses = dict(enumerate(self.exchange(self._endpoint.address)))
        self._introduced = True
        # A restarted job may use the same store, and must not find this address there.
        with contextlib.suppress(RuntimeError):  # The store's rank may have finished, and exited, already.
            self._store().delete_key(key)

    def _wait_for_address(self, rank: int, start: float) -> None:
        """The watchdog needs the channel, so until that exists a late rank is reported from here."""
        pause = 0.001
        patience = stall_seconds(self.timeout)
        while self._look_up(rank) is None:
            self._raise_if_unreachable()
            waited = time.monotonic() - start
            if waited > self._seconds:
                raise self.roll_call(TimeoutError(f"rank {self.ranks[rank]} has not joined the host channel"))
            if 0 < patience < waited:
                logger.warning(
                    f"rank {self.ranks[self.rank]} has waited {patience:g} s for rank {self.ranks[rank]}, which has "
                    "not reached deepspeed.initialize, zero.Init or another call that all ranks must make"
                )
                patience = 0
            time.sleep(pause)
            pause = min(2 * pause, _SHORTEST_PAUSE)

    def _look_up(self, rank: int) -> Address | None:
        if rank not in self._addresses and self._store().check([f"address/{rank}"]):
            self._addresses[rank] = wire.decode(self._store().get(f"address/{rank}"))
        return self._addresses.get(rank)

    def _explain_unreachable(self, to: int, cause: OSError) -> RanksOutOfStep:
        if self._introduced:
            return self.roll_call(cause)
        host, port = self._endpoint.locate(self._addresses[to])
        self.failure = RanksOutOfStep(
            f"rank {self.ranks[self.rank]} on {socket.gethostname()} cannot connect to rank {self.ranks[to]} at "
            f"{host} port {port}: {cause}. Unless that rank has died, set {SETTINGS[0]} on every node to an interface "
            "over which the nodes reach each other, and let the firewall pass TCP between them."
        )
        self._store().set(_UNREACHABLE, str(self.failure))
        time.sleep(_LONGEST_PAUSE + 1)  # The store may end with this rank, so the others get time to read that.
        return self.failure

    def _raise_if_unreachable(self) -> None:
        if self._store().check([_UNREACHABLE]):
            self.failure = RanksOutOfStep(self._store().get(_UNREACHABLE).decode())
            time.sleep(_LONGEST_PAUSE + 1)
            raise self.failure

    # Failures.

    def wait(self, works: Iterable[Any]) -> None:
        """Wait for operations of the process group. If one fails, raise an error that says where each rank is."""
        if self.failure:
            raise self.failure
        try:
            for work in works:
                work.wait()
        except RuntimeError as error:
            raise self.roll_call(error) from error

    def note_interrupt(self) -> None:
        """This rank has left an exchange half way, so it can join no other. The others' roll call will say so."""
        if self.failure:
            return
        here = f"interrupted while {self.whereabouts()[0]}"
        self.failure = RanksOutOfStep(f"this rank was {here}, so the ranks cannot go on together")
        with contextlib.suppress(RuntimeError, ValueError):
            self._store().set(f"where/{self.rank}", here)
        self.leave()

    def roll_call(self, cause: Exception) -> RanksOutOfStep:
        """Build the error for a failed wait. Each rank posts what it is doing in the store, and reads the others'."""
        if self.failure:
            return self.failure
        self.leave()
        here, last = self.whereabouts()
        answers = {self.rank: here}
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        # The store may have died with its rank, or with the process group.
        with contextlib.suppress(RuntimeError, ValueError):
            store = self._store()
            store.set(f"where/{self.rank}", here)
            while len(answers) < self.size and time.monotonic() < deadline:
                time.sleep(0.05)
                for rank in set(range(self.size)) - set(answers):
                    if store.check([f"where/{rank}"]):
                        answers[rank] = store.get(f"where/{rank}").decode()
        silent = f"no answer: it has died, or is in the program's own code, some time after {last}"
        places = by_rank((self.ranks[rank], answers.get(rank, silent)) for rank in range(self.size))
        timeout = f"{self._seconds:g} s"
        self.failure = RanksOutOfStep(f"a rank has died, or did not arrive within {timeout}:{places}\nCause: {cause}")
        return self.failure


def host_group(group: dist.ProcessGroup | None = None) -> HostGroup:
    """The host group that all users of `group` share, on the main thread."""
    group = group or get_world_group()
    if group not in _shared:
        _shared[group] = HostGroup(group)
        watch(_shared[group])
    return _shared[group]


def exchange_objects(group: dist.ProcessGroup, value: Any) -> list[Any]:
    """Every rank's `value`, which may hold objects of the program's own classes.

    Those need pickle, so they go by torch's own object collective and stay off the host channel.
    """
    try:
        message = wire.encode(value)
    except wire.NotPlain:
        message = None
    messages = host_group(group).exchange(message)
    if None not in messages:
        return [wire.decode(each) for each in messages]
    values = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values
