"""Moves the sharding core's buffers over torch.distributed.

Every operation works in place on a flat buffer whose r-th equal chunk belongs to rank r. All ranks issue the same
operations in the same order.

Operations are asynchronous; streams.py says why a `Pending` holds their buffers until it is waited for.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from deepspeed._utils.nvtx import is_tracing, label

from .collectives import torch_name
from .host import HostGroup, host_group
from .logger import comms_logger
from .pool import Pool
from .streams import Pending, streams_for
from .waits import Cause, Meter, next_number, waiting_for

_TAG = 0x5A3  # Keeps these messages apart from the program's own, which default to tag 0.
_F = TypeVar("_F", bound=Callable[..., Pending])
# Each operation's name in the comms logger, its label in a trace, and whether its message is one rank's chunk.
_OBSERVED = {
    "all_gather": ("all_gather_into_tensor", "deepspeed.gather", True),
    "reduce_scatter": ("reduce_scatter_tensor", "deepspeed.reduce", False),
    "all_reduce": ("all_reduce", "deepspeed.reduce", False),
    "broadcast": ("broadcast", "deepspeed.broadcast", False),
    "all_to_all": ("all_to_all_single", "deepspeed.reduce", False),
    "scatter": ("scatter", "deepspeed.broadcast", True),
}
ALL_GATHER = torch_name("all_gather_into_tensor")
REDUCE_SCATTER = torch_name("reduce_scatter_tensor")


class _Issuing(threading.local):
    now = False  # This thread is issuing one of a transport's collectives, and not one of the program's.

    def __enter__(self) -> None:
        self.now = True

    def __exit__(self, *_: object) -> None:
        self.now = False


issuing = _Issuing()


def observed(method: _F) -> _F:
    """Show an operation to profilers, to the comms logger and to the meter of waits."""
    name, title, by_chunk = _OBSERVED[method.__name__]
    cause = Cause.REDUCTION if title == "deepspeed.reduce" else Cause.GATHER

    @functools.wraps(method)
    def call(self: "Transport", buffer: torch.Tensor, *args: Any, **kwargs: Any) -> Pending:
        if not (comms_logger.enabled or Meter.running or is_tracing()):
            return method(self, buffer, *args, **kwargs)
        number = next_number()
        with label(title), waiting_for(cause, number):
            start = functools.partial(method, self, buffer, *args, **kwargs)
            size = buffer.nbytes // (self.size if by_chunk else 1)
            pending = comms_logger.record(name, size, self.group, start) if comms_logger.enabled else start()

        def finish() -> None:
            with waiting_for(cause, number):
                pending.wait()

        return Pending(finish, kept=pending) if Meter.running else pending

    return call  # type: ignore[return-value]


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Backends know few dtypes, and a copy needs none."""
    return tensor.view(-1).view(torch.uint8)


