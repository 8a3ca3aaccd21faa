"""The older home of `deepspeed.utils.module_utils`."""

from deepspeed._utils.module_utils import recursive_getattr, recursive_setattr

__all__ = ["recursive_getattr", "recursive_setattr"]
