"""Activations and their gradients, between neighbouring stages.

Each message has a header, which goes from host to host and so never waits for a device. An activation's header holds
everything but the tensors' values, so an activation may be any structure that pickles, and may change at any time. A
gradient's header says which outputs got no gradient. The values follow on the pipeline's process group, in the order of
the schedule.
"""

import collections
import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from deepspeed._comm import collectives as comm
from deepspeed._comm.grid import Group
from deepspeed._comm.host import host_group
from deepspeed._comm.transport import as_bytes

Wait = Callable[[], list[Tensor]]
Kind = tuple[tuple[int, ...], torch.dtype, bool]  # A tensor's shape and dtype, and whether it is on the host.


def _kind(tensor: Tensor) -> Kind:
    return tuple(tensor.shape), tensor.dtype, tensor.is_cpu


@dataclass
class Arrival:
    """What a stage has received."""

    value: Any
    expected: list[Kind] = field(default_factory=list)  # The kinds of the gradients to send back.
    grads: list[Tensor | None] = field(default_factory=list)


class _Entry(torch.autograd.Function):
    """Makes received tensors the start of a graph. Unlike leaves, they may be changed in place, and need no copy."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, grads: list[Tensor | None], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.grads = grads
        ctx.mark_dirty(*tensors)
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        for index, (old, new) in enumerate(zip(ctx.grads, grads, strict=True)):
            if new is not None:
                ctx.grads[index] = new if old is None else old + new
        return None, None, *(None for _ in grads)


def _take_apart(value: Any) -> tuple[bytes, list[Tensor]]:
    """Pickle a value with an index in place of each tensor. Returns that and the tensors, each listed once."""
    numbers: dict[Tensor, int] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: Any) -> int | None:
            return numbers.setdefault(thing, len(numbers)) if isinstance(thing, Tensor) else None

    file = io.BytesIO()
    try:
        Pickler(file).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"a stage's last layer must return tensors, and things that pickle: {error}") from error
    return file.getvalue(), list(numbers)


def _put_together(frame: bytes, tensors: Sequence[Tensor]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Tensor:
            return tensors[number]

    return Unpickler(io.BytesIO(frame)).load()


class Links:
    """One stage's connections to the previous and the next stage. Making them is collective over the pipeline."""

    def __init__(self, pipe: Group, device: torch.device) -> None:
        self._pipe = pipe
        self._device = device
        self.host = host_group(pipe)
        self._previous = pipe.rank() - 1
        self._next = pipe.rank() + 1
        # gloo can send only tensors that are on the host.
        self._wire = device if "nccl" in dist.get_backend_config(pipe) else torch.device("cpu")
        self._sends: collections.deque[tuple[list[Any], list[Tensor]]] = collections.deque()
        # The next header's receive is posted early, because a late one costs a round trip.
        self._next_header: Callable[[], Any] | None = None

    def send_activation(self, value: Any) -> list[Tensor]:
        """Returns the tensors whose gradients will come back."""
        frame, tensors = _take_apart(value)
        needs = [tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors]
        self._send((frame, list(map(_kind, tensors)), needs), tensors, self._next)
        return [tensor for tensor, needed in zip(tensors, needs, strict=True) if needed]

    def receive_activation(self, more_follow: bool) -> Arrival:
        frame, kinds, needs = (self._next_header or self.host.listen(self._previous))()
        wait = self._receive(kinds, self._previous)
        self._next_header = self.host.listen(self._previous) if more_follow else None
        tensors = wait()
        wanted = [tensor for tensor, needed in zip(tensors, needs, strict=True) if needed]
        grads: list[Tensor | None] = [None] * len(wanted)
        if wanted:
            _Entry.apply(torch.empty(0, device=self._device, requires_grad=True), grads, *wanted)
        return Arrival(_put_together(frame, tensors), list(map(_kind, wanted)), grads)

    def send_gradients(self, arrival: Arrival) -> None:
        """Send zeros for a missing gradient, since the other stage may already have posted its receive."""
        if arrival.expected:
            tensors = [
                torch.zeros(shape, dtype=dtype, device=self._wire) if grad is None else grad
                for (shape, dtype, _), grad in zip(arrival.expected, arrival.grads, strict=True)
            ]
            self._send([grad is not None for grad in arrival.grads], tensors, self._previous)

    def receive_gradients(self, outputs: list[Tensor]) -> Callable[[], dict[Tensor, Tensor]]:
        """Start the receive. Returns a function that waits, and gives the gradient of each output that has one."""
        wait = self._receive(list(map(_kind, outputs)), self._next)
        header = self.host.listen(self._next) if outputs else list

        def finish() -> dict[Tensor, Tensor]:
            present: list[bool] = header()
            return {output: grad for output, grad, real in zip(outputs, wait(), present, strict=True) if real}

        return finish

    def finish_sends(self, leaving: int = 0) -> None:
        while len(self._sends) > leaving:
            self.host.wait(self._sends.popleft()[0])

    def _send(self, header: Any, tensors: Sequence[Tensor], to: int) -> None:
        works = self.host.send(header, to)
        # Copies are sent, since the next forward may write to a layer's output while the message is on its way.
        full = (tensor.detach().to_dense() for tensor in tensors if tensor.numel())
        raw = [as_bytes(torch.empty(each.shape, dtype=each.dtype, device=self._wire).copy_(each)) for each in full]
        self._sends.append((works + [comm.isend(each, self.host.ranks[to], self._pipe) for each in raw], raw))
        # An unfinished send holds its copies. No schedule has more sends in flight than there are stages.
        self.finish_sends(leaving=self.host.size)

    def _receive(self, kinds: Sequence[Kind], source: int) -> Wait:
        tensors = [torch.empty(shape, dtype=dtype, device=self._wire) for shape, dtype, _ in kinds]
        sender = self.host.ranks[source]
        works = [comm.irecv(as_bytes(tensor.detach()), sender, self._pipe) for tensor in tensors if tensor.numel()]

        def wait() -> list[Tensor]:
            self.host.wait(works)
            return [each.to("cpu" if kind[2] else self._device) for each, kind in zip(tensors, kinds, strict=True)]

        return wait
