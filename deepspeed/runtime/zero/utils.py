"""Helpers of ZeRO that clients import."""

import torch

from deepspeed._parallel.utils import apply_to_tensors_only
from deepspeed._sharding import ZERO_SUPPORTED_OPTIMIZERS, ZeRORuntimeException, is_zero_param

__all__ = [
    "ZERO_SUPPORTED_OPTIMIZERS",
    "ZeRORuntimeException",
    "apply_to_tensors_only",
    "is_zero_param",
    "is_zero_supported_optimizer",
]


def is_zero_supported_optimizer(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its class is in `ZERO_SUPPORTED_OPTIMIZERS`. `initialize` tries out any other.

    Args:
        optimizer: An instance of any optimizer.
    """
    return type(optimizer) in ZERO_SUPPORTED_OPTIMIZERS
