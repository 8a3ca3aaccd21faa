"""Stochastic rounding in torch operations. It gives the bits that csrc/includes/rounding.h gives.

Rounding to nearest loses every update that is below half a unit in the last place, and in bf16 most updates are. Here
a value goes to each of its two neighbours with a chance that makes the mean exact, so small updates add up.

The generator has no state. An element's *draw* is a hash of its *counter*: the number of its parameter, plus its index
in the whole parameter, plus a hash of the step. So no draw depends on how the parameter is cut, or on the device.
"""

import torch
from torch import Tensor

NEAREST = -(1 << 31)  # This draw is one half, so it rounds to nearest, with ties away from zero.
_WORD = (1 << 32) - 1
_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)  # They are those of MurmurHash3's finalizer.


def counter_at(counter: int, step: int) -> int:
    """Move the counter of a tensor's first element to one step's draws."""
    mixed = step & _WORD
    for shift, multiplier in zip((16, 13), _MULTIPLIERS, strict=True):
        mixed = (mixed ^ mixed >> shift) * multiplier & _WORD
    return counter + (mixed ^ mixed >> 16) & _WORD


def draws_for(values: Tensor, counter: int) -> Tensor:
    """32 random bits for each element, from consecutive counters. torch's int32 arithmetic wraps around, as C's does."""
    draws = torch.arange(values.numel(), dtype=torch.int32, device=values.device).add_(_signed(counter))
    for shift, multiplier in zip((16, 13), _MULTIPLIERS, strict=True):
        draws.bitwise_xor_(_top_bits(draws, 32 - shift)).mul_(_signed(multiplier))
    return draws.bitwise_xor_(_top_bits(draws, 16)).view(values.shape)


def rounded(values: Tensor, dtype: torch.dtype, draws: Tensor) -> Tensor:
    """Round fp32 values to bf16 or fp16, by adding the top bits of each draw to the bits that are dropped."""
    bits = values.view(torch.int32)
    if dtype is torch.bfloat16:
        halves = (bits + _top_bits(draws, 16)) >> 16
    else:
        magnitudes = (bits & 0x7FFFFFFF).clamp_(max=143 << 23)  # That is 2^16, which becomes infinity.
        least_normal = torch.full((), 113 << 23, dtype=torch.int32, device=values.device)  # That is 2^-14.
        halves = rounded_magnitudes(magnitudes, least_normal, 13, draws) | (bits >> 16 & -0x8000)
    return halves.to(torch.int16).view(dtype).masked_fill_(values.isnan(), torch.nan)


def rounded_magnitudes(magnitudes: Tensor, normal: Tensor, dropped: int, draws: Tensor | int) -> Tensor:
    """The bits of magnitudes in a narrower format. All tensors hold the bits of floats, as int32.

    normal: the format's least normal number. Adding it to smaller ones spaces the results evenly, as subnormals are.
    dropped: how many bits of a float's mantissa the format lacks.
    """
    subnormals = (magnitudes.view(torch.float32) + normal.view(torch.float32)).view(torch.int32)
    moved = torch.maximum(subnormals, magnitudes + (1 << 23))
    return moved.sub_(normal).add_(_top_bits(draws, dropped)) >> dropped


def _top_bits(draws: Tensor | int, count: int) -> Tensor | int:
    return draws >> (32 - count) & ((1 << count) - 1)


def _signed(word: int) -> int:
    return (word + (1 << 31) & _WORD) - (1 << 31)
