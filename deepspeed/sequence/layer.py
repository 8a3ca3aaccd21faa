"""Upstream's path for `deepspeed._parallel.sequence.layer`."""

from deepspeed._parallel.sequence.layer import DistributedAttention
from deepspeed._paths import alias

__all__ = ["DistributedAttention"]

alias(__name__, "deepspeed._parallel.sequence.layer")
