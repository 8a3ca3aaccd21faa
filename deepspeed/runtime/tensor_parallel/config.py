"""Upstream's path for `deepspeed._config.tensor_parallel`."""

from deepspeed._config.tensor_parallel import TPConfig
from deepspeed._paths import alias

__all__ = ["TPConfig"]

alias(__name__, "deepspeed._config.tensor_parallel")
