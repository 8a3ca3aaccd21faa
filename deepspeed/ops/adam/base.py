"""The update that DeepSpeedCPUAdam and FusedAdam share; they differ only in their arguments."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepspeed.ops.optimizer import Group, OnePassOptimizer


class AdamRule(NamedTuple):
    l2: float
    decay: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    root_scale: float
    eps: float
    step_size: float


class OnePassAdam(OnePassOptimizer):
    KERNEL = "ds_adam"
    STATES = ("exp_avg", "exp_avg_sq")

    adam_w_mode: bool

    def _is_decoupled(self, group: Group) -> bool:
        # A group taken over from torch's Adam or AdamW says so itself.
        return bool(group.get("decoupled_weight_decay", self.adam_w_mode))

    def _rule(self, group: Group, step: int) -> AdamRule:
        lr = float(group["lr"])
        weight_decay = float(group["weight_decay"])
        beta1, beta2 = map(float, group["betas"])
        decoupled = self._is_decoupled(group)
        corrected = group["bias_correction"]
        return AdamRule(
            l2=0.0 if decoupled else weight_decay,
            decay=1 - lr * weight_decay if decoupled else 1.0,
            one_minus_beta1=1 - beta1,
            beta2=beta2,
            one_minus_beta2=1 - beta2,
            root_scale=1 / math.sqrt(1 - beta2**step) if corrected else 1.0,
            eps=float(group["eps"]),
            step_size=lr / (1 - beta1**step) if corrected else lr,
        )

    def _update(self, group: Group, step: int, params: list[Tensor], grads: list[Tensor], *states: Any) -> None:
        if params[0].is_cuda and group["bias_correction"]:
            self._fused_update(group, step, params, grads, *states)
            return
        # Each operation rounds once. Compound ones may round differently in a tensor's body and in its tail.
        rule = self._rule(group, step)
        (firsts, seconds) = states
        if rule.l2:
            torch._foreach_add_(grads, torch._foreach_mul(params, rule.l2))
        torch._foreach_add_(firsts, torch._foreach_mul(torch._foreach_sub(grads, firsts), rule.one_minus_beta1))
        torch._foreach_mul_(grads, torch._foreach_mul(grads, rule.one_minus_beta2))
        torch._foreach_mul_(seconds, rule.beta2)
        torch._foreach_add_(seconds, grads)
        roots = torch._foreach_sqrt(seconds)
        torch._foreach_mul_(roots, rule.root_scale)
        torch._foreach_add_(roots, rule.eps)
        torch._foreach_mul_(params, rule.decay)
        torch._foreach_sub_(params, torch._foreach_div(torch._foreach_mul(firsts, rule.step_size), roots))

    def _fused_update(self, group: Group, step: int, params: list[Tensor], grads: list[Tensor], *states: Any) -> None:
        fused = torch._fused_adamw_ if self._is_decoupled(group) else torch._fused_adam_
        steps = [torch.full((), step, dtype=torch.float32, device=params[0].device)] * len(params)
        options: dict[str, Any] = {key: float(group[key]) for key in ("lr", "weight_decay", "eps")}
        options["beta1"], options["beta2"] = map(float, group["betas"])
        fused(params, grads, states[0], states[1], [], steps, amsgrad=False, maximize=False, **options)
