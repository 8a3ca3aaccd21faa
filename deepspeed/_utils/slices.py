"""How a tensor, or a set of attention heads, is divided among ranks: pure arithmetic.

A fused weight has parts, and a rank takes a span of each. Queries, keys and values of 4, 2 and 2 heads on two ranks:

    rows    qqqqkkvv
    owner   00110101
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

Span = tuple[int, int]


def divide(count: int, ranks: int) -> list[Span]:
    """Cut `count` items into one span for each rank. Lengths differ by one at most, and the longer come first."""
    each, over = divmod(count, ranks)
    edges = [rank * each + min(rank, over) for rank in range(ranks + 1)]
    return list(zip(edges, edges[1:], strict=False))


def divide_heads(heads: int, kv_heads: int, ranks: int) -> tuple[list[Span], list[Span]]:
    """Each rank's query heads and key-value heads. If there are too few, ranks share a key-value head."""
    if heads < ranks or heads % kv_heads:
        raise ValueError(f"{heads} attention head(s), with {kv_heads} for keys, cannot be divided among {ranks} ranks")
    group = heads // kv_heads
    if kv_heads >= ranks:
        shares = divide(kv_heads, ranks)
        return [(low * group, high * group) for low, high in shares], shares
    queries = []
    keys = []
    for head, (first, last) in enumerate(divide(ranks, kv_heads)):
        queries += [(head * group + low, head * group + high) for low, high in divide(group, last - first)]
        keys += [(head, head + 1)] * (last - first)
    return queries, keys


def width(spans: Sequence[Span]) -> int:
    return sum(high - low for low, high in spans)


def take(whole: torch.Tensor, dim: int, spans: Sequence[Span]) -> torch.Tensor:
    """A copy of the spans of one dimension, joined end to end."""
    return torch.cat([whole.narrow(dim, low, high - low) for low, high in spans], dim)


class Slice(NamedTuple):
    """One rank's part of a full tensor of `shape`: some spans of one dimension, joined end to end."""

    shape: tuple[int, ...]
    dim: int
    spans: tuple[Span, ...]

    @property
    def local_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.dim], width(self.spans), *self.shape[self.dim + 1 :])

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        return take(whole, self.dim, self.spans)
