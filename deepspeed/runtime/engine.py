"""Upstream's path for `deepspeed._engine.engine`."""

from deepspeed._engine.engine import (
    DeepSpeedEngine,
    DeepSpeedOptimizerCallable,
    DeepSpeedSchedulerCallable,
    MoE,
    autocast_if_enabled,
)
from deepspeed._paths import alias

__all__ = ["DeepSpeedEngine", "DeepSpeedOptimizerCallable", "DeepSpeedSchedulerCallable", "MoE", "autocast_if_enabled"]

alias(__name__, "deepspeed._engine.engine")
