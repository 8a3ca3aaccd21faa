"""Upstream's path for names of `deepspeed._engine.optimizer_wrappers`."""

from deepspeed._engine.optimizer_wrappers import DeepSpeedOptimizer, FP16_Optimizer

__all__ = ["DeepSpeedOptimizer", "FP16_Optimizer"]
