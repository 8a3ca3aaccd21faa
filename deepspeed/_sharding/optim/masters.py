"""A rank's weights as the optimizer sees them, and one call of the optimizer on some of them."""

import contextlib
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor

from deepspeed._comm.streams import Lane, Pending
from deepspeed._utils.torch_internals import move_to_own_memory, own_storage
from deepspeed.ops.adam.base import OnePassAdam
from deepspeed.ops.adam.from_torch import is_plain_adam, kernel_step, takes_the_kernel
from deepspeed.ops.moments import address_of
from deepspeed.ops.optimizer import OnePassOptimizer
from deepspeed.ops.whole import WholeTensorOptimizer

from ..buffer import FlatBuffer
from ..offload.placement import Offload
from ..offload.swap import is_swapped, read_swapped
from ..parameter import ShardedParameter, added_names, record_of
from .group_edits import plain_classes
from .inner import is_optimizer
from .intercepts import programs_hooks
from .lean import Rounding, StateForm, prepare_state, widened

_SLICE = 1 << 22  # The number of elements that the host compares at a time.
_ELEMENTWISE = ("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
_TRUSTED = tuple(getattr(torch.optim, name) for name in _ELEMENTWISE)


class Chunk:
    """The part of a buffer's shard that is updated in one place: on the host if `offload` is given, else on the device.

    `weights` is the shard itself, or a *local copy* of it where the shard lies in the other memory. `master` is the
    same in fp32. For fp32 weights, and in a lean form, it is the same tensor.

    The device keeps no local copy: the weights *visit* it, for as long as they are being updated.

    pins_master: the optimizer may use its masters at any time, so they must stay beside its state.
    """

    def __init__(
        self, buffer: FlatBuffer, start: int, stop: int, offload: Offload | None, form: StateForm, pins_master: bool
    ) -> None:
        self.buffer = buffer
        self.start = start
        self.offload = offload
        self.form = form
        self._streams = buffer.transport.streams
        self.device = torch.device("cpu") if offload else self._streams.device
        self.records: list[ShardedParameter] = []  # Those of the buffer's members that the optimizer has.
        self.shard = buffer.shard[start:stop]
        self.weights = self.shard
        dtype = form.master_dtype(buffer.dtype)
        is_elsewhere = self._streams.apart and bool(offload) != bool(buffer.offload)
        self.visits = is_elsewhere and not offload and not (pins_master and dtype == buffer.dtype)
        self.has_copy = is_elsewhere and not self.visits
        # The optimizer's state, laid out like the master, for updates in sub-groups.
        self.states: dict[tuple[str, torch.dtype], Tensor] = {}
        self._copies: list[Pending] = []
        self._writes_seen = -1
        length = stop - start
        if self.has_copy:
            self.weights = offload.empty(length, buffer.dtype) if offload else self._empty(length, buffer.dtype)
            self.pull()
        if offload or is_elsewhere:
            self._streams.finish()
        self.master = self.weights if dtype == buffer.dtype else self._empty(length, dtype).copy_(self.weights)
        self.swapped = bool(offload and (offload.swap or is_swapped(self.weights)))

    def _empty(self, length: int, dtype: torch.dtype) -> Tensor:
        if self.offload and self.offload.swap:
            return self.offload.swap.empty(length, dtype)
        return torch.empty(length, dtype=dtype, device=self.device)

    def owned(self, record: ShardedParameter, array: Tensor) -> Tensor:
        """A parameter's range in anything that is laid out like the master."""
        return array.narrow(0, max(record.position - self.start, 0), record.stop - record.start)

    def state(self, key: str, dtype: torch.dtype) -> Tensor:
        """The chunk's own array for an element-wise state, in the form that stands for `dtype`."""
        dtype = self.form.state_dtype(dtype)
        if (key, dtype) not in self.states:
            with torch.inference_mode(False):
                self.states[key, dtype] = self.form.empty_state(key, dtype, len(self.shard), self._empty)
        return self.states[key, dtype]

    def stow(self, record: ShardedParameter, state: dict[str, Any]) -> None:
        """Bring state that came from a constructor, a checkpoint or the program into the chunk's own arrays."""
        for key, value in state.items():
            if torch.is_tensor(value) and value.shape == (record.stop - record.start,) and len(value):
                home = self.owned(record, self.state(key, value.dtype))
                if address_of(home) != address_of(value):
                    state[key] = home.copy_(value)

    def pull(self) -> None:
        """Start bringing the local copy up to date, if the shard may have been written. `Streams.finish` ends it."""
        buffer = self.buffer
        if self.has_copy and (buffer.shared or buffer.writes != self._writes_seen):
            self._writes_seen = buffer.writes
            self._streams.copy(Lane.TO_HOST if self.offload else Lane.TO_DEVICE, self.weights, self.shard)

    def begin_visit(self) -> None:
        """Start copying the weights to the device, unless they are there. Follow it with `join`."""
        if self.weights is self.shard:
            self._use(self._empty(len(self.shard), self.shard.dtype))
            self._copies.append(self._streams.copy(Lane.TO_DEVICE, self.weights, self.shard))

    def end_visit(self) -> None:
        """Let go of the weights on the device. What was not pushed is lost."""
        self.join()
        self._use(self.shard)

    def _use(self, weights: Tensor) -> None:
        if self.master is self.weights:
            self.master = weights
        self.weights = weights

    def push(self, span: slice = slice(None)) -> None:
        """Start copying updated weights to the shard. Follow the last call with `join`."""
        if self.weights is not self.shard:
            lane = Lane.TO_DEVICE if self.offload else Lane.TO_HOST
            self._copies.append(self._streams.copy(lane, self.shard[span], self.weights[span]))

    def join(self) -> None:
        """Let the device wait for the copies that have been started."""
        while self._copies:
            self._copies.pop().wait()

    def adopt(self) -> None:
        """Make the master agree with the weights."""
        if self.master is self.weights:
            return
        if not self.offload:
            adopt(self.master, self.weights.to(self.master.device))
        else:
            # Slices keep the temporaries small, and a slice that agrees is not written to its file for nothing.
            for master, weights in zip(self.master.split(_SLICE), self.weights.split(_SLICE), strict=True):
                if not torch.equal(read_swapped(weights), read_swapped(master).to(weights.dtype)):
                    adopt(master, weights)


def adopt(master: Tensor, weights: Tensor) -> None:
    """A weight that is no longer its rounded master has been edited, so the master takes its value."""
    if master.dtype != weights.dtype:
        torch.where(weights == master.to(weights.dtype), master, weights, out=master)


def is_known(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its exact class is one of torch's element-wise ones, or one of this package's."""
    kind = type(optimizer)
    return kind in _TRUSTED or kind.__module__.startswith("deepspeed.ops.")


def is_one_pass(optimizer: torch.optim.Optimizer) -> TypeGuard[OnePassOptimizer]:
    """A subclass with a `step` of its own expects to find `.grad`, as any other optimizer does."""
    return inspect.unwrap(type(optimizer).step) is inspect.unwrap(OnePassOptimizer.step)


def steps_in_one_pass(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step needs no `.grad`: the optimizer has a kernel or is torch's Adam, and it has no hooks."""
    return (is_one_pass(optimizer) or is_plain_adam(optimizer)) and not programs_hooks(optimizer)


def client_attributes(param: Tensor) -> dict[str, Any]:
    """What the program has attached to a parameter. An optimizer may look for it on the master."""
    ours = added_names(param)
    return {name: value for name, value in vars(param).items() if name not in ours}


def substitute(optimizer: torch.optim.Optimizer, substitutes: Mapping[Tensor, Tensor]) -> None:
    """Replace parameters, and their `id`s, wherever an optimizer keeps them: in its groups, lists, sets and dicts."""
    ids = {id(old): id(new) for old, new in substitutes.items()}
    seen: set[int] = set()

    def replaced(item: Any) -> Any:
        if isinstance(item, Tensor):
            return substitutes.get(item, item)
        if type(item) is int:
            return ids.get(item, item)
        if type(item) in (tuple, frozenset):
            return type(item)(map(replaced, item))
        if isinstance(item, list | set | dict) and id(item) not in seen:
            seen.add(id(item))
            replace_in(item)
        elif is_optimizer(item):
            replaced(vars(item))
        return item

    def replace_in(holder: list[Any] | set[Any] | dict[Any, Any]) -> None:
        if isinstance(holder, list):
            holder[:] = map(replaced, holder)
            return
        items: Any = [replaced(item) for item in (holder.items() if isinstance(holder, dict) else holder)]
        holder.clear()
        holder.update(dict(items) if isinstance(holder, dict) else items)

    replaced(optimizer)


class MasterViews:
    """While an optimizer's own code runs, each master has its memory under a storage of its own.

    That tells a view of a master from any other tensor. It also lets the optimizer assign `.data` and keep the old
    one: the old values move to other memory, and the master gets its place in the chunk back.
    """

    def __init__(self, masters: Iterable[Tensor]) -> None:
        self._places = {master: master.data for master in masters if master.numel()}
        self._storages = {}
        for master, place in self._places.items():
            master.data = own_storage(place)
            self._storages[master] = master.untyped_storage()
        self._identities = set(map(id, self._storages.values()))

    def contains(self, value: object) -> bool:
        is_dense = isinstance(value, Tensor) and value.layout is torch.strided
        return is_dense and id(value.untyped_storage()) in self._identities  # type: ignore[attr-defined]

    def close(self) -> dict[Tensor, Tensor]:
        """Return the new values of the masters whose `.data` was assigned. The caller copies them into place."""
        replaced = {}
        for master, place in self._places.items():
            if master.data_ptr() != place.data_ptr():
                replaced[master] = master.data
                move_to_own_memory(self._storages[master])
            master.data = place
        return replaced


def call_optimizer(
    optimizer: torch.optim.Optimizer,
    grads: Mapping[Tensor, Tensor],
    copies: Mapping[Tensor, Tensor],
    arrays: Iterable[tuple[Tensor, Tensor]],
    factor: float,
    rounding: Rounding | None,
) -> None:
    """Adopt edits, update and write back. `copies` has each master's 16-bit weights; both lie in a pair of `arrays`.

    rounding: given if the state is lean.
    """
    if steps_in_one_pass(optimizer) and (rounding or is_one_pass(optimizer) or takes_the_kernel(optimizer, grads)):
        _step_in_one_pass(optimizer, grads, copies, factor, rounding)
        return
    # Other optimizers, and the program's hooks, read `.grad` and may write to the masters.
    if isinstance(optimizer, WholeTensorOptimizer):
        grads = {**optimizer.pieces.empty_gradients(), **grads}
    arrays = [(master, weights) for master, weights in arrays if master.dtype != weights.dtype]
    for master, weights in arrays:
        adopt(master, weights)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    with plain_classes(params), widened(optimizer, grads, rounding) if rounding else contextlib.nullcontext():
        _step_on_grads(optimizer, grads, factor)
    for master, weights in arrays:
        weights.copy_(master)


def _step_in_one_pass(
    optimizer: torch.optim.Optimizer,
    grads: Mapping[Tensor, Tensor],
    copies: Mapping[Tensor, Tensor],
    factor: float,
    rounding: Rounding | None,
) -> None:
    counters = None
    if rounding:
        counters = rounding.counters
        keys = optimizer.STATES if is_one_pass(optimizer) else OnePassAdam.STATES
        prepare_state(optimizer, keys, grads, rounding.form)
    if is_one_pass(optimizer):
        optimizer.step(grads=grads, weights=copies, grad_factor=factor, counters=counters)
    else:
        kernel_step(optimizer, grads, copies, factor, counters)


def _step_on_grads(optimizer: torch.optim.Optimizer, grads: Mapping[Tensor, Tensor], factor: float) -> None:
    for master, grad in grads.items():
        master.grad = grad.to(master.dtype)
    if factor != 1 and grads:
        torch._foreach_mul_([master.grad for master in grads], factor)  # type: ignore[misc]
    # A parameter that is its own master has other ways to follow an assignment of `.data`.
    params = [] if is_known(optimizer) else [param for group in optimizer.param_groups for param in group["params"]]
    masters = [param for param in params if (param.requires_grad or param in grads) and not record_of(param)]
    views = MasterViews(masters)
    try:
        if takes_the_kernel(optimizer, grads):
            torch.optim.Optimizer.profile_hook_step(kernel_step)(optimizer)
        else:
            optimizer.step()
    finally:  # No `zero_grad` reaches a master, so a gradient that stayed would be applied by a later step.
        for master in [*grads, *masters]:  # The optimizer may have filled in one that was missing.
            master.grad = None
        for master, values in views.close().items():
            master.data.copy_(values)
