"""A tensor that is divided among the ranks of a group, and the differentiable steps to and from the full tensor.

All ranks of the group compute the same loss, so a tensor that is not split has the same, complete gradient on each:

    step       forward             backward
    fan_out    nothing             sum over ranks
    summed     sum over ranks      nothing
    scatter    take own spans      join
    gather     join                take own spans
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed._utils.slices import Slice, Span, take, width

from . import collectives as comm
from .experts import stacks

Shares = Sequence[Sequence[Span]]  # Each rank's spans.
_Move = Callable[[Tensor], Tensor]


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: _Move, backward: _Move) -> Tensor:
        ctx.moves = backward, forward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Step.apply(grad, *ctx.moves), None, None  # Each step is the other's derivative.


def linear_map(tensor: Tensor, forward: _Move, transpose: _Move) -> Tensor:
    """Apply a linear function, whose `transpose` then moves the gradient. Autograd saves no tensor for it."""
    return _Step.apply(tensor, forward, transpose)


def _alias(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


def _adder(group: dist.ProcessGroup) -> _Move:
    def add(tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        comm.all_reduce(total, group=group)
        return total

    return add


def fan_out(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _Step.apply(tensor, _alias, _adder(group)) if tensor.requires_grad else tensor


def summed(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _Step.apply(tensor, _adder(group), _alias)


def all_to_all(rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    """Send `sent[r]` rows to each rank r, and receive `received[r]` from it. Backward sends the gradients back."""

    def mover(out: list[int], back: list[int]) -> _Move:
        def move(tensor: Tensor) -> Tensor:
            result = tensor.new_empty(sum(back), *tensor.shape[1:])
            comm.all_to_all_single(result, tensor.contiguous(), back, out, group)
            return result

        return move

    return _Step.apply(rows, mover(sent, received), mover(received, sent))


class Split(NamedTuple):
    """How one dimension is divided. The shares cover the dimension and do not overlap."""

    group: dist.ProcessGroup
    dim: int
    shares: Shares
    order: int = 0  # A parameter's position in its model, on which all ranks agree.

    @property
    def own(self) -> tuple[Span, ...]:
        return tuple(self.shares[self.group.rank()])

    def whole_shape(self, local: Sequence[int]) -> tuple[int, ...]:
        shape = list(local)
        shape[self.dim] = sum(map(width, self.shares))
        return tuple(shape)

    def take(self, whole: Tensor) -> Tensor:
        return take(whole, self.dim, self.own)

    def join(self, local: Tensor) -> Tensor:
        """The full tensor, from every rank's share. Collective."""
        shape = list(local.shape)
        shape[self.dim] = max(map(width, self.shares))
        parts = list(local.new_empty(self.group.size(), *shape))
        mine = parts[self.group.rank()]
        mine.narrow(self.dim, 0, local.shape[self.dim]).copy_(local)
        comm.all_gather(parts, mine, self.group)
        pieces: dict[Span, Tensor] = {}
        for part, spans in zip(parts, self.shares, strict=True):
            sizes = [high - low for low, high in spans]
            pieces |= dict(zip(spans, part.narrow(self.dim, 0, sum(sizes)).split(sizes, self.dim), strict=True))
        return torch.cat([pieces[span] for span in sorted(pieces)], self.dim)

    def scatter(self, whole: Tensor) -> Tensor:
        return _Step.apply(whole, self.take, self.join)

    def gather(self, local: Tensor) -> Tensor:
        return _Step.apply(local, self.join, self.take)


splits = WeakIdKeyDictionary()  # The Split of each parameter that tensor or expert parallelism has divided.


def slice_of(param: Tensor, local_shape: Sequence[int]) -> Slice | None:
    """This rank's part of a parameter that tensor parallelism has divided."""
    split = None if param in stacks else splits.get(param)
    return split and Slice(split.whole_shape(local_shape), split.dim, split.own)
