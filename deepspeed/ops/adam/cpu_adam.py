from torch.optim.optimizer import ParamsT

from deepspeed.ops.adam.base import OnePassAdam


class DeepSpeedCPUAdam(OnePassAdam):
    """AdamW, or Adam with `adamw_mode=False`. `fp32_optimizer_states` gives 16-bit parameters fp32 moments."""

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
