"""Helpers that sort parameters into experts' and others. The engine accepts optimizer groups that mix the two."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from deepspeed._sharding import runs, shape_of

from .layer import MoE

ParamGroup = dict[str, Any]


def has_moe_layers(m: nn.Module) -> tuple[bool, int]:
    """Whether the model has a MoE layer, and the number of experts in the first.

    Args:
        m: The model.
    """
    return next(((True, layer.num_experts) for layer in m.modules() if isinstance(layer, MoE)), (False, 0))


def is_moe_param(param: Tensor) -> bool:
    """Whether a parameter belongs to an expert.

    Args:
        param: Any parameter.
    """
    return not getattr(param, "allreduce", True)


def is_moe_param_group(param_group: ParamGroup) -> bool:
    """Whether an optimizer's group is one that these helpers made for experts.

    Args:
        param_group: One of its `param_groups`.
    """
    return param_group.get("moe", False)


def split_params_into_shared_and_expert_params(params: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Two lists: the parameters that all ranks have, and those of experts.

    Args:
        params: Any parameters.
    """
    listed = list(params)
    return [param for param in listed if not is_moe_param(param)], list(filter(is_moe_param, listed))


def split_params_grads_into_shared_and_expert_params(group: Iterable[Tensor]) -> tuple[list[Tensor], ...]:
    """Two lists: the `.grad` of shared parameters, and that of experts.

    Args:
        group: Any parameters. Those with no gradient are left out.
    """
    kinds = split_params_into_shared_and_expert_params(group)
    return tuple([param.grad for param in params if param.grad is not None] for params in kinds)


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: ParamGroup | Sequence[ParamGroup], max_group_size: float | None = math.inf
) -> list[ParamGroup]:
    """The groups without their experts' parameters, followed by groups of those, with the same options.

    Args:
        param_groups: An optimizer's group, or several. They are changed in place.
        max_group_size: The most elements in a group of experts. By default no group is cut: the number of groups would
            then depend on `ep_size`, and with it the state of a learning-rate schedule. A checkpoint whose groups were
            cut, as upstream's are, loads all the same.
    """
    given = [param_groups] if isinstance(param_groups, dict) else list(param_groups)
    if not all(isinstance(group, dict) and "params" in group for group in given):
        raise ValueError('param_groups must be a dict with the key "params", or a list of such dicts')
    limit: Any = max_group_size or math.inf
    added: list[ParamGroup] = []
    for group in given:
        group["params"], experts = split_params_into_shared_and_expert_params(group["params"])
        for name in dict.fromkeys(vars(param)["group_name"] for param in experts):
            sizes = [(param, shape_of(param).numel()) for param in experts if vars(param)["group_name"] == name]
            added += [{**group, "name": name, "moe": True, "params": run} for run in runs(sizes, limit)]
    if isinstance(param_groups, list):  # Callers count on a list being changed in place.
        param_groups += added
        return param_groups
    return given + added


def configure_moe_param_groups(model_parameters: Iterable[Any]) -> list[ParamGroup]:
    """Make optimizer groups with the experts apart. Groups that have been split already are left as they are.

    Args:
        model_parameters: Parameters, or an optimizer's groups.
    """
    given = list(model_parameters)
    if all(isinstance(each, Tensor) for each in given):
        given = [{"params": given, "name": "dense-params"}]
    done = any(isinstance(group, dict) and "moe" in group for group in given)
    return given if done else split_params_into_different_moe_groups_for_optimizer(given)
