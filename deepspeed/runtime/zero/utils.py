"""Upstream's path for names of `deepspeed._sharding.utils`."""

from deepspeed._sharding.utils import ZeRORuntimeException, is_zero_param

__all__ = ["ZeRORuntimeException", "is_zero_param"]
