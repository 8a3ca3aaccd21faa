"""A model as the core sees it: which parameters lie in which buffers and groups, kept true as the model changes."""

import operator
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed._comm.experts import expert_parameters
from deepspeed._comm.transport import Transport
from deepspeed._config.training import DeepSpeedConfig
from deepspeed._utils.fp32_names import is_castable, kept_in_fp32
from deepspeed._utils.leaf_modules import z3_leaf_module
from deepspeed._utils.logging import warn_once
from deepspeed._utils.torch_internals import plain_tensor_ops, set_data, set_grad
from deepspeed._utils.wrappers import is_wrapper, named_parts, parts_of, plain_parameters
from deepspeed.accelerator import get_accelerator

from .axes import make_expert_meshes
from .bitsandbytes import adopt_layers, reconnect_layers, share_scales
from .buffer import FlatBuffer
from .claims import checksum
from .coordinator import Coordinator, coordinator_for
from .copies import cut_copies_alike
from .formats import keep_formats
from .group import ParameterGroup, Policy
from .habits import refuse_side_optimizers
from .lone_reads import offer_shards
from .mesh import PERSISTENT, STAGES, Mesh, Placement, Stage
from .packing import block_limit, find_blocks, group_by_module, merged_size
from .parameter import (
    ShardedParameter,
    State,
    check_loaded,
    full_values,
    numel_of,
    original_of,
    record_of,
    shape_of,
)
from .prepared import Preparation, wire_dtype
from .subclasses import adopt_wrappers, form_of, refuse_opaque

Members = dict[FlatBuffer, list[ShardedParameter]]

