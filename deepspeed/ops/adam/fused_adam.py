from torch.optim.optimizer import ParamsT

from deepspeed.ops.adam.base import OnePassAdam


class FusedAdam(OnePassAdam):
    """AdamW, or Adam with `adam_w_mode=False`. `set_grad_none` is the default of `zero_grad`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        defaults = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, {**defaults, "amsgrad": amsgrad})
        self.adam_w_mode = adam_w_mode
        self.set_grad_none = set_grad_none
