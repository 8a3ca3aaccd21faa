"""Upstream's path for `deepspeed._parallel.expert.sharded_moe`."""

from deepspeed._parallel.expert.sharded_moe import MOELayer, TopKGate, top1gating, top2gating, topkgating
from deepspeed._paths import alias

__all__ = ["MOELayer", "TopKGate", "top1gating", "top2gating", "topkgating"]

alias(__name__, "deepspeed._parallel.expert.sharded_moe")
