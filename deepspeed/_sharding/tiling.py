"""A linear layer cut into a grid of small ones, so that stage 3 need not gather the whole weight at once."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from deepspeed._paths import pickled_as

from .gathered import GatheredParameters


def _sizes(features: int, splits: int, side: str) -> list[int]:
    if not 1 <= splits <= features:
        raise RuntimeError(f"{side}_splits must be from 1 to {side}_features ({features}), not {splits}")
    size, longer = divmod(features, splits)
    return [size + (index < longer) for index in range(splits)]


@pickled_as("deepspeed.runtime.zero.tiling")
class TiledLinear(nn.Module):
    """`nn.Linear` in tiles, of which stage 3 gathers one at a time.

    `linears[row][column]` maps one slice of the input to one of the output.

    Args:
        in_features, out_features, bias: Those of `nn.Linear`.
        in_splits: The number of slices of the input.
        out_splits: The number of slices of the output.
        input_is_already_split: `forward` takes a list of `in_splits` tensors.
        combine_out_splits: If false, `forward` returns a list of `out_splits` tensors.
        linear_cls: It makes each tile.
        init_linear: A whole layer whose values the tiles start from.
        **kwargs: Further arguments of `linear_cls`.
    """

    gathers_in_parts = True  # Stage 3 would otherwise gather all the tiles at once, with the block around them.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        in_splits: int = 1,
        out_splits: int = 1,
        input_is_already_split: bool = False,
        combine_out_splits: bool = True,
        linear_cls: Callable[..., nn.Module] = nn.Linear,
        init_linear: nn.Module | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.use_bias = bias
        self.in_splits = in_splits
        self.out_splits = out_splits
        self.input_is_already_split = input_is_already_split
        self.combine_out_splits = combine_out_splits
        self._widths = _sizes(in_features, in_splits, "in")
        self._heights = _sizes(out_features, out_splits, "out")
        self.in_parts = [0, *itertools.accumulate(self._widths)]
        self.out_parts = [0, *itertools.accumulate(self._heights)]
        self.linears: Any = nn.ModuleList(
            nn.ModuleList(
                linear_cls(width, height, bias=bias and column == in_splits, **kwargs)  # A row adds its bias once.
                for column, width in enumerate(self._widths, 1)
            )
            for height in self._heights
        )
        if init_linear is not None:
            self.copy_params_from(init_linear)

    def forward(self, input_: Any) -> Any:
        """Compute what the whole layer would.

        Args:
            input_: A tensor, or with `input_is_already_split` a list of its slices.
        """
        pieces = self._pieces(input_)
        rows = [
            functools.reduce(self._add, (tile(piece) for tile, piece in zip(row, pieces, strict=True)))
            for row in self.linears
        ]
        return self._join(rows) if self.combine_out_splits else rows

    def _pieces(self, given: Any) -> Any:
        if self.input_is_already_split and not (self.in_splits == 1 and torch.is_tensor(given)):
            if len(given) != self.in_splits:
                raise ValueError(f"The input is in {len(given)} pieces, but in_splits is {self.in_splits}")
            return given
        # By the input's own width: a row-parallel tile takes only its rank's share of the features.
        return given.tensor_split(self.in_splits, dim=-1)

    def _add(self, total: Any, part: Any) -> Any:
        return total + part

    def _join(self, rows: list[Any]) -> Any:
        return torch.cat(rows, dim=-1)

    @torch.no_grad()
    def copy_params_from(self, other: Any) -> None:
        """Take the weight and bias of a whole layer. If either layer is sharded, every rank must call this.

        Args:
            other: A linear layer of the same sizes.
        """
        if self.use_bias != (other.bias is not None):
            raise ValueError("One layer has a bias and the other has none")
        with GatheredParameters([other.weight, other.bias]):
            if other.weight.shape != (wanted := (self.out_features, self.in_features)):
                raise ValueError(f"The weight to copy has shape {tuple(other.weight.shape)}, not {wanted}")
            for row, (top, bottom) in zip(self.linears, itertools.pairwise(self.out_parts), strict=True):
                for tile, (left, right) in zip(row, itertools.pairwise(self.in_parts), strict=True):
                    with GatheredParameters([tile.weight, tile.bias], modifier_rank=0):
                        tile.weight.copy_(other.weight[top:bottom, left:right])
                        if tile.bias is not None:
                            tile.bias.copy_(other.bias[top:bottom])


@pickled_as("deepspeed.runtime.zero.tiling")
class TiledLinearReturnBias(TiledLinear):
    """For Megatron's layers, which return the product and, apart from it, a bias or None."""

    def _add(self, total: Any, part: Any) -> Any:
        return total[0] + part[0], total[1] if part[1] is None else part[1]

    def _join(self, rows: list[Any]) -> Any:
        products, biases = zip(*rows, strict=True)
        return torch.cat(products, dim=-1), None if biases[0] is None else torch.cat(biases, dim=-1)


def split_tensor_along_last_dim(
    tensor: torch.Tensor, partitions: Any, contiguous_split_chunks: bool = False
) -> tuple[torch.Tensor, ...]:
    """`tensor.split(partitions, -1)`.

    Args:
        tensor: The tensor to split.
        partitions: The size of each piece, or a list of sizes.
        contiguous_split_chunks: Make each piece contiguous.
    """
    pieces = tensor.split(partitions, -1)
    return tuple(piece.contiguous() for piece in pieces) if contiguous_split_chunks else pieces
