"""Upstream's path for `deepspeed._engine.dataloader`."""

from deepspeed._engine.dataloader import DeepSpeedDataLoader, RepeatingLoader
from deepspeed._paths import alias

__all__ = ["DeepSpeedDataLoader", "RepeatingLoader"]

alias(__name__, "deepspeed._engine.dataloader")
