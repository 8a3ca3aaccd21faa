"""Upstream's path for `deepspeed._config.base`."""

from deepspeed._paths import alias

__all__ = []

alias(__name__, "deepspeed._config.base")
