"""Upstream's path for `deepspeed._monitor.wandb`."""

from deepspeed._monitor.wandb import WandbMonitor
from deepspeed._paths import alias

__all__ = ["WandbMonitor"]

alias(__name__, "deepspeed._monitor.wandb")
