"""Upstream's path for `deepspeed._parallel.expert.experts`."""

from deepspeed._parallel.expert.experts import Experts
from deepspeed._paths import alias

__all__ = ["Experts"]

alias(__name__, "deepspeed._parallel.expert.experts")
