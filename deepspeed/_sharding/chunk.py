"""A rank's weights as the optimizer sees them, and one call of the optimizer on some of them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from deepspeed._comm.streams import Lane, Pending
from deepspeed.ops.adam.from_torch import kernel_step, takes_the_kernel
from deepspeed.ops.optimizer import OnePassOptimizer
from deepspeed.ops.whole import WholeTensorOptimizer
from deepspeed._utils.torch_internals import step_hooks

from .flat import Flat, fingerprint
from .intercepts import StepWarning
from .offload import Offload, position
from .slot import Slot
from .swap import is_swapped

_SLICE = 1 << 22  # Elements compared at a time on the host.


class Chunk:
    """The part of a flat's shard that is updated in one place: on the host if `offload` is given, else on the device.

    `weights` is the shard itself, or its *twin* where the shard lies in the other memory. `master` is the same in
    fp32: for fp32 weights, the same tensor.
    """

    def __init__(self, flat: Flat, start: int, stop: int, offload: Offload | None) -> None:
        self.flat, self.start, self.offload, self._streams = flat, start, offload, flat.transport.streams
        self.slots: list[Slot] = []  # Those that the optimizer has.
        self.weights = self.shard = flat.shard[start:stop]
        self.has_twin = self._streams.apart and bool(offload) != bool(flat.offload)
        self.states: dict[tuple[str, torch.dtype], Tensor] = {}  # Laid out like the master, for updates in slabs.
        self._pushes: list[Pending] = []
        self._agreed: tuple[int, Tensor] | None = None  # The epoch and fingerprint at which shard and twin were equal.
        if self.has_twin:
            self.weights = offload.empty(stop - start, flat.dtype) if offload else self._empty(flat.dtype)
            self.pull()
        if offload:
            self._streams.finish()
        dtype = torch.promote_types(flat.dtype, torch.float32)
        self.master = self.weights if dtype == flat.dtype else self._empty(dtype).copy_(self.weights)
        self.swapped = bool(offload and (offload.swap or is_swapped(self.weights)))

    def _empty(self, dtype: torch.dtype) -> Tensor:
        if self.offload and self.offload.swap:
            return self.offload.swap.empty(len(self.shard), dtype)
        return torch.empty(len(self.shard), dtype=dtype, device="cpu" if self.offload else self._streams.device)

    def owned(self, slot: Slot, array: Tensor) -> Tensor:
        """A slot's range in anything that is laid out like the master."""
        return array.narrow(0, max(position(slot) - self.start, 0), slot.stop - slot.start)

    def state(self, key: str, dtype: torch.dtype) -> Tensor:
        if (key, dtype) not in self.states:
            with torch.inference_mode(False):
                self.states[key, dtype] = self._empty(dtype)
        return self.states[key, dtype]

    def stow(self, slot: Slot, state: dict[str, Any]) -> None:
        """Bring state that came from a constructor, a checkpoint or the program into the chunk's own arrays."""
        for key, value in state.items():
            if torch.is_tensor(value) and value.shape == (slot.stop - slot.start,) and len(value):
                home = self.owned(slot, self.state(key, value.dtype))
                if home.data_ptr() != value.data_ptr():
                    state[key] = home.copy_(value)

    def edited(self) -> Tensor | None:
        """On the device: whether the shard differs from its twin on the host. None if only a copy can tell."""
        if self._agreed is None or self._agreed[0] != self._streams.epoch:
            return None
        return (fingerprint(self.shard) != self._agreed[1]).any()

    def pull(self) -> None:
        """Bring the twin up to date."""
        self._agreed = None
        if self.has_twin:
            self._streams.copy(Lane.TO_HOST if self.offload else Lane.TO_DEVICE, self.weights, self.shard).wait()

    def push(self, span: slice = slice(None)) -> None:
        """Start copying updated weights to the shard. Follow the last with `join`."""
        if self.has_twin:
            lane = Lane.TO_DEVICE if self.offload else Lane.TO_HOST
            self._pushes.append(self._streams.copy(lane, self.shard[span], self.weights[span]))

    def join(self) -> None:
        while self._pushes:
            self._pushes.pop().wait()
        if self.has_twin and self.offload:
            self._agreed = (self._streams.epoch, fingerprint(self.shard))

    def adopt(self) -> None:
        if not self.offload:
            adopt(self.master, self.weights)
        elif self.master is not self.weights:  # With small temporaries, and without writing to a file for nothing.
            for master, weights in zip(self.master.split(_SLICE), self.weights.split(_SLICE), strict=True):
                if not torch.equal(weights, master.to(weights.dtype)):
                    adopt(master, weights)


def adopt(master: Tensor, weights: Tensor) -> None:
    """A weight that is no longer its rounded master has been edited."""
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
    if in_kernel:
        torch.optim.Optimizer.profile_hook_step(kernel_step)(optimizer)
    else:
        optimizer.step()
    for master in grads:
        master.grad = None
    for master, weights in arrays:
        weights.copy_(master)
