from torch.optim.optimizer import ParamsT

from deepspeed.ops.adam.base import OnePassAdam


class FusedAdam(OnePassAdam):
    """AdamW or Adam, in one pass over each parameter, on a GPU or the CPU.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        bias_correction: Correct the moments for their start at zero.
        betas: The decay rates of the two moments.
        eps: It is added to the denominator.
        adam_w_mode: Decay the weights directly, as AdamW does. If false, the decay is added to the gradient.
        weight_decay: The factor of the decay.
        amsgrad: True is refused.
        set_grad_none: The default of `zero_grad`.
    """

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
