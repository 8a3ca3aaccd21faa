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
from collections.abc import Callable

import torch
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
        record = ledger.lookup(key)

        def is_current() -> bool:
            return not ledger.is_rewriting and ledger.stamp(key) == stamp and key not in ledger.lent

        if is_current():
            values = ledger.transport.streams.peek(as_bytes(record.shard[start - record.start : stop - record.start]))
            if is_current():
                self._last_answer = time.monotonic()
                return values
        raise LookupError(f"{record.name} has other values here")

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


def read_alone(record: ShardedParameter) -> Tensor | None:
    """The full values, on the host. None if they can be had only in an agreement."""
    ledger = record.ledger
    host = ledger.transport.host
    if ledger not in _sources or record.key in ledger.lent:
        return None
    buffer = record.buffer
    stamp = ledger.stamp(record.key)
    piece = MOST_PEEKED_BYTES // record.dtype.itemsize
    values = torch.empty(record.numel, dtype=record.dtype, device="cpu")
    ledger.has_read_alone = True
    buffer.wait_for_copies()
    values[record.start : record.stop] = record.shard
    for holder, rank in enumerate(buffer.transport.host.ranks):
        start, stop, _ = buffer.layout.owned(record.index, holder)
        if holder == buffer.rank:
            continue
        for low in range(start, stop, piece):
            high = min(low + piece, stop)
            try:
                as_bytes(values[low:high]).copy_(
                    host.ask(host.ranks.index(rank), "range", record.key, low, high, stamp)
                )
            except Refusal:
                return None
            except OSError as error:
                raise RanksOutOfStep(
                    f"{record.name} is partitioned by ZeRO-3, and rank {rank}, which has a part of it, has exited or "
                    f"died ({error}). To keep all ranks until this one is done, end with torch.distributed.barrier()."
                ) from error
    return values.view(record.shape)