# The keys of `zero_optimization` that decide the layout, and so must be the same on all ranks.
_LAYOUT_KEYS = (
    "stage",
    "reduce_bucket_size",
    "allgather_bucket_size",
    "prefetch_bucket_size",
    "max_live_parameters",
    "max_reuse_distance",
    "max_block_parameters",
    "param_persistence_threshold",
    "model_persistence_threshold",
    "zero_hpz_partition_size",
    "shard_size",
    "zero_quantized_weights",
    "zero_quantized_nontrainable_weights",
    "zero_quantized_gradients",
)
# The frozen parameters below stage 3, which have no record. Each has its coordinator, a key and its holders' transport.
plain_replicas = WeakIdKeyDictionary()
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
    """Trained parameters go into flat buffers at every stage, and frozen ones only at stage 3.

    A model leaves alone the parameters that another engine has packed, unless its optimizer has them. One that needs
    gradients but is outside the optimizer is replicated, so that its mean gradient goes back to `.grad`.
    """

    def __init__(
        self, module: nn.Module, config: DeepSpeedConfig, coordinator: Coordinator, mesh: Mesh, policy: Policy
    ) -> None:
        self.module = module
        self.config = config
        self.stage = STAGES[config.zero_config.stage]
        self.names: dict[ShardedParameter, str] = {}
        self.members: Members = {}
        self.experts: dict[Tensor, Transport] = {}  # The parameters that only some of the ranks have.
        self.trains = False
        self._coordinator = coordinator
        self._ledger = coordinator.ledger
        self._mesh = mesh
        self._expert_meshes = make_expert_meshes(mesh)
        self._policy = policy
        self._shards_weights = self.stage.weights is Placement.SHARDED
        self._persistent_room = config.zero_config.model_persistence_threshold
        self._blocks: set[nn.Module] = set()
        self._kept_in_fp32: set[Tensor] = set()
        self._parts: set[Tensor] = set()  # Those of frozen wrappers, which alone know what dtype they need.
        if self._shards_weights:
            self._ledger.packed.append(self._ledger.register(module))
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
        return named | {param: name for param, name in self._optimized.items() if param not in named}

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
                plain_replicas[param] = self._coordinator, (-1, name), self._mesh_of(param).holders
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

    def is_whole(self, module: nn.Module) -> bool:
        """Whether the module is gathered as one, with all that is in it."""
        return module in self._blocks or z3_leaf_module(module)

    # Edits of persistent parameters, which the program makes in place.

    def persistent(self, among: Iterable[ShardedParameter] | None = None) -> list[ShardedParameter]:
        if among is not None:
            return [record for record in among if record.full is not None]
        full = [(buffer, records) for buffer, records in self.members.items() if buffer.full is not None]
        return [record for buffer, records in full for record in records if record.buffer is buffer]

    def note_edits(self, among: Iterable[ShardedParameter] | None = None) -> None:
        """Have the next agreement check that no persistent parameter was edited on only some of the ranks."""
        with plain_tensor_ops():
            for record in self.persistent(among):
                if record.param._version != record.version and not record.buffer.replicated:
                    record.version = record.param._version
                    self._ledger.loaded[record.key] = checksum(record.values())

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
        self._kept_in_fp32 = kept_in_fp32(self.module, self.config.dtype, self.config.data_types.keep_in_fp32_modules)
        self._parts = {part for param in self.module.parameters() if is_wrapper(param) for part in parts_of(param)}
        self._coordinator.flush("the packing of new or unfrozen parameters")
        self._coordinator.compare("config and parameters", self._describe(params))
        self._find_experts()
        params = self._take_over(params)
        before = set(self.members)
        with torch.inference_mode(False), torch.no_grad(), self._ledger.rewriting():
            for param in params:
                share_scales(param, self._mesh_of(param).holders)
            if self._shards_weights or self.experts:
                offer_shards(self._ledger)
            if self._shards_weights:
                self._shard(params)
                cut_copies_alike(self._ledger)
            else:
                self._replicate(params)
        for buffer, records in list(self.members.items()):
            if not any(record.buffer is buffer for record in records):
                del self.members[buffer]
        new = {buffer: records for buffer, records in self.members.items() if buffer not in before}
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

    def _describe(self, params: dict[Tensor, str]) -> list[str]:
        """All that decides the layout."""
        config = self.config
        lines = [f"{key} = {getattr(config.zero_config, key)}" for key in _LAYOUT_KEYS]
        lines.append(f"dtypes {config.dtype}, {config.communication_data_type}, {config.data_types.grad_accum_dtype}")
        for param, name in params.items():
            kind = "trainable" if param.requires_grad else "frozen"
            if self._is_outside_optimizer(param):
                kind += ", outside the optimizer"
            lines.append(f"{name}: {tuple(shape_of(param))}, {self._dtype(param)}, {kind}")
        return lines

    def _find_experts(self) -> None:
        found = expert_parameters(self.module).items()
        self.experts = {param: coordinator_for(each.replicas, self._ledger.device).transport for param, each in found}

    def _replicate(self, params: dict[Tensor, str]) -> None:
        """Stages 0 to 2."""
        trained = {param: name for param, name in params.items() if self.trains and param.requires_grad}
        for param in params:
            if param not in trained:
                self._keep_plain(param)
        zero = self.config.zero_config
        limit = min(zero.reduce_bucket_size, zero.allgather_bucket_size or zero.reduce_bucket_size)
        self._make_persistent(trained, limit, self.stage)

    def _shard(self, params: dict[Tensor, str]) -> None:
        """Stage 3."""
        zero = self.config.zero_config
        # Scripted code takes no hooks, so its parameters cannot be gathered for it.
        scripts = [module for module in self.module.modules() if isinstance(module, torch.jit.ScriptModule)]
        scripted = {param for module in scripts for param in module.parameters()}
        small = {}
        for param, name in params.items():
            # An expert that is sharded among no other ranks needs no gather, which would only copy it.
            if param in self.experts and self._mesh_of(param).shard.size == 1 and not self._policy.offload:
                small[param] = name
            elif param in scripted or numel_of(param) <= min(zero.param_persistence_threshold, self._persistent_room):
                self._persistent_room -= numel_of(param)
                small[param] = name
        self._make_persistent(small, zero.reduce_bucket_size, PERSISTENT)

        every_size: dict[Tensor, int] = {param: numel_of(param) for param in plain_parameters(self.module)}
        self._blocks = find_blocks(self.module, every_size, self._block_limit())
        sizes = {param: numel_of(param) for param in params if param not in small}
        if any(map(self._is_outside_optimizer, sizes)):
            refuse_side_optimizers()
        limit = merged_size(zero.reduce_bucket_size, zero.prefetch_bucket_size, zero.max_live_parameters)
        for group in group_by_module(self.module, sizes, limit, self.is_whole):
            members = self._make_buffers({param: params[param] for param in group}, self.stage)
            ParameterGroup(members, self._policy, self._ledger)

    def _block_limit(self) -> int:
        """Collective."""
        if (limit := self.config.zero_config.max_block_parameters) is not None:
            return limit
        memory = min(self._ledger.transport.host.exchange(get_accelerator().total_memory()))
        return block_limit(memory, self.config.dtype or torch.float32)

    def _make_persistent(self, params: dict[Tensor, str], limit: int, stage: Stage) -> None:
        outside = {param for param in params if self._is_outside_optimizer(param)}
        for optimized in (True, False):
            sizes = {param: numel_of(param) for param in params if (param not in outside) == optimized}
            for group in group_by_module(self.module, sizes, limit, lambda _: False):
                names = {param: params[param] for param in group}
                for buffer in self._make_buffers(names, stage if optimized else STAGES[0]):
                    buffer.optimized = optimized

    def _is_outside_optimizer(self, param: Tensor) -> bool:
        return self.trains and param.requires_grad and param not in self._optimized

    def _keep_plain(self, param: Tensor) -> None:
        record = record_of(param)
        [values] = full_values([param])
        values = values.to(self._ledger.device, self._dtype(param))
        transport = self._mesh_of(param).holders
        if record:
            record.forget(values)
        else:
            if transport.size > 1:
                flat = values.contiguous()
                transport.broadcast(flat, 0).wait()
                # Only a dense layout, such as channels-last, is worth keeping, and `empty_like` knows which are.
                values = flat if flat is values else torch.empty_like(values).copy_(flat)
            set_data(param, values)
        plain_replicas[param] = self._coordinator, (self._ledger.register(param), ""), transport

    def _mesh_of(self, param: Tensor) -> Mesh:
        # The ranks of a node may hold different experts, so an expert has no second copy there.
        holders = self.experts.get(param, self._mesh.holders)
        if holders is self._mesh.holders:
            return self._mesh
        return self._expert_meshes.get(holders.group) or Mesh(holders)

    def _dtype(self, param: Tensor) -> torch.dtype:
        if self._seen and not param.requires_grad:  # It is frozen, and was attached after `initialize`.
            return param.dtype
        if param in self._parts:
            return param.dtype
        if param in self._kept_in_fp32:
            return torch.float32
        return self.config.dtype if self.config.dtype and is_castable(param) else param.dtype

    def _make_buffers(self, params: dict[Tensor, str], stage: Stage) -> Members:
        """One buffer for each dtype and mesh, with frozen parameters apart, so that an evaluated copy is cut alike."""
        kinds: dict[tuple[torch.dtype, Mesh, bool, torch.dtype | None], list[Tensor]] = {}
        for param in params:
            kind = (self._dtype(param), self._mesh_of(param), param.requires_grad, self._wire_dtype(param, stage))
            kinds.setdefault(kind, []).append(param)
        offload = self._policy.offload if stage.weights is Placement.SHARDED else None
        members: Members = {}
        zero = self.config.zero_config
        for (dtype, mesh, requires_grad, wire), alike in kinds.items():
            is_trained = self.trains and requires_grad
            values = full_values(alike)
            quantized = zero.zero_quantized_weights or (zero.zero_quantized_nontrainable_weights and not is_trained)
            quantized &= stage.weights is Placement.SHARDED and not wire
            buffer = FlatBuffer([value.numel() for value in values], dtype, mesh, stage, offload, quantized=quantized)
            if wire:
                forms = [form for param in alike if (form := form_of(param))]
                buffer.preparation = Preparation(forms, wire, buffer.layout, buffer.transport)
            buffer.is_frozen = self.trains and not is_trained
            # The ranks agree already on the values of what has a record.
            buffer.fill(values, from_first_rank=not all(map(record_of, alike)))
            members[buffer] = [
                self._move_in(p, params[p], values[index], buffer, index) for index, p in enumerate(alike)
            ]
        self.members |= members
        return members

    def _wire_dtype(self, param: Tensor, stage: Stage) -> torch.dtype | None:
        """Collective. The dtype in which a pass gathers the parameter, if its wrapper prepares that."""
        form = form_of(param)
        mesh = self._mesh_of(param)
        if form is None or stage.weights is not Placement.SHARDED or self._policy.offload or mesh.node:
            return None
        return wire_dtype(form, self._dtype(param), mesh.shard)

    def _move_in(self, param: Tensor, name: str, values: Tensor, buffer: FlatBuffer, index: int) -> ShardedParameter:
        record = record_of(param)
        if record and (record.ledger is not self._ledger or not self._shards_weights):
            record.forget(values)
            record = None
        record = record or ShardedParameter(param, self._ledger, name)
        grad = param.grad
        set_grad(param, None)
        record.describe(values.shape, buffer.dtype)
        record.note_format(values)
        record.place(buffer, index)
        record.retained = False
        if self._shards_weights:
            record.expose()
        if buffer.full is None:
            record.reshard()
        else:
            record.persist()
        record.note_version()
        if grad is not None:
            param.grad = grad.to(self._ledger.device, buffer.dtype)
        return record

    def release_retained(self) -> None:
        """The graphs from before an update are out of date, so no saved-tensor hook needs the old values any more."""
        with plain_tensor_ops():
            for record in [record for record in self.names if record.retained]:
                record.retained = False
                if record.state is State.SHARDED:
                    record.blank()
