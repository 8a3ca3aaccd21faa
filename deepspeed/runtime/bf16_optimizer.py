"""Upstream's path for names of `deepspeed._engine.optimizer_wrappers`."""

from deepspeed._engine.optimizer_wrappers import BF16_Optimizer

__all__ = ["BF16_Optimizer"]
