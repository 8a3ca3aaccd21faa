"""Upstream's path for `deepspeed._config.base`."""

from deepspeed._config.base import DeepSpeedConfigModel
from deepspeed._paths import alias

__all__ = ["DeepSpeedConfigModel"]

alias(__name__, "deepspeed._config.base")
