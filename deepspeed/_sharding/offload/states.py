"""`offload_states` and `reload_states`, which lend the device's memory to other work for a while.

An offloaded tensor keeps its identity and its values, on the host, so checkpoints and the `safe_get_*` functions work
as ever. Whatever is still offloaded comes back when it is needed: weights for a forward, and the rest for a step.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from deepspeed._comm.streams import Lane
from deepspeed._config.offload import OffloadStateTypeEnum as Kind
from deepspeed._utils.torch_internals import get_data, plain_tensor_ops, set_data
from deepspeed._utils.wrappers import plain_parameters
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.moments import QuantizedMoment

from ..ledger import Ledger
from ..model import Model
from ..optim.masters import Chunk
from ..optim.update import Updater
from ..parameter import ShardedParameter, record_of
from ..reducer import Reducer

# A tensor, and then the views of it that must follow it when it moves.
Family = Sequence[Tensor]


class OffloadedStates:
    def __init__(self, model: Model, reducer: Reducer, updater: Updater | None, ledger: Ledger) -> None:
        self._ledger = ledger
        self._model = model
        self._reducer = reducer
        self._updater = updater
        self._streams = ledger.transport.streams
        self._offloaded: set[Kind] = set()
        self._sent_to_host: set[ShardedParameter] = set()

    @staticmethod
    def choose(include: Iterable[str] | None, device: str) -> set[Kind] | None:
        """Check the arguments of `offload_states`. Return the kinds to move, or None if there is nothing to do."""
        names = list(Kind) if include is None else [include] if isinstance(include, str) else list(include)
        if unknown := [name for name in names if name not in list(Kind)]:
            kinds = ", ".join(Kind.__members__)
            raise ValueError(f"offload_states cannot include {unknown[0]!r}; the kinds are {kinds}")
        if device == "none":
            return None
        if device != "cpu":
            raise ValueError(f'offload_states moves state to "cpu" only, not to {getattr(device, "value", device)!r}')
        return set(map(Kind, names))

    def offload(self, kinds: set[Kind], pin_memory: bool, non_blocking: bool) -> None:
        streams = self._streams
        if not streams.apart:
            return
        for kind in kinds - self._offloaded:
            self._move(kind, Lane.TO_HOST, lambda old: streams.host_empty(old.numel(), old.dtype, pin_memory))
            self._offloaded.add(kind)
        if not non_blocking:
            streams.finish()
        get_accelerator().empty_cache()

    def reload(self, non_blocking: bool = True, only: Kind | None = None) -> None:
        for kind in [kind for kind in self._offloaded if only in (None, kind)]:
            self._move(kind, Lane.TO_DEVICE, lambda old: old.new_empty(old.numel(), device=self._streams.device))
            self._offloaded.remove(kind)
            if kind is Kind.lp_params:
                for record in self._reducer.bucket_of:
                    self._reducer.rehook(record)
        if not non_blocking:
            self._streams.finish()

    def move_shard(self, record: ShardedParameter, to_host: bool) -> None:
        """The program has assigned `ds_tensor.data`. Shards share their memory, so they move together."""
        if not to_host:
            self._sent_to_host.clear()
            self.reload(only=Kind.lp_params)
            return
        self._sent_to_host.add(record)
        if all(each in self._sent_to_host for each in reversed(self._model.names) if each.group):
            self._sent_to_host.clear()
            self.offload({Kind.lp_params}, pin_memory=False, non_blocking=False)

    def before_forward(self) -> None:
        if self._offloaded:
            self.reload(only=Kind.lp_params)
            self.reload(only=Kind.lp_grads)

    def _move(self, kind: Kind, lane: Lane, empty: Callable[[Tensor], Tensor]) -> None:
        # One whose `.data` the program has pointed elsewhere stays there, until the next flush takes it back.
        following = [each for each in self._model.persistent() if kind is Kind.lp_params and not each.was_replaced()]
        moving = self._ledger.rewriting() if kind is Kind.lp_params else contextlib.nullcontext()
        with torch.inference_mode(False), torch.no_grad(), plain_tensor_ops(), moving:
            for family in self._families(kind):
                old = get_data(family[0])
                new = empty(old).as_strided(old.shape, torch.empty_like(old, device="meta").stride())
                self._streams.copy(lane, new, old).wait()
                for view in dict.fromkeys(family[1:]):
                    offset = (view.data_ptr() - old.data_ptr()) // old.itemsize if view.numel() else 0
                    if 0 <= offset <= old.numel() - view.numel():
                        set_data(view, new.as_strided(view.shape, view.stride(), offset))
                set_data(family[0], new)
            for record in following:
                record.persist()

    def _families(self, kind: Kind) -> Iterator[Family]:
        """Only what lives on the device when nothing is offloaded."""
        updater = self._updater
        chunks = [chunk for chunk in updater.chunks if not chunk.offload] if updater else []
        if kind is Kind.lp_params:
            yield from self._weights()
        elif kind is Kind.lp_grads:
            for bucket in self._reducer.buckets:
                yield from ([total] for total in bucket.totals_on_device())
        elif updater and kind is Kind.hp_params:
            for chunk in chunks:
                if chunk.master is not chunk.weights:
                    yield [chunk.master, *(updater.masters[record] for record in chunk.records)]
                if chunk.has_copy:
                    yield [chunk.weights, *updater.views_of_weights(chunk)]
            if updater.wholes and not updater.wholes.on_host:
                yield from ([whole] for whole in updater.wholes.tensors.values())
        elif updater and kind is Kind.optim_states:
            yield from self._optimizer_states(updater, chunks)

    def _optimizer_states(self, updater: Updater, chunks: list[Chunk]) -> Iterator[Family]:
        records = [record for chunk in chunks for record in chunk.records]
        if updater.wholes:
            records = [] if updater.wholes.on_host else list(updater.masters)
        # The chunks' own arrays come first, so that each heads the family of its views.
        tensors = [array for chunk in chunks for array in chunk.states.values()]
        heads = {array.untyped_storage(): array for array in tensors}
        for master in map(updater.optimized.__getitem__, records):
            for key, value in updater.optimizer.state.get(master, {}).items():
                if torch.is_tensor(value) and value.dim() and key != "step" and value.layout is torch.strided:
                    tensors.append(value)
        families: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            if isinstance(tensor, QuantizedMoment):
                families |= {id(part): [part] for part in (tensor.codes, tensor.scales)}
            else:
                families.setdefault(id(heads.get(tensor.untyped_storage(), tensor)), []).append(tensor)
        yield from families.values()

    def _weights(self) -> Iterator[Family]:
        members = self._model.members
        families = {buffer: [buffer.shard] for buffer in members if not buffer.offload}
        if self._updater:
            for chunk in self._updater.chunks:
                if chunk.buffer in families:
                    families[chunk.buffer].append(chunk.shard)
                    if not chunk.has_copy:
                        families[chunk.buffer] += self._updater.views_of_weights(chunk)
        for buffer, family in families.items():
            for record in members[buffer]:
                if record.buffer is buffer:
                    family.append(record.shard)
                    if record.full is not None:
                        family.append(record.full)
                    if record.partitioned:
                        family.append(vars(record.param)["ds_tensor"])
            yield family if buffer.full is None else [buffer.full, *family]
        yield from (
            [param] for param in plain_parameters(self._model.module) if not record_of(param) and not param.is_meta
        )
