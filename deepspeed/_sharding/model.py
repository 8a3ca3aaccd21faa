"""A model as the core sees it: which parameters lie in which buffers and groups, kept true as the model changes."""

import operator
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from deepspeed._config.training import DeepSpeedConfig
from deepspeed._utils.logging import warn_once
from deepspeed._utils.torch_internals import plain_tensor_ops
from deepspeed._utils.wrappers import is_wrapper, named_parts

from .bitsandbytes import adopt_layers, reconnect_layers
from .buffer import FlatBuffer
from .claims import checksum
from .coordinator import Coordinator
from .formats import keep_formats
from .group import Policy
from .mesh import STAGES, Mesh, Placement
from .packer import Members, Packer, plain_replicas
from .parameter import (
    ShardedParameter,
    State,
    check_loaded,
    original_of,
    record_of,
)
from .subclasses import adopt_wrappers, refuse_opaque

_requires_grad = operator.attrgetter("requires_grad")


class _TreeChanges:
    """Counts changes to the engines' module trees, so that a step need not walk its tree to find none."""

    count = 0
    modules: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
    _watching = False

    @classmethod
    def watch(cls, root: nn.Module) -> None:
        cls.modules.update(root.modules())
        if not cls._watching:
            cls._watching = True
            nn.modules.module.register_module_parameter_registration_hook(cls._note)
            nn.modules.module.register_module_module_registration_hook(cls._note)

    @classmethod
    def _note(cls, module: nn.Module, name: str, value: Any) -> Any:
        """A forward that registers an alias, as it does to tie two weights, means the parameter."""
        original = original_of(value)
        # Slicing a ModuleList registers its layers anew, but in a list that is in no tree.
        if module in cls.modules:
            present = module._modules.get(name, module._parameters.get(name))
            cls.count += original is not original_of(present)
        return None if original is value else original


