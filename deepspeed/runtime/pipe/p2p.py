"""Upstream's path for `deepspeed._parallel.pipeline.p2p`."""

from deepspeed._paths import alias

__all__ = []

alias(__name__, "deepspeed._parallel.pipeline.p2p")
