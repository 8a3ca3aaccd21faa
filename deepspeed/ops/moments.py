"""An optimizer's moments in 8 bits: a byte for each element, and one for each block of eight.

An element keeps three bits of its mantissa. Its *code* has those, and the distance of its exponent from the block's
*scale*, which is an exponent that follows the block's largest element:

    first moment     a sign, and 4 bits of exponent     what is below about 2^-16 of the largest becomes zero
    second moment    5 bits of exponent                 what is below about 2^-32 of it is raised to that

Blocks are this short so that an outlier has few neighbours, and so that none is ever divided between two ranks: flat
buffers are cut at multiples of eight. Every value is exact in bf16, and encoding it again loses nothing. So a
checkpoint holds the moments in bf16, and needs to know nothing of blocks.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from deepspeed._utils.torch_internals import make_wrapper_subclass, no_torch_function, written_arguments
from deepspeed.ops.rounding import NEAREST, rounded, without_low_bits

BLOCK = 8
# The states that can be held in 8 bits, each with whether it can be negative.
IS_SIGNED = {"exp_avg": True, "exp_avg_sq": False, "max_exp_avg_sq": False, "sum": False}
_SLICE = 1 << 20  # The elements that are converted at a time, which bounds the temporaries.


class QuantizedMoment(Tensor):
    """To torch's operators it is a bf16 tensor. They read decoded values, and what they write is rounded to nearest.

    A view shares `codes` and `scales` with its base, and its storage offset counts elements of `codes`.
    """

    codes: Tensor
    scales: Tensor
    is_signed_moment: bool

    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls: Any, codes: Tensor, scales: Tensor, is_signed: bool, like: Tensor | None = None) -> Any:
        """`codes` and `scales` are flat bytes. `like` gives the shape, strides and offset of a view."""
        layout = (codes.shape, (1,), 0) if like is None else (like.shape, like.stride(), like.storage_offset())
        moment = make_wrapper_subclass(cls, *layout, dtype=torch.bfloat16, device=codes.device, storage_size=0)
        moment.codes = codes
        moment.scales = scales
        moment.is_signed_moment = is_signed
        return moment

    @classmethod
    def zeros(cls, numel: int, key: str, empty: Callable[[int, torch.dtype], Tensor]) -> "QuantizedMoment":
        """A flat moment for the state `key`, in memory that `empty(length, dtype)` gives."""
        return cls(empty(numel, torch.uint8).zero_(), empty(blocks_in(numel), torch.uint8).zero_(), IS_SIGNED[key])

    def parts(self) -> tuple[Tensor, Tensor] | None:
        """The codes and scales of just these elements, or None if they are no run that begins with a block."""
        start = int(self.storage_offset())
        stop = start + self.numel()
        if start % BLOCK or not self.is_contiguous():
            return None
        if stop - start == len(self.codes):
            return self.codes, self.scales
        return self.codes[start:stop], self.scales[start // BLOCK : blocks_in(stop)]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.is_view and func is not torch.ops.aten.view.dtype:
            return args[0]._viewed(func, args[1:], kwargs)
        written = [each for each in tree_leaves(written_arguments(func, args, kwargs)) if isinstance(each, cls)]
        blocks = {id(each): each._decoded() for each in tree_leaves((args, kwargs)) if isinstance(each, cls)}
        plain_args, plain_kwargs = tree_map_only(cls, lambda each: each._within(blocks[id(each)]), (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        for each in written:
            each._encode(blocks[id(each)])
        return written[0] if written and isinstance(result, Tensor) else result

    def _viewed(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        base = torch.empty(len(self.codes), dtype=self.dtype, device="meta")
        views = func(base.as_strided(self.shape, self.stride(), self.storage_offset()), *args, **kwargs)
        kind = type(self)
        return tree_map_only(Tensor, lambda view: kind(self.codes, self.scales, self.is_signed_moment, view), views)

    def _span(self) -> tuple[int, int]:
        """The range of `codes` that has the blocks which this view touches."""
        start = int(self.storage_offset())
        if not self.numel():
            return 0, 0
        last = start + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
        return start - start % BLOCK, min(blocks_in(last + 1) * BLOCK, len(self.codes))

    def _slices(self, blocks: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        start, stop = self._span()
        codes = self.codes[start:stop].split(_SLICE)
        scales = self.scales[start // BLOCK : blocks_in(stop)].split(_SLICE // BLOCK)
        return zip(blocks.split(_SLICE), codes, scales, strict=True)

    def _decoded(self) -> Tensor:
        start, stop = self._span()
        blocks = torch.empty(stop - start, dtype=self.dtype, device=self.device)
        for values, codes, scales in self._slices(blocks):
            values.copy_(decode(codes, scales, self.is_signed_moment))
        return blocks

    def _within(self, blocks: Tensor) -> Tensor:
        return blocks.as_strided(self.shape, self.stride(), self.storage_offset() % BLOCK)

    def _encode(self, blocks: Tensor) -> None:
        for values, codes, scales in self._slices(blocks):
            encode(values.float(), codes, scales, self.is_signed_moment, NEAREST)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"QuantizedMoment({self.clone()})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A saved or copied moment is a plain bf16 tensor."""
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def tolist(self) -> Any:
        """The values, as Python's numbers."""
        return self.clone().tolist()


def blocks_in(numel: int) -> int:
    """The number of blocks that so many elements begin."""
    return -(-numel // BLOCK)


def encode(values: Tensor, codes: Tensor, scales: Tensor, is_signed: bool, draws: Tensor | int) -> None:
    """Round flat fp32 values, each with its draw, and write them to `codes` and `scales`."""
    stubs = _in_blocks(without_low_bits(values.view(torch.int32), 20, draws))
    magnitudes = stubs & 0x7FF
    exponents = ((magnitudes.amax(dim=1, keepdim=True) >> 3) - (15 if is_signed else 31)).clamp_(min=0)
    found = magnitudes - (exponents << 3)
    if is_signed:
        found.clamp_(min=0).bitwise_or_(stubs >> 4 & 0x80)
    else:  # An update is divided by the root of a second moment, so one that is above zero must stay so.
        found = torch.maximum(found, magnitudes.clamp_(max=1))
    codes.copy_(found.view(-1)[: len(codes)])
    scales.copy_(exponents.view(-1))


def decode(codes: Tensor, scales: Tensor, is_signed: bool) -> Tensor:
    """The flat bf16 values of `codes` and `scales`."""
    words = _in_blocks(codes).to(torch.int16)
    steps = words & 0x7F if is_signed else words
    bits = torch.where(steps > 0, (steps << 4) + (scales.to(torch.int16).unsqueeze(1) << 7), 0)
    if is_signed:
        bits |= words << 8 & -0x8000
    return bits.view(torch.bfloat16).view(-1)[: len(codes)]


def address_of(state: Tensor) -> int:
    """Where the first element of a tensor lies, or that element's code."""
    if isinstance(state, QuantizedMoment):
        return state.codes.data_ptr() + int(state.storage_offset())
    return state.data_ptr()


def store_rounded(target: Tensor, values: Tensor, draws: Tensor) -> None:
    """Write fp32 values to a tensor of their shape. If that is narrower, the draws decide how each is rounded."""
    if isinstance(target, QuantizedMoment) and (parts := target.parts()):
        encode(values.reshape(-1), *parts, target.is_signed_moment, draws.reshape(-1))
    elif target.dtype in (torch.bfloat16, torch.float16):
        target.copy_(rounded(values, target.dtype, draws))
    else:
        target.copy_(values)


def _in_blocks(flat: Tensor) -> Tensor:
    return functional.pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)
