"""Upstream's path for names of `deepspeed._engine.optimizer_wrappers`."""

from deepspeed._engine.optimizer_wrappers import DeepSpeedOptimizer

__all__ = ["DeepSpeedOptimizer"]
