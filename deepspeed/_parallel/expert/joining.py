"""Gives a model's experts their process groups. There are three kinds: `MoE`'s, transformers', and marked ones."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed._comm.experts import ExpertGroups, ExpertList, divide, latest_groups, stacks
from deepspeed._comm.grid import Grid
from deepspeed._comm.host import host_group
from deepspeed._config.training import ParsedConfig
from deepspeed._sharding import flush_parameters, record_of
from deepspeed._utils.logging import warn_once

from .stacked import check_divisible, dispatch_of, divide_stacks, stacked_modules


def join_experts(model: nn.Module, grid: Grid, data_first: bool) -> None:
    """Collective if the model has `MoE` layers, or is a stage of a pipeline. Give those layers their groups."""
    lists = [module for module in model.modules() if isinstance(module, ExpertList)]
    made = _make_groups({experts.ep_size for experts in lists}, grid, data_first)
    for experts in lists:
        experts.join(made[experts.ep_size])


def divide_experts(model: nn.Module, config: ParsedConfig, grid: Grid, device: torch.device, optimizer: Any) -> None:
    """Collective. Do all that `initialize` does for experts, ahead of ZeRO."""
    data_first = config.use_data_before_expert_parallelism
    join_experts(model, grid, data_first)
    _divide_stacked(model, config, grid, device, optimizer)
    _join_marked(model, grid, data_first)


def _make_groups(sizes: set[int], grid: Grid, data_first: bool) -> dict[int, ExpertGroups]:
    if grid.pipe:  # Stages with no experts take part in making the others' groups.
        sizes = sizes.union(*host_group().exchange(sizes))
    return {size: divide(grid.replicas, size, data_first) for size in sorted(sizes)}


def _divide_stacked(model: nn.Module, config: ParsedConfig, grid: Grid, device: torch.device, optimizer: Any) -> None:
    section = config.expert_parallel
    modules = [module for _, module in stacked_modules(model)]
    earlier = next(filter(None, map(dispatch_of, modules)), None)
    if earlier and not section.enabled:  # A model that has been divided stays so.
        section = section.model_copy(update={"enabled": True, "autoep_size": earlier.size})
    size = section.autoep_size if section.enabled else 1
    if size > 1 and grid.get_tensor_model_parallel_world_size() > 1:
        raise NotImplementedError("expert_parallel cannot be combined with tensor parallelism; use one of them")
    if grid.replicas.size() % size:
        raise ValueError(
            f"expert_parallel.autoep_size is {size}, which does not divide the {grid.replicas.size()} rank(s) that "
            "have the same layers"
        )
    if section.enabled:
        check_divisible(model, section)
    made = _make_groups({size} if modules and size > 1 else set(), grid, config.use_data_before_expert_parallelism)
    if size > 1 and not made:
        warn_once(
            f"expert_parallel has no effect on this {type(model).__name__}, which has no experts on the interface of "
            "transformers 5 (`use_experts_implementation`). It is sharded as a dense model is"
        )
    if size > 1 and modules:
        flush_parameters(model.parameters())
        for module in modules:
            divide_stacks(module, made[size], device, getattr(optimizer, "state", {}))


def _join_marked(model: nn.Module, grid: Grid, data_first: bool) -> None:
    """A program with an exchange of its own says which parameters are experts' by `allreduce` and `group_name`."""
    lists = [module for module in model.modules() if isinstance(module, ExpertList)]
    inside = {module for experts in lists for module in experts.modules()}
    listed = {param for experts in lists for param in experts.parameters()}
    marked: dict[Tensor, int] = {}
    for path, module in model.named_modules():
        for name, param in () if module in inside else module.named_parameters(path, recurse=False):
            size = _marked_size(name, param)
            if size > 1 and param in listed:
                raise NotImplementedError(f"{name} is an expert's, but lies outside the experts of its MoE as well")
            if size > 1 and param not in stacks and record_of(param):
                raise NotImplementedError(
                    f"{name} is marked as an expert's, but zero.Init has given every rank the first rank's values. "
                    "Build the experts outside zero.Init"
                )
            if size > 1:
                marked[param] = size
    # The program has usually made the groups already, and sends its tokens over those.
    known = {groups.parallel.size(): groups for groups in latest_groups().values() if groups.spans(grid.replicas)}
    known |= _make_groups(set(marked.values()) - known.keys(), grid, data_first)
    for param, size in marked.items():
        stacks[param] = known[size]


def _marked_size(name: str, param: Tensor) -> int:
    """The number of ranks that have different values of the parameter, by its marks."""
    if getattr(param, "allreduce", True):
        return 1
    group = getattr(param, "group_name", None)
    if group is None:  # Without a group, no other ranks are known to have other values.
        return 1
    if not (found := re.fullmatch(r"ep_size_([1-9][0-9]*)", str(group))):
        raise ValueError(f'{name} is marked as an expert\'s, but its group_name is {group!r}, and not like "ep_size_4"')
    return int(found[1])
