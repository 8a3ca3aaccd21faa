"""Upstream's path for `deepspeed._sharding.tiling`."""

from deepspeed._paths import alias
from deepspeed._sharding.tiling import TiledLinear, TiledLinearReturnBias, split_tensor_along_last_dim

__all__ = ["TiledLinear", "TiledLinearReturnBias", "split_tensor_along_last_dim"]

alias(__name__, "deepspeed._sharding.tiling")