class Model:
    """A model leaves alone the parameters that another engine has packed, unless its optimizer has them."""

    def __init__(
        self, module: nn.Module, config: DeepSpeedConfig, coordinator: Coordinator, mesh: Mesh, policy: Policy
    ) -> None:
        self.module = module
        self.config = config
        self.stage = STAGES[config.zero_config.stage]
        self.names: dict[ShardedParameter, str] = {}
        self.members: Members = {}
        self.packer = Packer(module, config, coordinator, mesh, policy)
        self.trains = False
        self._coordinator = coordinator
        self._ledger = coordinator.ledger
        self._policy = policy
        self._shards_weights = self.stage.weights is Placement.SHARDED
        self._optimized: dict[Tensor, str] = {}  # The optimizer's parameters, with names in case the module lacks them.
        self._seen: dict[Tensor, FlatBuffer | None] = {}
        self._untrained: list[Tensor] = []
        self._changes: tuple[int, int] | None = None

    # Noticing changes.

    def include(self, params: Iterable[tuple[str, Tensor]]) -> None:
        """Note parameters that the optimizer has."""
        for name, param in params:
            if param not in self._optimized:
                self._optimized[param] = name
                self._changes = None

    def may_have_changed(self) -> bool:
        """Whether a module or parameter may have been added, replaced or unfrozen. It is quick when none has."""
        with plain_tensor_ops():
            unfrozen = any(map(_requires_grad, self._untrained))
        return unfrozen or self._changes != (_TreeChanges.count, self._ledger.reshaped)

    def unpacked(self) -> dict[Tensor, str]:
        """The parameters that need a place, with their names."""
        device = self._ledger.device
        adopt_wrappers(self.module, device, None if self._seen else self.config.dtype, self._shards_weights)
        adopt_layers(self.module, device, self._shards_weights)
        with plain_tensor_ops():
            named = self._named().items()
            return {
                param: name for param, name in named if not self._is_packed(param) and not self._is_left_alone(param)
            }

    def _is_left_alone(self, param: Tensor) -> bool:
        """Below stage 3, a frozen parameter that comes after `initialize` is the program's own, as a buffer is.

        It may be an average that needs its precision, or a table that one rank's forward has made. One that is
        no leaf, because a trained weight was copied into it, cannot be trained either.
        """
        is_frozen = not (param.requires_grad and param.is_leaf)
        return bool(self._seen) and not self._shards_weights and is_frozen and not record_of(param)

    def _is_packed(self, param: Tensor) -> bool:
        record = record_of(param)
        if param not in self._seen or self._seen[param] is not (record and record.buffer):
            return False
        if not (self.trains and param.requires_grad):
            return True
        if not (record and record.trainer):
            return False
        return param not in self._optimized or (record.buffer in self.members and record.buffer.optimized)

    def _named(self) -> dict[Tensor, str]:
        parts = (part for name, param in self.module.named_parameters() for part in named_parts(name, param))
        named = {original_of(param): name for name, param in parts}
        return named | {
            param: name for param, name in self._optimized.items() if param not in named and not is_wrapper(param)
        }

    def take_stock(self) -> None:
        """Note the model as it is now, once every parameter has a place and those that train have their trainer."""
        _TreeChanges.watch(self.module)
        named = self._named()
        records = {param: record_of(param) for param in named}
        self.names = {record: named[param] for param, record in records.items() if record}
        for record, name in self.names.items():
            record.name = name
        for param, name in named.items():
            if self._seen and self._is_left_alone(param) and param not in plain_replicas:
                # Ranks may differ in which of these they have, so their names must do as keys.
                plain_replicas[param] = self._coordinator, (-1, name), self.packer.mesh_of(param).holders
        self._seen = {param: record.buffer if record else None for param, record in records.items()}
        idle = [param for param, record in records.items() if self.trains and not (record and record.trainer)]
        self._untrained = [param for param in idle if param.is_leaf]
        self._changes = (_TreeChanges.count, self._ledger.reshaped)
        groups = {record.group for record in self.names if record.group}
        dtypes = {buffer.dtype for group in groups for buffer in group.members}
        keep_formats(self.module)
        reconnect_layers(self.module)
        policy = self._policy
        policy.sharded_numel = sum(group.numel for group in groups)
        policy.sharded_dtype = dtypes.pop() if len(dtypes) == 1 else None
        policy.stays_gathered = policy.sharded_numel <= min(policy.live_limit, policy.reuse_limit // 2)

    def stop_training(self) -> None:
        self.trains = False
        self._untrained = []
        self._optimized = {}

    # Edits of persistent parameters, which the program makes in place.

    def persistent(self, among: Iterable[ShardedParameter] | None = None) -> list[ShardedParameter]:
        if among is not None:
            return [record for record in among if record.full is not None]
        full = [(buffer, records) for buffer, records in self.members.items() if buffer.full is not None]
        placed = [record for buffer, records in full for record in records if record.buffer is buffer]
        return [record for record in placed if record in self.names]  # Another engine may have given one a new record.

    def note_edits(self, among: Iterable[ShardedParameter] | None = None) -> None:
        """Have the next agreement check that no persistent parameter was edited on only some of the ranks."""
        with plain_tensor_ops():
            for record in self.persistent(among):
                if record.param._version != record.version and record.buffer.optimized:
                    record.version = record.param._version
                    self._ledger.loaded[record.key] = checksum(record.values())

    def note_update(self) -> None:
        """At stage 0 the optimizer may write to the parameters themselves, which is no edit."""
        with plain_tensor_ops():
            for record in self.persistent():
                record.version = record.param._version

    def reclaim(self, among: Iterable[ShardedParameter] | None = None) -> None:
        """Take back the persistent parameters whose `.data` the program has replaced."""
        replaced = [record for record in self.persistent(among) if record.was_replaced()]
        for record in replaced:
            self._reclaim(record)
        if replaced:
            keep_formats(self.module)

    def _reclaim(self, record: ShardedParameter) -> None:
        values = record.values()
        device = self._ledger.device
        if (values.shape, values.dtype, values.device) != (record.shape, record.dtype, device):
            raise RuntimeError(
                f"{record.name} became {tuple(values.shape)} {values.dtype} on {values.device} after initialize(), "
                f"where it was {tuple(record.shape)} {record.dtype} on {device}; change it before that call"
            )
        record.note_format(values)
        record.keep(values)
        record.persist()
        if record.trainer:
            record.trainer.rehook(record)

    # Packing.

    def pack(self, params: dict[Tensor, str]) -> Members:
        """Collective. Give the parameters a place, and return the new buffers whose members train.

        Trained parameters never move again, so neither does the optimizer's state.
        """
        self._check(params)
        self.packer.begin(params, self.trains, self._optimized)
        new = self.packer.place(self._take_over(params))
        self.members |= new
        for buffer, records in list(self.members.items()):
            if not any(record.buffer is buffer for record in records):
                del self.members[buffer]
        return {buffer: records for buffer, records in new.items() if self.trains and records[0].requires_grad}

    def _take_over(self, params: dict[Tensor, str]) -> dict[Tensor, str]:
        """A parameter has one trainer. Get those that the optimizer has from theirs, and return all that are free."""
        records = [record for record in map(record_of, params) if record]
        wanted = {record for record in records if record.param in self._optimized and record.requires_grad}
        if self.trains:
            for record in records:
                if record.trainer and record.trainer.yields(record, record in wanted):
                    record.trainer.retire()
        is_shared = any(record.trainer and record.buffer not in self.members for record in records)
        for record in records:
            if record in wanted and record.trainer:
                record.trainer.release(record)
                self._ledger.reshaped += 1
        if self.trains and not is_shared:
            return params
        left = {record for record in records if record.buffer.packed and record not in wanted}
        return {param: name for param, name in params.items() if record_of(param) not in left}

    def _check(self, params: dict[Tensor, str]) -> None:
        records = [record for record in map(record_of, params) if record]
        check_loaded([record for record in records if not self._shards_weights or record.ledger is not self._ledger])
        starts: dict[int, str] = {}
        for param, name in params.items():
            record = record_of(param)
            if param.is_meta or nn.parameter.is_lazy(param):
                raise ValueError(f"{name} has no values (it is on the meta device, or lazy); give it some first")
            if self._shards_weights or (self.trains and param.requires_grad):
                refuse_opaque(param, name)
            if record is None and type(param) is nn.Parameter and param.requires_grad and param.numel():
                other = starts.setdefault(param.data_ptr(), name)
                if other != name:
                    warn_once(f"{other} and {name} share memory but will be trained apart; tie them as one Parameter")
            if record and record.pins:
                raise RuntimeError(f"{name} is inside GatheredParameters; leave the block before the engine packs it")
            if record and record.trainer and self.trains and not record.buffer.packed:
                raise RuntimeError(f"{name} changed its shape or dtype after initialize(); change it before that call")

    def release_retained(self) -> None:
        """The graphs from before an update are out of date, so no saved-tensor hook needs the old values any more."""
        with plain_tensor_ops():
            for record in [record for record in self.names if record.retained]:
                record.retained = False
                if record.state is State.SHARDED:
                    record.blank()
