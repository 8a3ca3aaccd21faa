"""Lion with the arguments of the CPU optimizers."""

from torch.optim.optimizer import ParamsT

from deepspeed.ops.lion.fused_lion import OnePassLion


class DeepSpeedCPULion(OnePassLion):
    """Lion, in one pass over each parameter. It is the usual choice for an offloaded Lion.

    Args:
        model_params: Parameters, or groups of them.
        lr: The learning rate.
        betas: The momentum's share in the step's direction, and in the next momentum.
        weight_decay: The factor of the decay, which acts on the weights directly.
        fp32_optimizer_states: Keep the momentum of 16-bit parameters in fp32.
    """

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, dict(lr=lr, betas=betas, weight_decay=weight_decay))
        self.fp32_optimizer_states = fp32_optimizer_states
