"""Upstream's path for `deepspeed._parallel.expert.sharded_moe`."""

from deepspeed._parallel.expert.sharded_moe import MOELayer
from deepspeed._paths import alias

__all__ = ["MOELayer"]

alias(__name__, "deepspeed._parallel.expert.sharded_moe")
