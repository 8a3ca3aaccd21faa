"""Stochastic rounding in torch operations. It gives the bits that csrc/includes/rounding.h gives.

Rounding to nearest loses every update that is below half a unit in the last place, and in bf16 most updates are. Here
a value goes to each of its two neighbours with a chance that makes the mean exact, so small updates add up.

The generator has no state. An element's *draw* is a hash of its *counter*: the number of its parameter, plus its index
in the whole parameter, plus a hash of the step. So no draw depends on how the parameter is cut, or on the device.
"""

import torch
from torch import Tensor

NEAREST = -(1 << 31)  # This draw is one half, so it rounds to nearest, with ties away from zero.
_LEAST_NORMAL_FP16 = 113 << 23  # The bits of 2^-14 in fp32.
_WORD = (1 << 32) - 1
_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)  # They are those of MurmurHash3's finalizer.


def counter_at(counter: int, step: int) -> int:
    """Move the counter of a tensor's first element to one step's draws."""
    mixed = step & _WORD
    for shift, multiplier in zip((16, 13), _MULTIPLIERS, strict=True):
        mixed = (mixed ^ mixed >> shift) * multiplier & _WORD
    return counter + (mixed ^ mixed >> 16) & _WORD


def draws_for(values: Tensor, counter: int) -> Tensor:
    """32 random bits for each element, from consecutive counters. The arithmetic in int32 wraps around."""
    draws = torch.arange(values.numel(), dtype=torch.int32, device=values.device).add_(_signed(counter))
    for shift, multiplier in zip((16, 13), _MULTIPLIERS, strict=True):
        draws.bitwise_xor_(_top_bits(draws, 32 - shift)).mul_(_signed(multiplier))
    return draws.bitwise_xor_(_top_bits(draws, 16)).view(values.shape)


def rounded(values: Tensor, dtype: torch.dtype, draws: Tensor) -> Tensor:
    """Round fp32 values to bf16 or fp16, each with its draw."""
    bits = values.view(torch.int32)
    if dtype is torch.bfloat16:
        halves = without_low_bits(bits, 16, draws)
    else:
        sizes = values.abs().clamp_(max=2.0**16)
        # Adding the least normal number to smaller ones spaces the results evenly, as subnormals are.
        moved = sizes.add_(sizes.clamp(min=2.0**-14)).view(torch.int32)
        halves = without_low_bits(moved - _LEAST_NORMAL_FP16, 13, draws) | (bits >> 16 & -0x8000)
    return halves.to(torch.int16).view(dtype).masked_fill_(values.isnan(), torch.nan)


def without_low_bits(bits: Tensor, count: int, draws: Tensor | int) -> Tensor:
    """Drop `count` bits of each int32. The top bits of its draw are added to those first, and may carry."""
    return (bits + _top_bits(draws, count)) >> count


def _top_bits(draws: Tensor | int, count: int) -> Tensor | int:
    return draws >> (32 - count) & ((1 << count) - 1)


def _signed(word: int) -> int:
    return (word + (1 << 31) & _WORD) - (1 << 31)
