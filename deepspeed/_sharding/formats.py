"""Keeps the effect of a channels-last weight, although a flat buffer holds every parameter in row-major order.

A convolution computes and returns channels-last if either its weight or its input is so. A hook converts the input.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .parameter import record_of

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def keep_formats(root: nn.Module) -> None:
    for module in root.modules():
        record = record_of(module._parameters.get("weight")) if isinstance(module, _CONVOLUTIONS) else None
        if record and record.is_channels_last and _to_channels_last not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_to_channels_last)


def _to_channels_last(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Saved modules name this function."""
    dimensions = len(module.kernel_size) + 2  # type: ignore[arg-type]
    if not args or not isinstance(args[0], Tensor) or args[0].dim() != dimensions:
        return None
    return args[0].to(memory_format=torch.channels_last if dimensions == 4 else torch.channels_last_3d), *args[1:]
