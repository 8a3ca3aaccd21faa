"""The older home of `deepspeed.utils.module_utils`."""

from deepspeed.utils.module_utils import recursive_getattr, recursive_setattr

__all__ = ["recursive_getattr", "recursive_setattr"]
