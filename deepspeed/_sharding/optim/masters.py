"""A rank's weights as the optimizer sees them, and one call of the optimizer on some of them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from deepspeed._comm.streams import Lane, Pending
from deepspeed._utils.torch_internals import step_hooks
from deepspeed.ops.adam.from_torch import kernel_step, takes_the_kernel
from deepspeed.ops.optimizer import OnePassOptimizer
from deepspeed.ops.whole import WholeTensorOptimizer

from ..buffer import FlatBuffer
from ..offload.placement import Offload
from ..offload.swap import is_swapped
from ..parameter import ShardedParameter
from .intercepts import StepWarning

_SLICE = 1 << 22  # The number of elements that the host compares at a time.


class Chunk:
    """The part of a buffer's shard that is updated in one place: on the host if `offload` is given, else on the device.

    `weights` is the shard itself, or a *local copy* of it where the shard lies in the other memory. `master` is the
    same in fp32, and for fp32 weights it is the same tensor.
    """

    def __init__(self, buffer: FlatBuffer, start: int, stop: int, offload: Offload | None) -> None:
        self.buffer = buffer
        self.start = start
        self.offload = offload
        self._streams = buffer.transport.streams
        self.records: list[ShardedParameter] = []  # Those of the buffer's members that the optimizer has.
        self.shard = buffer.shard[start:stop]
        self.weights = self.shard
        self.has_copy = self._streams.apart and bool(offload) != bool(buffer.offload)
        # The optimizer's state, laid out like the master, for updates in sub-groups.
        self.states: dict[tuple[str, torch.dtype], Tensor] = {}
        self._pushes: list[Pending] = []
        self._writes_seen = -1
        if self.has_copy:
            self.weights = offload.empty(stop - start, buffer.dtype) if offload else self._empty(buffer.dtype)
            self.pull()
        if offload or self.has_copy:
            self._streams.finish()
        dtype = torch.promote_types(buffer.dtype, torch.float32)
        self.master = self.weights if dtype == buffer.dtype else self._empty(dtype).copy_(self.weights)
        self.swapped = bool(offload and (offload.swap or is_swapped(self.weights)))

    def _empty(self, dtype: torch.dtype) -> Tensor:
        if self.offload and self.offload.swap:
            return self.offload.swap.empty(len(self.shard), dtype)
        return torch.empty(len(self.shard), dtype=dtype, device="cpu" if self.offload else self._streams.device)

    def owned(self, record: ShardedParameter, array: Tensor) -> Tensor:
        """A parameter's range in anything that is laid out like the master."""
        return array.narrow(0, max(record.position - self.start, 0), record.stop - record.start)

    def state(self, key: str, dtype: torch.dtype) -> Tensor:
        if (key, dtype) not in self.states:
            with torch.inference_mode(False):
                self.states[key, dtype] = self._empty(dtype)
        return self.states[key, dtype]

    def stow(self, record: ShardedParameter, state: dict[str, Any]) -> None:
        """Bring state that came from a constructor, a checkpoint or the program into the chunk's own arrays."""
        for key, value in state.items():
            if torch.is_tensor(value) and value.shape == (record.stop - record.start,) and len(value):
                home = self.owned(record, self.state(key, value.dtype))
                if home.data_ptr() != value.data_ptr():
                    state[key] = home.copy_(value)

    def pull(self) -> None:
        """Start bringing the local copy up to date, if the shard may have been written. `Streams.finish` ends it."""
        buffer = self.buffer
        if self.has_copy and (buffer.shared or buffer.writes != self._writes_seen):
            self._writes_seen = buffer.writes
            self._streams.copy(Lane.TO_HOST if self.offload else Lane.TO_DEVICE, self.weights, self.shard)

    def push(self, span: slice = slice(None)) -> None:
        """Start copying updated weights to the shard. Follow the last call with `join`."""
        if self.has_copy:
            lane = Lane.TO_DEVICE if self.offload else Lane.TO_HOST
            self._pushes.append(self._streams.copy(lane, self.shard[span], self.weights[span]))

    def join(self) -> None:
        while self._pushes:
            self._pushes.pop().wait()

    def adopt(self) -> None:
        """Make the master agree with the weights."""
        if not self.offload:
            adopt(self.master, self.weights)
        elif self.master is not self.weights:
            # Slices keep the temporaries small, and a slice that agrees is not written to its file for nothing.
            for master, weights in zip(self.master.split(_SLICE), self.weights.split(_SLICE), strict=True):
                if not torch.equal(weights, master.to(weights.dtype)):
                    adopt(master, weights)


def adopt(master: Tensor, weights: Tensor) -> None:
    """A weight that is no longer its rounded master has been edited, so the master takes its value."""
    if master.dtype != weights.dtype:
        torch.where(weights == master.to(weights.dtype), master, weights, out=master)


def call_optimizer(
    optimizer: torch.optim.Optimizer,
    grads: Mapping[Tensor, Tensor],
    copies: Mapping[Tensor, Tensor],
    arrays: Iterable[tuple[Tensor, Tensor]],
    factor: float,
) -> None:
    """Adopt edits, update and write back. `copies` has each master's 16-bit weights; both lie in a pair of `arrays`."""
    if isinstance(optimizer, OnePassOptimizer):
        optimizer.step(grads=grads, weights=copies, grad_factor=factor)
        return
    in_kernel = takes_the_kernel(optimizer, grads)
    if in_kernel and all(isinstance(hook, StepWarning) for hook in step_hooks(optimizer)):
        kernel_step(optimizer, grads, copies, factor)
        return
    # Other optimizers, and the program's hooks, read `.grad` and may write to the masters.
    if isinstance(optimizer, WholeTensorOptimizer):
        grads = {**optimizer.pieces.empty_gradients(), **grads}
    arrays = [(master, weights) for master, weights in arrays if master.dtype != weights.dtype]
    for master, weights in arrays:
        adopt(master, weights)
    for master, grad in grads.items():
        master.grad = grad.to(master.dtype)
    if factor != 1 and grads:
        torch._foreach_mul_([master.grad for master in grads], factor)  # type: ignore[misc]
    try:
        if in_kernel:
            torch.optim.Optimizer.profile_hook_step(kernel_step)(optimizer)
        else:
            optimizer.step()
    finally:  # No `zero_grad` reaches a master, so a gradient that stayed would be applied by a later step.
        for master in grads:
            master.grad = None
    for master, weights in arrays:
        weights.copy_(master)
