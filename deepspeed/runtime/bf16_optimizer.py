"""The optimizer that stage 0 returns in bf16."""

from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer


class BF16_Optimizer(DeepSpeedOptimizer):
    pass
