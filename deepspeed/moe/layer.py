"""Upstream's path for `deepspeed._parallel.expert.layer`."""

from deepspeed._parallel.expert.layer import MoE
from deepspeed._paths import alias

__all__ = ["MoE"]

alias(__name__, "deepspeed._parallel.expert.layer")
