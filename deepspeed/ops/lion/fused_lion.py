"""Lion: steps of a fixed size along the sign of the momentum, with decoupled weight decay."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from deepspeed.ops.optimizer import Group, OnePassOptimizer


class LionRule(NamedTuple):
    decay: float
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    step_size: float


class OnePassLion(OnePassOptimizer):
    KERNEL = "ds_lion"
    STATES = ("exp_avg",)

    def _rule(self, group: Group, step: int) -> LionRule:
        lr = float(group["lr"])
        (beta1, beta2) = map(float, group["betas"])
        return LionRule(1 - lr * float(group["weight_decay"]), beta1, 1 - beta1, beta2, 1 - beta2, lr)

    def _update(self, group: Group, step: int, params: list[Tensor], grads: list[Tensor], *states: Any) -> None:
        rule = self._rule(group, step)
        (momenta,) = states
        moves = torch._foreach_mul(momenta, rule.beta1)
        torch._foreach_add_(moves, torch._foreach_mul(grads, rule.one_minus_beta1))
        torch._foreach_sign_(moves)
        torch._foreach_mul_(moves, rule.step_size)
        torch._foreach_mul_(params, rule.decay)
        torch._foreach_sub_(params, moves)
        torch._foreach_mul_(momenta, rule.beta2)
        torch._foreach_mul_(grads, rule.one_minus_beta2)
        torch._foreach_add_(momenta, grads)


class FusedLion(OnePassLion):
    """Lion, in one pass over each parameter, on a GPU or the CPU.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        betas: The momentum's share in the step's direction, and in the next momentum.
        weight_decay: The factor of the decay, which acts on the weights directly.
        set_grad_none: The default of `zero_grad`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, weight_decay=weight_decay))
        self.set_grad_none = set_grad_none
