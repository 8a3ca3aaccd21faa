"""Ulysses around an attention function of the client's own."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from deepspeed._comm.host import RanksOutOfStep, by_rank, host_group
from deepspeed._paths import pickled_as

from .exchange import Exchange


def _rotated(tensor: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply rotary positions to as many leading features as the tables have."""
    half = cos.shape[-1] // 2
    first, second, rest = tensor.split([half, half, tensor.shape[-1] - 2 * half], -1)
    turned = torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin
    return torch.cat([turned.to(tensor.dtype), rest], -1)


@pickled_as("deepspeed.sequence.layer")
class DistributedAttention(nn.Module):
    """Runs any attention on the whole sequence and this rank's share of the heads.

    Args:
        local_attention: It is called as `local_attention(query, key, value, ...)`.
        sequence_process_group: The ranks that share each sequence.
        scatter_idx: The dimension of the heads, which must be 2.
        gather_idx, sp_stream, num_kv_heads, validate_shards: Hints. Shapes are always checked, and read from the
            tensors.
    """

    def __init__(
        self,
        local_attention: Callable[..., Tensor],
        sequence_process_group: dist.ProcessGroup,
        scatter_idx: int = 2,
        gather_idx: int = 0,
        sp_stream: Any = None,
        num_kv_heads: int | None = None,
        validate_shards: bool = False,
    ) -> None:
        super().__init__()
        if scatter_idx != 2 or gather_idx not in (0, 1):
            raise NotImplementedError("DistributedAttention needs heads in dimension 2: scatter_idx=2, gather_idx<2")
        self.local_attn = local_attention
        self.spg = sequence_process_group

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch_dim_idx: int,
        rotary_pos_emb: tuple[Tensor, Tensor] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Collective. The attention's output for this rank's tokens.

        Args:
            query, key, value: Those of this rank's tokens, in four dimensions, with all heads.
            batch_dim_idx: Which of the first two dimensions is the batch. The other is the tokens.
            rotary_pos_emb: The cosines and sines of the whole sequence, each with one row for a token.
            *args, **kwargs: They go to `local_attention`.
        """
        if batch_dim_idx not in (0, 1) or query.dim() != 4 or query.shape[:2] != key.shape[:2]:
            raise ValueError(
                "DistributedAttention needs queries and keys of one length, in four dimensions, with the batch in the "
                f"first or second; got {tuple(query.shape)}, {tuple(key.shape)} and batch_dim_idx={batch_dim_idx}"
            )

        def swap(tensor: Tensor) -> Tensor:
            """Convert between the client's order of dimensions and tokens first, in either direction."""
            return tensor if batch_dim_idx else tensor.transpose(0, 1)

        host = host_group(self.spg)
        shapes = [tuple(swap(query).shape)] * host.size
        if not host.unanimous(hash(shapes[0]) % 2**63):
            shapes = host.exchange(shapes[0])
        if len({shape[1:] for shape in shapes}) > 1:
            found = by_rank(zip(host.ranks, map(str, shapes), strict=True))
            raise RanksOutOfStep(f"the ranks' queries may differ only in their number of tokens:{found}")
        exchange = Exchange(self.spg, [shape[0] for shape in shapes], query.shape[2], key.shape[2])
        query, key, value = exchange.to_heads(swap(query), swap(key), swap(value))
        if rotary_pos_emb is not None:
            tables = [table.reshape(-1, 1, 1, table.shape[-1]) for table in rotary_pos_emb]
            if [len(table) for table in tables] != [len(query)] * 2:
                raise ValueError(f"rotary_pos_emb must be the cosines and sines of all {len(query)} positions")
            query = _rotated(query, *tables)
            key = _rotated(key, *tables)
        output = self.local_attn(*(swap(each).contiguous() for each in (query, key, value)), *args, **kwargs)
        result = swap(exchange.to_tokens(swap(output).reshape(*query.shape[:3], -1))).contiguous()
        return result if output.dim() == 4 else result.flatten(2)
