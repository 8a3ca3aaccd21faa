"""Lets one rank read a sharded parameter between passes, whatever the other ranks are doing.

The reader asks each owner for its range over the host channel, where a thread answers. The question carries the
reader's *stamp*, which counts the writes to the shards that the program has made so far. An owner that is behind
answers once it has caught up. One that has written more refuses, and the reader then asks in an agreement.

This is the slow path: the values travel by TCP, through the hosts' memory.
"""

import functools
import sys
import time
import weakref
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from deepspeed._comm.endpoint import Refusal
from deepspeed._comm.host import RanksOutOfStep
from deepspeed._comm.streams import MOST_PEEKED_BYTES
from deepspeed._comm.transport import as_bytes
from deepspeed._utils.torch_internals import before_destroying, before_exit

from .ledger import Ledger, Stamp
from .parameter import ShardedParameter

_CATCHING_UP_SECONDS = 30.0
# A rank that is done stays until the others are done too, or none of them has read anything for this long.
LINGERING_SECONDS = 30.0
_POLL_SECONDS = 0.01
_sources: "weakref.WeakKeyDictionary[Ledger, _Source]" = weakref.WeakKeyDictionary()


class _Source:
    """Answers for this rank's shards."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = weakref.ref(ledger)
        self._last_answer = 0.0

    def answer(self, key: int, start: int, stop: int, stamp: Stamp) -> Tensor:
        ledger = self._ledger()
        if ledger is None:
            raise LookupError("the model is gone")
        deadline = time.monotonic() + _CATCHING_UP_SECONDS
        while (ledger.is_rewriting or ledger.stamp(key) < stamp) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        thing = ledger.lookup(key)
        if isinstance(thing, Tensor):  # A frozen parameter below stage 3 has no record.
            owned = thing.detach().reshape(-1)[start:stop]
        else:
            owned = thing.shard[start - thing.start : stop - thing.start]

        def is_current() -> bool:
            return not ledger.is_rewriting and ledger.stamp(key) == stamp and key not in ledger.being_written

        if is_current():
            values = ledger.transport.streams.peek(as_bytes(owned))
            if is_current():
                self._last_answer = time.monotonic()
                return values
        raise LookupError("the parameter has other values here")

    def linger(self) -> None:
        ledger = self._ledger()
        if ledger is None or ledger.transport.host.has_left:
            return
        self._last_answer = time.monotonic()
        ledger.transport.leave()
        ledger.transport.host.outwait(lambda: time.monotonic() - self._last_answer < LINGERING_SECONDS)


def offer_shards(ledger: Ledger) -> None:
    """Answer the other ranks' reads from now on. All ranks call this at the same point."""
    host = ledger.transport.host
    if ledger not in _sources and not host.alone:
        _sources[ledger] = _Source(ledger)
        host.offer("range", _sources[ledger].answer)
        _linger_at_the_end()


@functools.cache
def _linger_at_the_end() -> None:
    """A program often ends with a save on its first rank, while the others exit."""

    def linger(is_ending: Callable[[Ledger], bool]) -> None:
        for ledger, source in sorted(_sources.items(), key=lambda pair: pair[0].transport.host.ranks):
            if is_ending(ledger):
                source.linger()

    def at_exit() -> None:
        if not hasattr(sys, "last_value"):  # A rank that has failed should be seen to end at once.
            linger(lambda ledger: not ledger.depth)

    before_exit(at_exit)
    before_destroying(lambda group: linger(lambda ledger: ledger.transport.is_on(group)))


def read_alone(record: ShardedParameter, holders: Sequence[int] | None = None) -> Tensor | None:
    """The full values, on the host. None if they can be had only in an agreement.

    holders: the global ranks of other experts, to read what those have in this parameter's place.
    """
    ledger = record.ledger
    if ledger not in _sources or record.key in ledger.being_written:
        return None
    buffer = record.buffer
    values = torch.empty(record.numel, dtype=record.dtype, device="cpu")
    ledger.has_read_alone = True
    buffer.wait_for_copies()
    for holder, rank in enumerate(holders or buffer.transport.host.ranks):
        start, stop, _ = buffer.layout.owned(record.index, holder)
        if rank == dist.get_rank():
            values[start:stop] = record.shard
        elif not _read_range(ledger, record.key, record.name, rank, values, start, stop):
            return None
    return values.view(record.shape)


def read_unsharded(ledger: Ledger, key: int, param: Tensor, rank: int) -> Tensor | None:
    """What a global rank has in the place of an expert's parameter that ZeRO does not shard. None as above."""
    if rank == dist.get_rank():
        return param.detach()
    values = torch.empty(param.shape, dtype=param.dtype, device="cpu")
    return values if _read_range(ledger, key, "a stack of experts", rank, values.view(-1), 0, values.numel()) else None


def _read_range(ledger: Ledger, key: int, name: str, rank: int, values: Tensor, start: int, stop: int) -> bool:
    """Fill that range of `values`, and return whether the rank has answered."""
    host = ledger.transport.host
    stamp = ledger.stamp(key)
    piece = MOST_PEEKED_BYTES // values.dtype.itemsize
    ledger.has_read_alone = True
    for low in range(start, stop, piece):
        high = min(low + piece, stop)
        try:
            as_bytes(values[low:high]).copy_(host.ask(host.ranks.index(rank), "range", key, low, high, stamp))
        except Refusal:
            return False
        except OSError as error:
            raise RanksOutOfStep(
                f"{name} is partitioned across ranks, and rank {rank}, which has a part of it, has exited or "
                f"died ({error}). To keep all ranks until this one is done, end with torch.distributed.barrier()."
            ) from error
    return True
