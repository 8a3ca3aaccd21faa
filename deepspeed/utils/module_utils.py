"""Upstream's path for names of `deepspeed._utils.module_utils`."""

from deepspeed._utils.module_utils import recursive_getattr, recursive_setattr

__all__ = ["recursive_getattr", "recursive_setattr"]
