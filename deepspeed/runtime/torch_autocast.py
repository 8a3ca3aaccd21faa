"""Upstream's path for names of `deepspeed._engine.engine`."""

from deepspeed._engine.engine import autocast_if_enabled

__all__ = ["autocast_if_enabled"]
