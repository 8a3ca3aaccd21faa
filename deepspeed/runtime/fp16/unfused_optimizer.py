"""The optimizer that stage 0 returns in fp16 around any other."""

from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer


class FP16_UnfusedOptimizer(DeepSpeedOptimizer):
    pass
