"""What differs between CUDA and CPU."""

from .abstract_accelerator import DeepSpeedAccelerator
from .real_accelerator import get_accelerator, is_current_accelerator_supported

__all__ = ["DeepSpeedAccelerator", "get_accelerator", "is_current_accelerator_supported"]
