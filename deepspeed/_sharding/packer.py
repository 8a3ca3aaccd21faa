"""Moves a model's parameters into flat buffers and parameter groups. packing.py decides which go together."""

from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed._comm.experts import expert_parameters
from deepspeed._comm.transport import Transport
from deepspeed._config.training import DeepSpeedConfig
from deepspeed._utils.fp32_names import is_castable, kept_in_fp32
from deepspeed._utils.leaf_modules import z3_leaf_module
from deepspeed._utils.torch_internals import set_data, set_grad
from deepspeed._utils.wrappers import is_wrapper, parts_of, plain_parameters
from deepspeed.accelerator import get_accelerator

from .axes import make_expert_meshes
from .bitsandbytes import share_scales
from .buffer import FlatBuffer
from .coordinator import Coordinator, coordinator_for
from .copies import cut_copies_alike, originals_of
from .fp32_layers import cast_around
from .group import ParameterGroup, Policy
from .habits import check_side_optimizers
from .lone_reads import offer_shards
from .mesh import PERSISTENT, STAGES, Mesh, Placement, Stage
from .packing import block_limit, find_blocks, group_by_module, merged_size
from .parameter import (
    ShardedParameter,
    full_values,
    numel_of,
    record_of,
    shape_of,
)
from .prepared import Preparation, wire_dtype
from .subclasses import form_of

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


def came_late(param: Tensor) -> bool:
    """Whether a frozen parameter that has no record was made after `initialize`, and so may differ between ranks."""
    return param not in plain_replicas or plain_replicas[param][1][0] < 0


class _Kind(NamedTuple):
    """What the members of a flat buffer have in common."""

    dtype: torch.dtype
    mesh: Mesh
    requires_grad: bool  # A copy in an engine that only evaluates takes the original's, so that they are cut alike.
    may_round: bool  # The config asks for quantized gathers, of these or of other weights.
    wire: torch.dtype | None  # The dtype in which their wrappers have them gathered.


