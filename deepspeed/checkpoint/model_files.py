"""The `*model_states.pt` files that scripts open by themselves. No load needs them.

They have upstream's names and keys, and the weights are where upstream puts them: under "module", except for a
pipeline's layers and for `MoE`'s experts, which have files of their own. At stage 3 each rank has a file, without
weights.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from deepspeed._comm.experts import ExpertList, stacks
from deepspeed._sharding import record_of, standing_for
from deepspeed._utils.torch_internals import own_storage
from deepspeed._version import __version__
from deepspeed.checkpoint.consolidate import joined_stack
from deepspeed.checkpoint.filesystem import durable_file
from deepspeed.checkpoint.inventory import Inventory
from deepspeed.checkpoint.snapshot import group_names
from deepspeed.checkpoint.team import Team
from deepspeed.checkpoint.training_state import TrainingState
from deepspeed.checkpoint.upstream.names import EXPERT_KEY, expert_file, layer_file, model_file
from deepspeed.checkpoint.values import decode, encode, is_dense, pickled, unpickled


@dataclass
class _Reference:
    """Stands for `ModelFiles.tensors[key]`."""

    key: str


class ModelFiles:
    """This rank's files. It holds views of live state: write them, or `freeze` and copy `tensors`, before training."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.names: list[str] = []
        self._contents: dict[str, Any] | bytes = {}
        self._references: dict[int, tuple[torch.Tensor, _Reference]] = {}
        self._stacks: dict[int, torch.Tensor] = {}  # Each whole stack of experts, by the id of this rank's parameter.

    def join_stacks(self, inventory: Inventory, writes: bool, exclude_frozen: bool) -> None:
        """Collective, below stage 3 and before `gather`. A rank has only a run of each stack of experts."""
        for each in inventory.parameters:
            if each.param in stacks and (each.param.requires_grad or not exclude_frozen):
                own = each.record.values() if each.record else each.param
                self._stacks[id(each.param)] = joined_stack(own.detach(), each, writes)

    def gather(
        self,
        training: TrainingState,
        inventory: Inventory,
        team: Team,
        near: list[int],
        excluded: set[str],
        client_state: Mapping[str, Any],
    ) -> None:
        """near: the data-parallel ranks that write to this one's file system. They write each file once."""
        self._is_sharded = training.config.zero_config.stage == 3
        entries = self._entries(inventory, excluded)
        contents: dict[str, Any] = {}
        experts = {} if self._is_sharded else _take_experts(entries, team.part)
        for name, expert in experts.items():
            holders = set(inventory.holders_of(next(iter(expert))) or near)
            if team.rank == next(rank for rank in near if rank in holders):
                contents[name] = self._referring(expert)
        if self._is_sharded or team.rank == near[0]:
            module = None
            if training.grid.pipe and not (self._is_sharded or experts):
                contents |= self._layers(training.module, has_frozen=not excluded)
            else:
                module = self._referring(entries, getattr(inventory.whole_entries, "_metadata", None))
            name = model_file(team.part, team.replicas.index(team.rank) if self._is_sharded else None)
            contents[name] = {"module": module, **_engine_keys(training, inventory, team), **client_state}
        self._contents = contents
        self._references = {}
        self._stacks = {}
        self.names = list(contents)

    def freeze(self) -> None:
        """Take a copy of all but `tensors`."""
        self._contents = pickled(self._contents)

    def write(self, path_of: Callable[[str], Path]) -> dict[str, int]:
        """Returns the size of each file."""
        contents = unpickled(self._contents) if isinstance(self._contents, bytes) else self._contents
        # torch.save would write the whole flat buffer behind a view.
        tensors = {key: own_storage(tensor) for key, tensor in self.tensors.items()}
        sizes = {}
        for name, content in contents.items():
            weights = content if name.startswith("layer_") else content["module"]
            for key, value in weights.items() if isinstance(weights, dict) else ():
                weights[key] = _replaced(_Reference, lambda reference: tensors[reference.key], value)
            with durable_file(path_of(name)) as file:
                torch.serialization.save(content, file)  # Some clients replace torch.save while they save.
                sizes[name] = file.tell()
        return sizes

    def _layers(self, pipeline: Any, has_frozen: bool) -> dict[str, Any]:
        suffix = pipeline.topology().get_rank_repr(dist.get_rank())
        contents = {}
        for index, layer in enumerate(pipeline.forward_funcs, pipeline.partitions()[pipeline.stage_id]):
            if isinstance(layer, torch.nn.Module):
                inventory = Inventory(layer)
                excluded = set() if has_frozen else inventory.frozen_keys()
                contents[layer_file(index, suffix)] = self._referring(self._entries(inventory, excluded))
        return contents

    def _entries(self, inventory: Inventory, excluded: set[str]) -> dict[str, Any]:
        divided = (each for each in inventory.parameters if each.param in stacks)
        whole = {key: self._stacks.get(id(each.param), each.param) for each in divided for key in each.keys}
        entries = inventory.whole_entries.items()
        return OrderedDict((key, whole.get(key, value)) for key, value in entries if key not in excluded)

    def _referring(self, entries: Mapping[str, Any], metadata: Any = None) -> dict[str, Any]:
        result: Any = OrderedDict((key, _replaced(torch.Tensor, self._refer, value)) for key, value in entries.items())
        if metadata is not None:
            result._metadata = metadata
        return result

    def _refer(self, tensor: torch.Tensor) -> Any:
        record = standing_for(tensor) or record_of(tensor)
        if self._is_sharded and (record or isinstance(tensor, torch.nn.Parameter)):
            return torch.empty(0, dtype=(record or tensor).dtype, device="cpu")
        if not is_dense(tensor):
            return tensor.detach()
        if id(tensor) not in self._references:  # Tied names share one tensor.
            reference = _Reference(f"model/{len(self.tensors)}")
            self._references[id(tensor)] = (tensor, reference)
            self.tensors[reference.key] = (record.values() if record else tensor).detach()
        return self._references[id(tensor)][1]


