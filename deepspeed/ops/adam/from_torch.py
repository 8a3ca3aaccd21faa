"""Steps torch's own Adam and AdamW with the one-pass kernel. The optimizer stays what torch would have made of it."""

import collections
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from deepspeed._utils.torch_internals import note_step_taken, step_is_torchs_own
from deepspeed.ops.adam.base import OnePassAdam
from deepspeed.ops.native import has_kernels

_KERNEL_DTYPES = {torch.float32, torch.bfloat16, torch.float16}
_NOT_IN_THE_KERNEL = ("amsgrad", "capturable", "differentiable")


def takes_the_kernel(optimizer: Any, grads: Mapping[Tensor, Tensor]) -> bool:
    """Whether the kernel computes exactly what this optimizer's `step` would. A subclass may compute anything."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or not step_is_torchs_own(optimizer):
        return False
    if any(group.get(key) for group in optimizer.param_groups for key in _NOT_IN_THE_KERNEL):
        return False
    kinds = {(param.dtype, param.device, grad.dtype, grad.layout) for param, grad in grads.items()}
    return all(
        dtype is torch.float32 and has_kernels(device) and grad_dtype in _KERNEL_DTYPES and layout is torch.strided
        for dtype, device, grad_dtype, layout in kinds
    )


class _View(OnePassAdam):
    """torch's groups and moments as the kernel's driver wants them, for one step. It counts steps in integers."""

    def __init__(self, optimizer: torch.optim.Optimizer, states: dict[Tensor, dict[str, Any]]) -> None:
        self.adam_w_mode = type(optimizer) is torch.optim.AdamW
        self.defaults = {}
        self.param_groups = [{**group, "bias_correction": True} for group in optimizer.param_groups]
        self.state = collections.defaultdict(dict, states)


def kernel_step(
    optimizer: torch.optim.Optimizer,
    grads: Mapping[Tensor, Tensor] | None = None,
    weights: Mapping[Tensor, Tensor] | None = None,
    grad_factor: float = 1.0,
) -> None:
    """What `optimizer.step()` does between its hooks. The other arguments are those of `OnePassOptimizer.step`."""
    params: list[Tensor] = []
    states: list[dict[str, Any]] = []
    for group in optimizer.param_groups:
        for param in group["params"]:
            has_gradient = param.grad is not None if grads is None else param in grads
            if has_gradient:
                state = optimizer.state[param]
                if not state:
                    _start_state(state, param, group)
                params.append(param)
                states.append(state)
    if params:
        counters = [state["step"] for state in states]
        taken = _read(counters)
        in_integers = [{**state, "step": int(count)} for state, count in zip(states, taken, strict=True)]
        _View(optimizer, dict(zip(params, in_integers, strict=True))).update(grads, weights, grad_factor)
        torch._foreach_add_(counters, 1)
    note_step_taken(optimizer)


def _start_state(state: dict[str, Any], param: Tensor, group: dict[str, Any]) -> None:
    """torch's fused implementation, which may take over later, wants its counter on the parameter's device."""
    state["step"] = torch.zeros((), dtype=torch.float32, device=param.device if group.get("fused") else "cpu")
    for key in OnePassAdam.STATES:
        state[key] = torch.zeros_like(param)


def _read(counters: list[Tensor]) -> list[float]:
    """With one copy to the host, unless offload has left the counters on several devices."""
    if len({counter.device for counter in counters}) > 1:
        counters = [counter.cpu() for counter in counters]
    return torch.stack(counters).tolist()
