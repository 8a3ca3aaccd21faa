"""What only stage 3 decides: parameters are sharded too, and gathered unit by unit."""

from typing import Any

import torch
from torch import nn

from deepspeed._comm.grid import neighbours
from deepspeed._comm.transport import Transport
from deepspeed._config.training import DeepSpeedConfig
from deepspeed._utils.leaf_modules import mark_from_config, z3_leaf_module
from deepspeed.accelerator import get_accelerator

from .flat import Placement
from .model import ShardedModel, numel
from .module_hooks import Gate, accept_whole_weights
from .offload import Offload
from .packing import find_blocks, group_by_module
from .residency import Limits, Unit
from .schedule import Schedule, schedule_for
from .slot import slot_of


class Stage3Model(ShardedModel):
    def __init__(self, module: nn.Module, config: DeepSpeedConfig, schedule: Schedule, trains: bool) -> None:
        super().__init__(module, config, schedule, trains)
        zero = config.zero_config
        self._limits = Limits(zero.max_live_parameters, zero.max_reuse_distance, zero.prefetch_bucket_size)
        self.param_offload = Offload.of(config, "offload_param")
        self._persistent_room = zero.model_persistence_threshold
        self.sharded_numel = 0
        self.sharded_dtype: torch.dtype | None = None  # If there is only one.
        self.stays_gathered = False  # The limits let the whole model stay gathered from forward to backward.
        self.may_be_unloaded = True
        self.hooks: list[Any] = []
        self._gates: list[Gate] = []
        self._blocks: set[nn.Module] = set()
        self.node: Transport | None = None  # Among the ranks that share a second copy of the parameters.
        if trains and 1 < zero.zero_hpz_partition_size < schedule.transport.size:
            group = neighbours(zero.zero_hpz_partition_size, "zero_hpz_partition_size", schedule.transport.group)
            self.node = schedule_for(group, schedule.device).transport
        mark_from_config(module, zero.leaf_module)

    def _unit_size(self) -> int:
        """One unit is in use while the next arrives, and a whole number of units fills a bucket."""
        bucket = self.config.zero_config.reduce_bucket_size
        most = min(bucket, self._limits.prefetch, self._limits.live // 2)
        return bucket // -(-bucket // most) if most else 0

    def _block_limit(self) -> int:
        """Collective. Some five buffers of a block's size are alive at once, and the model's state needs room too."""
        if (limit := self.config.zero_config.max_block_parameters) is not None:
            return limit
        memory = min(self.schedule.transport.host.exchange(get_accelerator().total_memory()))
        return memory // 16 // (self.config.dtype or torch.float32).itemsize

    def _is_whole(self, module: nn.Module) -> bool:
        return module in self._blocks or z3_leaf_module(module)

    def _place(self, params: dict[torch.Tensor, str]) -> None:
        zero, small = self.config.zero_config, {}
        # Scripted code takes no hooks, so its parameters cannot be gathered for it.
        scripts = [module for module in self.module.modules() if isinstance(module, torch.jit.ScriptModule)]
        scripted = {param for module in scripts for param in module.parameters()}
        for param, name in params.items():
            if param in scripted or numel(param) <= min(zero.param_persistence_threshold, self._persistent_room):
                self._persistent_room -= numel(param)
                small[param] = name
        self._make_resident(small, zero.reduce_bucket_size, Placement.RESIDENT)
        sizes = {param: numel(param) for param in params if param not in small}
        sizes_of_all: dict[torch.Tensor, int] = {param: numel(param) for param in self.module.parameters()}
        self._blocks = find_blocks(self.module, sizes_of_all, self._block_limit())
        for group in group_by_module(self.module, sizes, self._unit_size(), self._is_whole):
            members = {param: params[param] for param in group}
            Unit(self._make_flats(members, Placement.SHARDED, self.param_offload), self, self._limits)

    def _packed(self) -> None:
        units = {slot.flat.unit for slot in self.names if slot.flat.unit}
        self.sharded_numel = sum(unit.numel for unit in units)
        dtypes = {flat.dtype for unit in units for flat in unit.flats}
        self.sharded_dtype = dtypes.pop() if len(dtypes) == 1 else None
        self.stays_gathered = self.sharded_numel <= min(self._limits.live, self._limits.reuse // 2)
        self.may_be_unloaded = True
        self.attach()

    def attach(self) -> None:
        """Hook every module that has a sharded parameter in it or below it, since any may be called first."""
        self.detach()
        done: dict[nn.Module, tuple[list[Unit], list[Gate]]] = {}

        def visit(module: nn.Module, name: str) -> tuple[list[Unit], list[Gate]]:
            """The units of a subtree, and the gates in it that a gate above could cover."""
            if module not in done:
                done[module] = [], []
                below = [visit(child, f"{name}.{key}") for key, child in module.named_children()]
                external = vars(module).get("_ds_external", ())
                slots = map(slot_of, [*module.parameters(recurse=self._is_whole(module)), *external])
                own = list(dict.fromkeys(s.flat.unit for s in slots if s and s.flat.unit))
                units = list(dict.fromkeys([*own, *(unit for units, _ in below for unit in units)]))
                if units:
                    covers = len(units) == 1 or units == own
                    gates = [gate for _, gates in below for gate in gates] if covers else []
                    self._gates.append(Gate(self, name, units if covers else own, gates))
                    self.hooks += self._gates[-1].attach(module)
                    accept_whole_weights(module)
                    done[module] = units, [*gates, self._gates[-1]]
            return done[module]

        visit(self.module, type(self.module).__name__)

    def detach(self) -> None:
        for hook in self.hooks:
            hook.remove()
        self.hooks, self._gates = [], []

    def interrupted(self) -> None:
        for gate in self._gates:
            gate.unwind()
        self.schedule.abandon()

    def retire(self) -> None:
        super().retire()
        self.detach()
