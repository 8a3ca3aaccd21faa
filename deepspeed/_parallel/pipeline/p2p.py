"""Activations and their gradients, between neighbouring stages.

Each message has a header, which goes from host to host and so never waits for a device. An activation's header holds
everything but the tensors' values, so an activation may be any structure, and may change at any time. A gradient's
header says which outputs got no gradient. The values follow on the pipeline's process group, in the order of the
schedule. The host channel carries no pickles, so objects of the program's own classes travel as one more tensor.
"""

import collections
import contextlib
import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from deepspeed._comm import collectives as comm
from deepspeed._comm import wire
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


class Parcel(NamedTuple):
    """An activation that is ready to be sent."""

    header: Any
    copies: list[Tensor]
    outputs: list[Tensor]  # The tensors whose gradients will come back.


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


class _Numbered(NamedTuple):
    """This takes a tensor's place in a header."""

    number: int


def _take_apart(value: Any) -> tuple[bytes | None, list[Tensor]]:
    """The value's structure, and its tensors, each listed once. A structure of None is pickled in the last tensor."""
    numbers: dict[Tensor, int] = {}

    def number_of(tensor: Tensor) -> int:
        return numbers.setdefault(tensor, len(numbers))

    with contextlib.suppress(wire.NotPlain):
        return wire.encode(tree_map_only(Tensor, lambda tensor: _Numbered(number_of(tensor)), value)), list(numbers)

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: Any) -> int | None:
            return number_of(thing) if isinstance(thing, Tensor) else None

    file = io.BytesIO()
    try:
        Pickler(file).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"a stage's last layer must return tensors, and things that pickle: {error}") from error
    return None, [*numbers, torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)]


def _put_together(frame: bytes | None, tensors: Sequence[Tensor]) -> Any:
    def is_numbered(thing: Any) -> bool:
        return isinstance(thing, _Numbered)

    if frame is not None:
        return tree_map(
            lambda leaf: tensors[leaf.number] if is_numbered(leaf) else leaf, wire.decode(frame), is_leaf=is_numbered
        )

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Tensor:
            return tensors[number]

    return Unpickler(io.BytesIO(tensors[-1].numpy().tobytes())).load()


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

    def pack_activation(self, value: Any) -> Parcel:
        """Do all of a send that can fail by this rank's fault, and tell the next stage nothing yet."""
        frame, tensors = _take_apart(value)
        needs = [tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors]
        outputs = [tensor for tensor, needed in zip(tensors, needs, strict=True) if needed]
        return Parcel((frame, list(map(_kind, tensors)), needs), self._copies(tensors), outputs)

    def send_activation(self, parcel: Parcel) -> None:
        """Start sending to the next stage."""
        self._send(parcel.header, parcel.copies, self._next)

    def receive_activation(self) -> Arrival:
        frame, kinds, needs = self.host.receive(self._previous)
        tensors = self._receive(kinds, self._previous)()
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
            self._send([grad is not None for grad in arrival.grads], self._copies(tensors), self._previous)

    def receive_gradients(self, outputs: list[Tensor]) -> Callable[[], dict[Tensor, Tensor]]:
        """Start the receive. Returns a function that waits, and gives the gradient of each output that has one."""
        wait = self._receive(list(map(_kind, outputs)), self._next)

        def finish() -> dict[Tensor, Tensor]:
            present: list[bool] = self.host.receive(self._next) if outputs else []
            return {output: grad for output, grad, real in zip(outputs, wait(), present, strict=True) if real}

        return finish

    def finish_sends(self, leaving: int = 0) -> None:
        while len(self._sends) > leaving:
            self.host.wait(self._sends.popleft()[0])

    def _copies(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copies are sent, since the next forward may write to a layer's output while the message is on its way."""
        full = (tensor.detach().to_dense() for tensor in tensors if tensor.numel())
        return [as_bytes(torch.empty(each.shape, dtype=each.dtype, device=self._wire).copy_(each)) for each in full]

    def _send(self, header: Any, raw: list[Tensor], to: int) -> None:
        self.host.send(header, to)
        self._sends.append(([comm.isend(each, self.host.ranks[to], self._pipe) for each in raw], raw))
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
