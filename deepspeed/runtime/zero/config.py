"""Upstream's path for `deepspeed._config.zero`."""

from deepspeed._config.zero import ZERO_OPTIMIZATION, DeepSpeedZeroConfig, DeepSpeedZeroLeafModuleConfig, ZeroStageEnum
from deepspeed._paths import alias

__all__ = ["DeepSpeedZeroConfig", "DeepSpeedZeroLeafModuleConfig", "ZERO_OPTIMIZATION", "ZeroStageEnum"]

alias(__name__, "deepspeed._config.zero")
