from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from deepspeed.ops.adam.base import OnePassAdam
from deepspeed.ops.whole import evaluate


class DeepSpeedCPUAdam(OnePassAdam):
    """AdamW or Adam, in one pass over each parameter. It is the usual choice for an offloaded optimizer.

    Args:
        model_params: Parameters, or groups of them.
        lr: The learning rate.
        bias_correction: Correct the moments for their start at zero.
        betas: The decay rates of the two moments.
        eps: It is added to the denominator.
        weight_decay: The factor of the decay.
        amsgrad: True is refused.
        adamw_mode: Decay the weights directly, as AdamW does. If false, the decay is added to the gradient.
        fp32_optimizer_states: Keep the moments of 16-bit parameters in fp32.
    """

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, bias_correction=bias_correction)
        super().__init__(model_params, {**defaults, "amsgrad": amsgrad})
        self.adam_w_mode = adamw_mode
        self.fp32_optimizer_states = fp32_optimizer_states

    def step_subgroup(self, subgroup_id: int, closure: Callable[[], Any] | None = None) -> Any:
        """Update the one parameter that has a gradient.

        Args:
            subgroup_id: The key under which its state is kept.
            closure: It computes the loss again, which is then returned.
        """
        loss = evaluate(closure)
        _, param = self._only_stepped()
        states: Any = self.state
        states[param] = states[subgroup_id]
        try:
            self.update(None, None, 1.0)
        finally:
            del states[param]
        return loss

    @torch.no_grad()
    def rollback_subgroup(self, sub_group_id: int, closure: Callable[[], Any] | None = None) -> Any:
        """Undo the last `step_subgroup`, up to rounding. The parameter must still have that step's gradient.

        Args:
            sub_group_id: The key that the step was given.
            closure: It computes the loss again, which is then returned.
        """
        loss = evaluate(closure)
        group, param = self._only_stepped()
        state: Any = self.state.get(sub_group_id)  # type: ignore[call-overload]
        if not state or state["step"] < 1:
            raise RuntimeError(f"sub-group {sub_group_id} has no step to roll back")
        rule = self._rule(group, state["step"])
        if not (rule.decay and rule.beta2 and rule.one_minus_beta1 < 1):
            raise RuntimeError("a step with a beta of 0, or with a decay of the whole weight, cannot be undone")
        first, second = state["exp_avg"], state["exp_avg_sq"]
        param.add_(rule.step_size * first / (second.sqrt() * rule.root_scale + rule.eps)).div_(rule.decay)
        grad = param.grad.to(first.dtype) + rule.l2 * param
        first.sub_(rule.one_minus_beta1 * grad).div_(1 - rule.one_minus_beta1)
        second.sub_(rule.one_minus_beta2 * grad.square()).div_(rule.beta2).clamp_(min=0)
        state["step"] -= 1
        return loss

    def _only_stepped(self) -> tuple[dict[str, Any], Any]:
        found = [(group, param) for group in self.param_groups for param in group["params"] if param.grad is not None]
        if len(found) != 1:
            raise ValueError(f"a sub-group is one flat parameter, but {len(found)} parameters have a gradient")
        return found[0]
