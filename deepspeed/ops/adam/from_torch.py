"""Steps torch's own Adam and AdamW with the one-pass kernel. The optimizer stays what torch would have made of it."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from deepspeed._utils.torch_internals import note_step_taken, step_is_torchs_own
from deepspeed.ops.adam.base import OnePassAdam
from deepspeed.ops.native import has_kernels
from deepspeed.ops.optimizer import Counters, Group

_Row = tuple[Tensor, Tensor, Tensor | None, dict[str, Any]]  # A parameter, its gradient, 16-bit copy and state.
_KERNEL_DTYPES = {torch.float32, torch.bfloat16, torch.float16}
_NOT_IN_THE_KERNEL = ("amsgrad", "capturable", "differentiable")


def is_plain_adam(optimizer: Any) -> bool:
    """Whether the kernel's rule is exactly this optimizer's. A subclass may compute anything."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or not step_is_torchs_own(optimizer):
        return False
    return not any(group.get(key) for group in optimizer.param_groups for key in _NOT_IN_THE_KERNEL)


def takes_the_kernel(optimizer: Any, grads: Mapping[Tensor, Tensor]) -> bool:
    """Whether the kernel computes what this optimizer's `step` would, and is there for all of these tensors."""
    if not is_plain_adam(optimizer):
        return False
    kinds = {(param.dtype, param.device, grad.dtype, grad.layout) for param, grad in grads.items()}
    return all(
        dtype is torch.float32 and has_kernels(device) and grad_dtype in _KERNEL_DTYPES and layout is torch.strided
        for dtype, device, grad_dtype, layout in kinds
    )


class _View(OnePassAdam):
    """The kernel's driver, working for one step on the groups and moments of one of torch's optimizers."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.adam_w_mode = type(optimizer) is torch.optim.AdamW
        self.defaults = {}

    @torch.no_grad()
    def take_step(
        self, work: list[tuple[Group, list[_Row]]], taken: Iterator[float], grad_factor: float, counters: Counters
    ) -> None:
        """`taken` has the count of steps of each row in turn."""
        plans: list[Any] = []
        for group, rows in work:
            by_step: dict[int, list[Any]] = collections.defaultdict(list)
            for param, grad, weight, state in rows:
                # The driver counts steps in integers, so it gets a copy of the state and leaves torch's counter alone.
                by_step[int(next(taken))] += (param, grad, weight, state["exp_avg"], state["exp_avg_sq"], dict(state))
            plans += self._plans_for({**group, "bias_correction": True}, by_step, counters)
        for plan in plans:
            self._run(plan, -grad_factor if plan.group.get("maximize") else grad_factor)


def kernel_step(
    optimizer: torch.optim.Optimizer,
    grads: Mapping[Tensor, Tensor] | None = None,
    weights: Mapping[Tensor, Tensor] | None = None,
    grad_factor: float = 1.0,
    counters: Counters = None,
) -> None:
    """What `optimizer.step()` does between its hooks. The other arguments are those of `OnePassOptimizer.step`."""
    work: list[tuple[Group, list[_Row]]] = []
    step_counts = []
    for group in optimizer.param_groups:
        rows = []
        for param in group["params"]:
            grad = param.grad if grads is None else grads.get(param)
            if grad is not None:
                state = optimizer.state[param]
                if "step" not in state:
                    _start_state(state, param, group)
                rows.append((param, grad, weights.get(param) if weights else None, state))
                step_counts.append(state["step"])
        work.append((group, rows))
    if step_counts:
        _View(optimizer).take_step(work, iter(_read(step_counts)), grad_factor, counters)
        torch._foreach_add_(step_counts, 1)
    note_step_taken(optimizer)


def _start_state(state: dict[str, Any], param: Tensor, group: dict[str, Any]) -> None:
    """torch's fused implementation, which may take over later, wants its counter on the parameter's device."""
    state["step"] = torch.zeros((), dtype=torch.float32, device=param.device if group.get("fused") else "cpu")
    for key in OnePassAdam.STATES:
        if key not in state:
            state[key] = torch.zeros_like(param)


def _read(counters: list[Tensor]) -> list[float]:
    """With one copy to the host, unless offload has left the counters on several devices."""
    if len({counter.device for counter in counters}) > 1:
        counters = [counter.cpu() for counter in counters]
    return torch.stack(counters).tolist()
