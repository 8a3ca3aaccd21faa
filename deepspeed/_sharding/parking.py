"""`offload_states` and `reload_states`: lend the device's memory to other work for a while.

A parked tensor keeps its identity and its values, on the host, so checkpoints and the `safe_get_*` functions work as
ever. Whatever is still parked comes back by itself when it is needed: weights for a forward, and the rest for a step.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from deepspeed._comm.streams import Lane
from deepspeed._config.offload import OffloadStateTypeEnum as Kind
from deepspeed._utils.torch_internals import get_data, plain_tensor_ops, set_data
from deepspeed.accelerator import get_accelerator

from .slot import own_storage, slot_of

if TYPE_CHECKING:
    from .model import ShardedModel

Family = Sequence[Tensor]  # A tensor, and then the views of it that must follow it.


class Parking:
    def __init__(self, model: "ShardedModel") -> None:
        self._model, self._streams = model, model.schedule.transport.streams
        self.parked: set[Kind] = set()

    def park(self, include: Iterable[str] | None, device: str, pin_memory: bool, non_blocking: bool) -> None:
        """Collective."""
        model, kinds = self._model, set(Kind) if include is None else _kinds(include)
        if device == "none":
            return
        if device != "cpu":
            raise ValueError(f'offload_states moves state to "cpu" only, not to {getattr(device, "value", device)!r}')
        (model.updater or model).settle("offload_states()")
        if kinds & {Kind.lp_grads, Kind.contiguous_grad_buffer}:
            model.free_idle_buffers()
            for bucket in model.reducer.buckets:
                if not bucket.used and not bucket.in_place:
                    bucket.clear(free=True)
        if self._streams.apart:
            for kind in kinds - self.parked:
                self._move(kind, Lane.TO_HOST, lambda t: self._streams.host_empty(t.numel(), t.dtype, pin_memory))
                self.parked.add(kind)
            if not non_blocking:
                self._streams.finish()
            get_accelerator().empty_cache()

    def reload(self, non_blocking: bool = True, only: Kind | None = None) -> None:
        for kind in [kind for kind in self.parked if only in (None, kind)]:
            self._move(kind, Lane.TO_DEVICE, lambda t: t.new_empty(t.numel(), device=self._streams.device))
            self.parked.remove(kind)
            if kind is Kind.lp_params:
                self._model.reducer.rehook()  # A parameter that changes device gets a new gradient accumulator.
        if not non_blocking:
            self._streams.finish()

    def before_forward(self) -> None:
        if self.parked:
            self.reload(only=Kind.lp_params)
            self.reload(only=Kind.lp_grads)

    def _move(self, kind: Kind, lane: Lane, empty: Callable[[Tensor], Tensor]) -> None:
        with torch.inference_mode(False), torch.no_grad(), plain_tensor_ops():
            for family in self._families(kind):
                old = get_data(family[0])
                new = empty(old).as_strided(old.shape, torch.empty_like(old, device="meta").stride())
                self._streams.copy(lane, new, old).wait()
                for view in dict.fromkeys(family[1:]):
                    offset = (view.data_ptr() - old.data_ptr()) // old.itemsize if view.numel() else 0
                    if 0 <= offset <= old.numel() - view.numel():  # Or the program has pointed it elsewhere.
                        moved = new.as_strided(view.shape, view.stride(), offset)
                        apart = view.untyped_storage().nbytes() != old.untyped_storage().nbytes()
                        set_data(view, own_storage(moved) if apart else moved)
                set_data(family[0], new)

    def _families(self, kind: Kind) -> Iterator[Family]:
        """Only what lives on the device when nothing is parked."""
        model, updater = self._model, self._model.updater
        chunks = [chunk for chunk in (updater.chunks if updater else ()) if not chunk.offload]
        if kind is Kind.lp_params:
            yield from self._weights()
        elif kind is Kind.lp_grads:
            for bucket in model.reducer.buckets:
                yield from ([total] for total in bucket.totals_on_device())
        elif updater and kind is Kind.hp_params:
            for chunk in chunks:
                if chunk.master is not chunk.weights:
                    yield [chunk.master, *(updater.masters[slot] for slot in chunk.slots)]
                if chunk.has_twin:
                    yield [chunk.weights, *updater.views_of_weights(chunk)]
        elif updater and kind is Kind.optim_states:
            for master in (updater.masters[slot] for chunk in chunks for slot in chunk.slots):
                for key, value in updater.optimizer.state.get(master, {}).items():
                    if torch.is_tensor(value) and value.dim() and key != "step" and value.layout is torch.strided:
                        yield [value]

    def _weights(self) -> Iterator[Family]:
        model, updater = self._model, self._model.updater
        views = {flat: [flat.shard] for flat in model.flats if not flat.offload}
        for chunk in updater.chunks if updater else ():
            if updater and chunk.flat in views:
                views[chunk.flat] += [chunk.shard, *([] if chunk.has_twin else updater.views_of_weights(chunk))]
        for flat, family in views.items():
            for slot in flat.slots:
                if slot.flat is flat:
                    family += [slot.shard, *([] if slot.whole is None else [slot.whole, slot.param])]
                    family += [vars(slot.param)["ds_tensor"]] if slot.partitioned else []
            yield family if flat.whole is None else [flat.whole, *family]
        yield from ([param] for param in model.module.parameters() if not slot_of(param) and not param.is_meta)


def _kinds(include: Iterable[str]) -> set[Kind]:
    names = [include] if isinstance(include, str) else list(include)
    if unknown := [name for name in names if name not in list(Kind)]:
        raise ValueError(f"offload_states cannot include {unknown[0]!r}; the kinds are {', '.join(Kind.__members__)}")
    return set(map(Kind, names))
