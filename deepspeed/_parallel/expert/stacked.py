"""Divides the experts of transformers' models, whose weights are stacked along their first dimension.

Such a module takes the tokens, each token's experts, and its weights for them. It keeps its class and the names of its
parameters, and each rank keeps a run of the stack. Eight experts at `autoep_size` 2:

    expert    0 1 2 3 4 5 6 7
    rank      0 0 0 0 1 1 1 1

The model's own router runs before the module, and the module's own forward between the two exchanges.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from deepspeed._comm import collectives as comm
from deepspeed._comm.experts import ExpertGroups, mark_as_expert, stacks
from deepspeed._comm.splits import Split, splits
from deepspeed._comm.transport import as_bytes
from deepspeed._config.expert_parallel import ExpertParallelConfig
from deepspeed._config.training import DeepSpeedConfigError
from deepspeed._sharding import made_plain, record_of, shape_of
from deepspeed._utils.logging import warn_once
from deepspeed._utils.slices import divide
from deepspeed._utils.torch_internals import hook_entry, set_data, without_dynamo

from .exchange import Exchange
from .routes import Routes
from .whole import list_all_experts, take_own_experts

# Each key of the section that describes the router, and the names under which a model's config may have it.
_ROUTER_KEYS = {
    "top_k": ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts"),
    "route_norm": ("norm_topk_prob",),
    "route_scale": ("routed_scaling_factor",),
    "routed_scaling_factor": ("routed_scaling_factor",),
    "num_expert_groups": ("n_group",),
    "num_limited_groups": ("topk_group",),
    "score_func": ("scoring_func",),
}


class Dispatch:
    """Takes the place of a module's `forward`.

    Attributes:
        names: Those of the module's parameters that are stacks.
        size: The number of ranks among which they are divided.
        position: This rank's place among those. A pickle keeps it, so that the experts are never taken for others.
    """

    def __init__(self, module: Any, names: list[str], groups: ExpertGroups) -> None:
        self.names = names
        self.groups: ExpertGroups | None = groups
        self.size = groups.parallel.size()
        self.position = groups.parallel.rank()
        self._module = module
        self._earlier: Callable[..., Tensor] | None = vars(module).get("forward")

    @without_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs:
            args = inspect.signature(type(self._module).forward).bind(None, *args, **kwargs).args[1:]
        tokens, choices, weights = args
        needs_gradients = tokens.requires_grad or weights.requires_grad
        routes = Routes(choices, self._module.num_experts, lambda counts: self._exchange(counts, needs_gradients))
        rows, weights = routes.send(tokens, weights)
        return routes.bring_back(self._run_experts(rows, weights, routes.exchange.arriving))

    def _exchange(self, counts: Tensor, needs_gradients: bool) -> Exchange:
        if self.groups is None:
            raise RuntimeError("this rank has only some of this model's experts; call deepspeed.initialize() first")
        return Exchange(counts, needs_gradients, self.groups.parallel)

    def _run_experts(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Call the module as if it had only this rank's experts, and each row were a token that chose one of them."""
        module = self._module
        length = len(rows)
        ranks, own = counts.shape
        if length:
            experts = torch.arange(own, device=rows.device).repeat(ranks)
            experts = experts.repeat_interleave(counts.flatten(), output_size=length)
        else:
            # A row of padding keeps this rank's exchanges and weights in the graph, where the other ranks have theirs.
            rows = F.pad(rows, (0, 0, 0, 1))
            weights = F.pad(weights, (0, 1))
            experts = counts.new_zeros(1)
        arguments = rows, experts.unsqueeze(1), weights.unsqueeze(1)
        module.num_experts = own
        try:
            results = self._earlier(*arguments) if self._earlier else type(module).forward(module, *arguments)
        finally:
            module.num_experts = ranks * own
        return results if length else results[:0]


def dispatch_of(module: nn.Module) -> Dispatch | None:
    """What runs the module's experts, if they have been divided."""
    return vars(module).get("_ds_dispatch")


def stacked_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that are on transformers' interface for experts, whose decorator gives them these attributes."""
    for path, module in model.named_modules():
        if hasattr(type(module), "_apply_gate") and {"is_transposed", "num_experts"} <= vars(module).keys():
            yield path, module