def same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    """An exact comparison, in which NaN equals itself and the two zeros differ."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return not one.numel() or torch.equal(as_bytes(one.contiguous()), as_bytes(other.to(one.device).contiguous()))


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    """NCCL has no complex types, and torch converts them for an all-reduce but not for a reduce-scatter."""
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor


def deliver(total: torch.Tensor, out: torch.Tensor, add: bool) -> None:
    if add:
        out.add_(total.to(out.device))  # `offload_states` may have moved it.
    else:
        out.copy_(total)


def sum_into(out: torch.Tensor, own: torch.Tensor, others: Sequence[torch.Tensor], add: bool) -> None:
    """out (+)= own + others, in the fewest passes. `own` is scratch."""
    direct = bool(others) and not add and out.dtype == own.dtype
    for other in others[:-1] if direct else others:
        own.add_(other)
    if direct:
        torch.add(own, others[-1], out=out)
    else:
        deliver(own, out, add)


class Transport:
    """The backend's own collectives. This is the path for NCCL."""

    # An operation goes on by itself until it is waited for, so it may be left in flight while the program runs.
    runs_in_background = True

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        # This is weak, so that destroying the process group ends all that is kept for it, with threads and sockets.
        self._group = weakref.ref(group)
        self.device = device
        self.host: HostGroup = host_group(group)
        self.rank = self.host.rank
        self.size = self.host.size
        self.pool = Pool()
        self.streams = streams_for(device)

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group()
        if group is None:
            raise RuntimeError("the process group of this model has been destroyed")
        return group

    def group_if_alive(self) -> dist.ProcessGroup | None:
        return self._group()

    def is_on(self, group: dist.ProcessGroup) -> bool:
        return self._group() is group

    def leave(self) -> None:
        """This rank will take part in nothing more, so ranks that wait for it should raise."""
        self.host.leave()

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """A short-lived buffer, of the kind that this transport moves fastest."""
        if self.device.type == "cpu":
            return self.pool.empty(numel, dtype)
        return torch.empty(numel, dtype=dtype, device=self.device)

    def chunk(self, buffer: torch.Tensor, rank: int | None = None) -> torch.Tensor:
        width = len(buffer) // self.size
        return buffer.narrow(0, width * (self.rank if rank is None else rank), width)

    def unanimous(self, digest: int) -> bool:
        """Whether every rank gave the same number. Every agreement begins here, so this is where a late rank shows."""
        if not Meter.running:
            return self._compare(digest)
        with waiting_for(Cause.RANKS):
            return self._compare(digest)

    def _compare(self, digest: int) -> bool:
        return self.host.unanimous(digest)

    def flags(self, flag: bool) -> list[bool]:
        """Every rank's flag."""
        return [flag] * self.size if self.unanimous(int(flag)) else self.host.exchange(flag)

    def all_alike(self, values: torch.Tensor) -> bool:
        """Whether all ranks have the same bytes as the first. They must agree on the shape and dtype."""
        if self.size == 1 or not values.numel():
            return True
        first = self.empty(values.numel(), values.dtype).view(values.shape)
        if self.rank == 0:
            first.copy_(values)
        self.broadcast(first, 0).wait()
        return all(self.flags(same_bytes(first, values)))

    @observed
    def all_gather(self, buffer: torch.Tensor, own: torch.Tensor | None = None) -> Pending:
        """Fill in the other ranks' chunks, and this rank's from `own` if it is not in place already."""
        raw = as_bytes(buffer)
        sent = self.chunk(raw) if own is None else as_bytes(own)
        return self._issue(lambda: [getattr(dist, ALL_GATHER)(raw, sent, self.group, async_op=True)])

    @observed
    def reduce_scatter(self, buffer: torch.Tensor, out: torch.Tensor, add: bool) -> Pending:
        """Store or add in `out`, of any dtype and device, the sum of this rank's chunk. `buffer` is spent."""
        direct = not add and (out.dtype, out.device) == (buffer.dtype, buffer.device)
        total = out if direct else self.chunk(buffer)
        return self._issue(
            lambda: [getattr(dist, REDUCE_SCATTER)(_as_real(total), _as_real(buffer), group=self.group, async_op=True)],
            None if direct else lambda: deliver(total, out, add),
        )

    @observed
    def all_reduce(self, buffer: torch.Tensor) -> Pending:
        return self._issue(lambda: [dist.all_reduce(buffer, group=self.group, async_op=True)])

    @observed
    def all_to_all(self, buffer: torch.Tensor, out: torch.Tensor) -> Pending:
        """Fill each chunk of `out` with that rank's chunk for this one."""
        return self._issue(lambda: [dist.all_to_all_single(out, buffer, group=self.group, async_op=True)])

    @observed
    def broadcast(self, buffer: torch.Tensor, source: int) -> Pending:
        raw = as_bytes(buffer)
        sender = self.host.ranks[source]
        return self._issue(lambda: [dist.broadcast(raw, sender, self.group, async_op=True)])

    def scatter(self, buffer: torch.Tensor, source: int) -> Pending:
        """Fill in this rank's chunk from the source's buffer. The other chunks may change too."""
        return self.broadcast(buffer, source)

    def merge(self, buffer: torch.Tensor) -> Pending:
        """Join buffers that are zero wherever another rank's is not. As bytes, the sum is exact in any dtype."""
        return self.all_reduce(as_bytes(buffer))

    def _issue(self, start: Callable[[], list[Any]], then: Callable[[], None] | None = None) -> Pending:
        issuing.now = True
        try:
            works = self._explained(start)
        finally:
            issuing.now = False

        def finish(keep: object = start) -> None:
            for work in works:
                self._explained(work.wait)
            if then:
                then()

        return Pending(finish, kept=works)

    def _explained(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise self.host.roll_call(error) from error


class DirectTransport(Transport):
    """Sends and receives into place. Gloo's own reduce-scatter is a whole all-reduce, and its all-gather copies."""

    runs_in_background = False

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        self.peers = [rank for rank in range(self.size) if rank != self.rank]

    @observed
    def all_gather(self, buffer: torch.Tensor, own: torch.Tensor | None = None) -> Pending:
        if own is not None:
            self.chunk(buffer).copy_(own)
        raw = as_bytes(buffer)
        return self._swap({peer: self.chunk(raw) for peer in self.peers}, self._chunks(raw))

    @observed
    def reduce_scatter(self, buffer: torch.Tensor, out: torch.Tensor, add: bool) -> Pending:
        own = self.chunk(buffer)
        inbox = self.empty(len(own) * len(self.peers), own.dtype).view(len(self.peers), len(own)).unbind()
        receives = dict(zip(self.peers, inbox, strict=True))
        return self._swap(self._chunks(buffer), receives, lambda: sum_into(out, own, inbox, add))

    @observed
    def scatter(self, buffer: torch.Tensor, source: int) -> Pending:
        raw = as_bytes(buffer)
        return self._swap(self._chunks(raw), {}) if source == self.rank else self._swap({}, {source: self.chunk(raw)})

    def _chunks(self, buffer: torch.Tensor) -> dict[int, torch.Tensor]:
        return {peer: self.chunk(buffer, peer) for peer in self.peers}

    def _swap(
        self,
        sends: dict[int, torch.Tensor],
        receives: dict[int, torch.Tensor],
        then: Callable[[], None] | None = None,
    ) -> Pending:
        operations = [
            dist.P2POp(operation, tensor, self.host.ranks[peer], self.group, _TAG)
            for operation, tensors in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in tensors.items()
            if len(tensor)
        ]
        return self._issue(lambda: dist.batch_isend_irecv(operations) if operations else [], then)
