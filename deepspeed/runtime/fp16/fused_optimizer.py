"""The optimizer that stage 0 returns in fp16 around one of this package's own."""

from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer


class FP16_Optimizer(DeepSpeedOptimizer):
    pass