def check_divisible(model: nn.Module, section: ExpertParallelConfig) -> None:
    """Refuse what cannot work, before anything is changed."""
    size = section.autoep_size
    wrapped = {module._modules.get("base_layer") for module in model.modules()}
    for path, module in stacked_modules(model):
        count = vars(module)["num_experts"]
        dispatch = dispatch_of(module)
        if dispatch and dispatch.size != size:
            raise DeepSpeedConfigError(
                f"expert_parallel.autoep_size is {size}, but {path} is divided {dispatch.size} ways"
            )
        if count % size:
            raise DeepSpeedConfigError(
                f"expert_parallel.autoep_size is {size}, which does not divide the {count} experts of {path}"
            )
        if module in wrapped:
            raise NotImplementedError(
                f"{path} has an adapter, which expert_parallel cannot divide. Adapt only layers outside the routed "
                "experts, such as attention's, or switch expert_parallel off"
            )
        for name, buffer in module.named_buffers(path):
            if buffer.shape[:1] == (count,):
                raise NotImplementedError(f"{name} is a buffer of the experts, which expert_parallel cannot divide")
        _check_router(vars(module).get("config"), section)


def _check_router(config: Any, section: ExpertParallelConfig) -> None:
    for key, names in _ROUTER_KEYS.items():
        asked = getattr(section, key)
        if asked == type(section).model_fields[key].default:
            continue
        name = next((name for name in names if getattr(config, name, None) is not None), None)
        if name is None:
            warn_once(
                f"expert_parallel.{key} has no effect: the model's own router runs, and its config has no such key"
            )
        elif getattr(config, name) != asked:
            raise DeepSpeedConfigError(
                f"expert_parallel.{key} is {asked!r}, but the model's {name} is {getattr(config, name)!r}. The model's "
                "own router runs, so change the model's config, or leave this key out"
            )


def divide_stacks(module: nn.Module, groups: ExpertGroups, device: torch.device, states: Any) -> None:
    """Collective, after a flush. Leave each rank its run of the first rank's experts.

    Parameters stay the same objects, so an optimizer that was made earlier still fits. `states` is that optimizer's.
    """
    count = vars(module)["num_experts"]
    group = groups.parallel
    split = Split(group, 0, [[span] for span in divide(count, group.size())])
    dispatch = dispatch_of(module)
    if dispatch is None:
        stacked = {name: param for name, param in module.named_parameters() if _is_stack(param, count)}
        for param in stacked.values():
            _cut(param, split, groups, device, states.get(param, {}))
        dispatch = Dispatch(module, list(stacked), groups)
        vars(module).update(forward=dispatch, _ds_dispatch=dispatch)
        for owner in {module.get_submodule(name.rpartition(".")[0]) for name in stacked}:
            owner.register_state_dict_post_hook(list_all_experts)
            entries, key = hook_entry(owner.register_load_state_dict_pre_hook(take_own_experts))
            entries.move_to_end(key, last=False)  # type: ignore[attr-defined]  # Ahead of ZeRO's, which shards them.
    elif dispatch.position != group.rank():
        raise ValueError(
            f"this model has the experts of rank {dispatch.position} of a group, and is now on its rank "
            f"{group.rank()}. To move experts between ranks, save and load a checkpoint"
        )
    dispatch.groups = groups
    for param in map(module.get_parameter, dispatch.names):
        mark_as_expert(param, group.size())
        stacks[param] = groups
        splits[param] = split  # Optimizers that need whole tensors join them by this.


def _is_stack(param: Tensor, count: int) -> bool:
    """Any other parameter of the module, such as the weight of a norm, serves all experts and stays a dense one."""
    shape = shape_of(param)
    return len(shape) > 1 and shape[0] == count


@torch.no_grad()
def _cut(param: Tensor, split: Split, groups: ExpertGroups, device: torch.device, state: dict[str, Any]) -> None:
    """What `zero.Init` had sharded among all ranks is sharded anew among the replicas, one parameter at a time."""
    ranks_agree = record_of(param) is not None
    with made_plain(param, groups.replicas, device):
        whole = param.data
        own = split.take(whole) if ranks_agree or whole.is_meta else _from_first_rank(whole, split, device)
        state |= {key: split.take(each) for key, each in state.items() if getattr(each, "shape", None) == whole.shape}
        grad = param.grad
        param.grad = None
        set_data(param, own)
        param.grad = None if grad is None else split.take(grad)


def _from_first_rank(whole: Tensor, split: Split, device: torch.device) -> Tensor:
    """Collective. This rank's run of the first rank's values. No other rank reads its own, which may be on a disk."""
    group = split.group
    own = whole.new_empty(len(whole) // group.size(), *whole.shape[1:], device=device)
    runs = None
    if group.rank() == 0:
        runs = [as_bytes(run) for run in whole.to(device).contiguous().chunk(group.size())]
    comm.scatter(as_bytes(own), runs, dist.get_global_rank(group, 0), group)
    return own.to(whole.device)
