"""Lets a linear layer or a convolution that is kept in fp32 take 16-bit input.

Upstream casts such a layer too, except at stage 3, so a model may name it for fp32 and still not cast its input.
"""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def cast_around(root: nn.Module, kept: Container[Tensor]) -> None:
    for module in root.modules():
        is_kept = type(module) in _LAYERS and module._parameters.get("weight") in kept
        if is_kept and _widen_input not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_widen_input)
            module.register_forward_hook(_narrow_output)


# Saved modules name these two functions.


def _widen_input(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """It steps in only where torch would raise."""
    is_narrow = len(args) == 1 and args[0].dtype in (torch.float16, torch.bfloat16)
    widens = is_narrow and module.weight.dtype is torch.float32 and not torch.is_autocast_enabled(args[0].device.type)
    module._ds_input_dtype = args[0].dtype if widens else None
    return (args[0].float(),) if widens else None


def _narrow_output(module: Any, args: tuple[Any, ...], output: Tensor) -> Tensor:
    dtype = module._ds_input_dtype
    return output if dtype is None else output.to(dtype)
