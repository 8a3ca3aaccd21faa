"""The state dict of a module whose stack of experts is divided. It lists, and takes, the experts of all ranks."""

from typing import Any

from torch import Tensor, nn

from deepspeed._comm.experts import stacks
from deepspeed._sharding import AllExperts, load_unsharded_experts, original_of, shape_of


def list_all_experts(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A hook of `state_dict`. With `keep_vars`, an entry stays the parameter, and so has this rank's experts alone."""
    for name, param in module.named_parameters(recurse=False):
        if original_of(param) in stacks and state.get(prefix + name, param) is not param:
            state[prefix + name] = AllExperts.of(original_of(param))


def take_own_experts(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    """A hook of `load_state_dict`, which then accepts all experts as well as this rank's."""
    for name, param in module.named_parameters(recurse=False):
        values = state.get(prefix + name)
        if param not in stacks or not isinstance(values, Tensor):
            continue
        if metadata.get("assign_to_params_buffers"):
            raise RuntimeError(
                f"{prefix}{name} is divided among ranks, so load_state_dict cannot replace it (assign=True)"
            )
        group = stacks[param].parallel
        own, *rest = shape_of(param)
        if isinstance(values, AllExperts) and values.param is param:
            values = param
        if values.shape == (own * group.size(), *rest):
            values = values.narrow(0, own * group.rank(), own)
        if values is not param and load_unsharded_experts(param, values):
            values = param  # This leaves torch a copy that does nothing.
        state[prefix + name] = values
