"""Attention with a mask and a pair bias, through torch's fused attention."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# The two biases are summed for so many scores at a time, since their whole sum is cubic in the number of residues.
_MOST_SCORES = 1 << 26


def DS4Sci_EvoformerAttention(Q: Tensor, K: Tensor, V: Tensor, biases: Sequence[Tensor | None]) -> Tensor:
    """softmax(Q K / sqrt(head size) + biases) V, computed a few rows at a time.

    Args:
        Q, K, V: Each is (batch, rows, residues, heads, head size).
        biases: At most two, each of which may be None: a mask of shape (batch, rows, 1, 1, residues), and a pair bias
            of shape (batch, 1, heads, residues, residues).
    """
    if len(biases) > 2:
        raise ValueError(f"there are {len(biases)} biases, but a mask and a pair bias are the most")
    if Q.dim() != 5:
        raise ValueError(f"Q must be (batch, rows, residues, heads, head size), not {tuple(Q.shape)}")
    batch, rows, queries, heads, _ = Q.shape
    given = [bias.expand(-1, rows, -1, -1, -1) for bias in biases if bias is not None]
    step = max(_MOST_SCORES // max(batch * heads * queries * K.shape[2], 1), 1)
    if rows <= step:
        return _attend(Q, K, V, *given)
    tiles = zip(*(each.split(step, 1) for each in (Q, K, V, *given)), strict=True)
    return torch.cat([checkpoint(_attend, *tile, use_reentrant=False) for tile in tiles], 1)


def _attend(query: Tensor, key: Tensor, value: Tensor, *biases: Tensor) -> Tensor:
    mask = None
    if biases:
        mask = sum(biases[1:], biases[0]).to(query.dtype).expand(len(query), -1, -1, -1, -1).flatten(0, 1)
    rows = query.shape[:2]
    query, key, value = (each.flatten(0, 1).transpose(1, 2) for each in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).contiguous().unflatten(0, rows)
