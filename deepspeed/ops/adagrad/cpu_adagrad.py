"""Adagrad."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from deepspeed.ops.optimizer import Group, OnePassOptimizer


class AdagradRule(NamedTuple):
    l2: float
    eps: float
    step_size: float


class DeepSpeedCPUAdagrad(OnePassOptimizer):
    """torch's Adagrad. Its `lr_decay` and `initial_accumulator_value` are read from the groups.

    Args:
        model_params: Parameters, or groups of them.
        lr: The learning rate.
        eps: It is added to the denominator.
        weight_decay: The factor of the L2 penalty.
        amsgrad: True is refused.
        fp32_optimizer_states: Keep the sums of 16-bit parameters in fp32.
    """

    KERNEL = "ds_adagrad"
    STATES = ("sum",)
    ACCEPTS_SPARSE = True

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, dict(lr=lr, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad))
        self.fp32_optimizer_states = fp32_optimizer_states

    def _initial_state(self, group: Group) -> float:
        return group.get("initial_accumulator_value", 0.0)

    def _rule(self, group: Group, step: int) -> AdagradRule:
        step_size = float(group["lr"]) / (1 + (step - 1) * group.get("lr_decay", 0))
        return AdagradRule(l2=float(group["weight_decay"]), eps=float(group["eps"]), step_size=step_size)

    def _update(self, group: Group, step: int, params: list[Tensor], grads: list[Tensor], *states: Any) -> None:
        rule = self._rule(group, step)
        (sums,) = states
        if rule.l2:
            torch._foreach_add_(grads, torch._foreach_mul(params, rule.l2))
        torch._foreach_add_(sums, torch._foreach_mul(grads, grads))
        roots = torch._foreach_sqrt(sums)
        torch._foreach_add_(roots, rule.eps)
        torch._foreach_mul_(grads, rule.step_size)
        torch._foreach_div_(grads, roots)
        torch._foreach_sub_(params, grads)
