"""Upstream's path for `deepspeed._engine.hybrid_engine`."""

from deepspeed._engine.hybrid_engine import DeepSpeedHybridEngine
from deepspeed._paths import alias

__all__ = ["DeepSpeedHybridEngine"]

alias(__name__, "deepspeed._engine.hybrid_engine")
