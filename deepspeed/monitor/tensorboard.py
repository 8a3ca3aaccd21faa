"""Upstream's path for `deepspeed._monitor.tensorboard`."""

from deepspeed._monitor.tensorboard import TensorBoardMonitor
from deepspeed._paths import alias

__all__ = ["TensorBoardMonitor"]

alias(__name__, "deepspeed._monitor.tensorboard")