def _replaced(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """A state dict's entry may be a nest of further ones, as Megatron's are."""
    return function(value) if isinstance(value, kind) else tree_map_only(kind, function, value)


def _take_experts(entries: dict[str, Any], part: int) -> dict[str, dict[str, Any]]:
    """Remove the entries of experts, and return them by file."""
    layers: dict[str, int] = {}
    files: dict[str, dict[str, Any]] = {}
    for key in list(entries):
        if found := re.match(EXPERT_KEY, key):
            layer = layers.setdefault(found[1], len(layers))
            files.setdefault(expert_file(layer, int(found[2]), part), {})[key] = entries.pop(key)
    return files


def _engine_keys(training: TrainingState, inventory: Inventory, team: Team) -> dict[str, Any]:
    shapes = None
    if training.updater and training.config.zero_config.stage:
        everything = inventory.parameters + inventory.unlisted(training.masters, training.sharding.model.names)
        trained = {each.name: torch.Size(each.shape) for each in everything if each.record in training.masters}
        groups = group_names(training.updater, everything)
        shapes = [OrderedDict((name, trained[name]) for name in names if name in trained) for names in groups]
    scheduler = training.scheduler
    lists = (module for module in training.module.modules() if isinstance(module, ExpertList))
    counts = [len(experts) * experts.ep_size for experts in lists]
    return {
        **({"num_experts": counts} if counts else {}),
        "buffer_names": list(inventory.buffers),
        "optimizer": None,
        "param_shapes": shapes,
        "frozen_param_shapes": None,
        "frozen_param_fragments": None,
        "shared_params": {key: each.name for each in inventory.parameters for key in each.keys[1:]},
        "lr_scheduler": scheduler.state_dict() if hasattr(scheduler, "state_dict") else None,
        "data_sampler": None,
        "random_ltd": None,
        **{name: training.counters[name] for name in ("skipped_steps", "global_steps", "global_samples")},
        "dp_world_size": len(team.replicas),
        "mp_world_size": len(team.parts),
        "checkpoint_parallel_dimensions": {"pp_degree": team.stages, "tp_degree": team.width},
        "ds_config": decode(encode(training.client_config)),  # An object in it becomes its text.
        "ds_version": __version__,
    }