class Packer:
    """Trained parameters go into flat buffers at every stage, and frozen ones only at stage 3.

    One that needs gradients but is outside the optimizer is replicated, so that its mean gradient goes back to `.grad`.
    """

    def __init__(
        self, module: nn.Module, config: DeepSpeedConfig, coordinator: Coordinator, mesh: Mesh, policy: Policy
    ) -> None:
        self.experts: dict[Tensor, Transport] = {}  # The parameters that only some of the ranks have.
        self._module = module
        self._config = config
        self._stage = STAGES[config.zero_config.stage]
        self._coordinator = coordinator
        self._ledger = coordinator.ledger
        self._mesh = mesh
        self._expert_meshes = make_expert_meshes(mesh)
        self._policy = policy
        self._shards_weights = self._stage.weights is Placement.SHARDED
        self._persistent_room = config.zero_config.model_persistence_threshold
        self._blocks: set[nn.Module] = set()
        self._is_first = True
        # The rest holds for one packing.
        self._trains = False
        self._optimized: Container[Tensor] = ()
        self._kept_in_fp32: set[Tensor] = set()
        self._parts: set[Tensor] = set()  # Those of frozen wrappers, which alone know what dtype they need.
        self._originals: dict[
            Tensor, Tensor
        ] = {}  # If the model is a copy that only evaluates, the other's parameters.
        self._placed: Members = {}
        if self._shards_weights:
            self._ledger.packed.append(self._ledger.register(module))

    def begin(self, params: dict[Tensor, str], trains: bool, optimized: Container[Tensor]) -> None:
        """Collective. Check that all ranks are about to pack the same. `optimized` has the optimizer's parameters."""
        module = self._module
        self._trains = trains
        self._optimized = optimized
        self._kept_in_fp32 = kept_in_fp32(module, self._config.dtype, self._config.data_types.keep_in_fp32_modules)
        cast_around(module, self._kept_in_fp32)
        self._parts = {part for param in module.parameters() if is_wrapper(param) for part in parts_of(param)}
        self._coordinator.flush("the packing of new or unfrozen parameters")
        self._coordinator.compare("config and parameters", self._describe(params))
        self._find_experts()
        if self._shards_weights and not trains:
            self._originals = originals_of(module, self._ledger)
        if any(map(self._is_outside_optimizer, params)):
            check_side_optimizers()

    def place(self, params: dict[Tensor, str]) -> Members:
        """Collective, after `begin`. Return the new buffers."""
        with torch.inference_mode(False), torch.no_grad(), self._ledger.rewriting():
            for param in params:
                share_scales(param, self.mesh_of(param).holders)
            if self._shards_weights or self.experts:
                offer_shards(self._ledger)
            if self._shards_weights:
                self._shard(params)
                cut_copies_alike(self._ledger)
            else:
                self._replicate(params)
        self._is_first = False
        self._originals = {}
        placed = self._placed
        self._placed = {}
        return placed

    def is_whole(self, module: nn.Module) -> bool:
        """Whether the module is gathered as one, with all that is in it."""
        return module in self._blocks or z3_leaf_module(module)

    def _describe(self, params: dict[Tensor, str]) -> list[str]:
        """All that decides the layout."""
        config = self._config
        lines = [f"{key} = {getattr(config.zero_config, key)}" for key in _LAYOUT_KEYS]
        lines.append(f"dtypes {config.dtype}, {config.communication_data_type}, {config.data_types.grad_accum_dtype}")
        for param, name in params.items():
            kind = "trainable" if param.requires_grad else "frozen"
            if self._is_outside_optimizer(param):
                kind += ", outside the optimizer"
            lines.append(f"{name}: {tuple(shape_of(param))}, {self._dtype(param)}, {kind}")
        return lines

    def _find_experts(self) -> None:
        found = expert_parameters(self._module).items()
        self.experts = {param: coordinator_for(each.replicas, self._ledger.device).transport for param, each in found}

    def _replicate(self, params: dict[Tensor, str]) -> None:
        """Stages 0 to 2."""
        trained = {param: name for param, name in params.items() if self._trains and param.requires_grad}
        for param in params:
            if param not in trained:
                self._keep_plain(param)
        zero = self._config.zero_config
        limit = min(zero.reduce_bucket_size, zero.allgather_bucket_size or zero.reduce_bucket_size)
        self._make_persistent(trained, limit, self._stage)

    def _shard(self, params: dict[Tensor, str]) -> None:
        """Stage 3."""
        zero = self._config.zero_config
        # Scripted code takes no hooks, so its parameters cannot be gathered for it.
        scripts = [module for module in self._module.modules() if isinstance(module, torch.jit.ScriptModule)]
        scripted = {param for module in scripts for param in module.parameters()}
        small = {}
        for param, name in params.items():
            # An expert that is sharded among no other ranks needs no gather, which would only copy it.
            if param in self.experts and self.mesh_of(param).shard.size == 1 and not self._policy.offload:
                small[param] = name
            elif param in scripted or numel_of(param) <= min(zero.param_persistence_threshold, self._persistent_room):
                self._persistent_room -= numel_of(param)
                small[param] = name
        self._make_persistent(small, zero.reduce_bucket_size, PERSISTENT)

        every_size: dict[Tensor, int] = {param: numel_of(param) for param in plain_parameters(self._module)}
        self._blocks = find_blocks(self._module, every_size, self._block_limit())
        sizes = {param: numel_of(param) for param in params if param not in small}
        limit = merged_size(zero.reduce_bucket_size, zero.prefetch_bucket_size, zero.max_live_parameters)
        for group in group_by_module(self._module, sizes, limit, self.is_whole):
            members = self._make_buffers({param: params[param] for param in group}, self._stage)
            ParameterGroup(members, self._policy, self._ledger)

    def _block_limit(self) -> int:
        """Collective."""
        if (limit := self._config.zero_config.max_block_parameters) is not None:
            return limit
        memory = min(self._ledger.transport.host.exchange(get_accelerator().total_memory()))
        return block_limit(memory, self._config.dtype or torch.float32)

    def _make_persistent(self, params: dict[Tensor, str], limit: int, stage: Stage) -> None:
        outside = {param for param in params if self._is_outside_optimizer(param)}
        for optimized in (True, False):
            sizes = {param: numel_of(param) for param in params if (param not in outside) == optimized}
            for group in group_by_module(self._module, sizes, limit, lambda _: False):
                names = {param: params[param] for param in group}
                for buffer in self._make_buffers(names, stage if optimized else STAGES[0]):
                    buffer.optimized = optimized

    def _is_outside_optimizer(self, param: Tensor) -> bool:
        return self._trains and param.requires_grad and param not in self._optimized

    def _keep_plain(self, param: Tensor) -> None:
        record = record_of(param)
        [values] = full_values([param])
        values = values.to(self._ledger.device, self._dtype(param))
        transport = self.mesh_of(param).holders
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

    def mesh_of(self, param: Tensor) -> Mesh:
        # The ranks of a node may hold different experts, so an expert has no second copy there.
        holders = self.experts.get(param, self._mesh.holders)
        if holders is self._mesh.holders:
            return self._mesh
        return self._expert_meshes.get(holders.group) or Mesh(holders)

    def _dtype(self, param: Tensor) -> torch.dtype:
        # What is attached after `initialize` and is not trained may be an average, which needs its precision.
        if not self._is_first and (not param.requires_grad or self._is_outside_optimizer(param)):
            return param.dtype
        if param in self._parts:
            return param.dtype
        if param in self._kept_in_fp32:
            return torch.float32
        return self._config.dtype if self._config.dtype and is_castable(param) else param.dtype

    def _make_buffers(self, params: dict[Tensor, str], stage: Stage) -> Members:
        kinds: dict[_Kind, list[Tensor]] = {}
        for param in params:
            kinds.setdefault(self._kind(param, stage), []).append(param)
        offload = self._policy.offload if stage.weights is Placement.SHARDED else None
        members: Members = {}
        zero = self._config.zero_config
        for (dtype, mesh, requires_grad, may_round, wire), alike in kinds.items():
            is_trained = self._trains and requires_grad
            in_blocks = may_round or zero.zero_quantized_gradients
            values = full_values(alike)
            buffer = FlatBuffer([value.numel() for value in values], dtype, mesh, stage, offload, in_blocks=in_blocks)
            if wire:
                forms = [form for param in alike if (form := form_of(param))]
                buffer.preparation = Preparation(forms, wire, buffer.layout, buffer.transport)
            buffer.is_frozen = self._trains and not is_trained
            # The ranks agree already on the values of what has a record.
            buffer.fill(values, from_first_rank=not all(map(record_of, alike)))
            if may_round and (zero.zero_quantized_weights or not is_trained):
                buffer.quantize_gathers()
            members[buffer] = [
                self._move_in(p, params[p], values[index], buffer, index) for index, p in enumerate(alike)
            ]
        self._placed |= members
        return members

    def _kind(self, param: Tensor, stage: Stage) -> _Kind:
        zero = self._config.zero_config
        may_round = zero.zero_quantized_weights or zero.zero_quantized_nontrainable_weights
        # Packed bits may lie in a float tensor, and what is kept in fp32 needs its precision.
        is_exact = not is_castable(param) or param in self._parts or param in self._kept_in_fp32
        wire = self._wire_dtype(param, stage)
        may_round = may_round and stage.weights is Placement.SHARDED and not is_exact and not wire
        requires_grad = self._originals.get(param, param).requires_grad
        return _Kind(self._dtype(param), self.mesh_of(param), requires_grad, may_round, wire)

    def _wire_dtype(self, param: Tensor, stage: Stage) -> torch.dtype | None:
        """Collective. The dtype in which a pass gathers the parameter, if its wrapper prepares that."""
        form = form_of(param)
        mesh = self.mesh_of(param)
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
