"""Upstream's path for `deepspeed._sharding.tiling`."""

from deepspeed._paths import alias
from deepspeed._sharding.tiling import TiledLinear, TiledLinearReturnBias

__all__ = ["TiledLinear", "TiledLinearReturnBias"]

alias(__name__, "deepspeed._sharding.tiling")
