"""Upstream's path for names of `deepspeed._sharding`."""

from deepspeed._sharding import ZeRORuntimeException, is_zero_param

__all__ = ["ZeRORuntimeException", "is_zero_param"]
