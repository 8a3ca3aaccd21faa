"""Ulysses' two exchanges. A rank has all heads of its own tokens, and attention needs all tokens of some heads.

Tensors are (tokens, batch, heads, features). Ranks may have different numbers of tokens and of heads.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from deepspeed._comm.splits import all_to_all
from deepspeed._utils.slices import Span, divide_heads


def _by_rank(tensor: Tensor, runs: Sequence[Span]) -> list[Tensor]:
    """Each rank's heads. One split is used, since the backward of every slice would allocate the full tensor."""
    distinct = list(dict.fromkeys(runs))
    pieces = dict(zip(distinct, tensor.split([high - low for low, high in distinct], 2), strict=True))
    return [pieces[run].flatten(2) for run in runs]


class Exchange:
    def __init__(self, group: dist.ProcessGroup, lengths: Sequence[int], heads: int, kv_heads: int) -> None:
        self._group = group
        self._lengths = lengths
        self._rank = group.rank()
        self._heads, self._kv_heads = divide_heads(heads, kv_heads, group.size())
        self.own_heads = slice(*self._heads[self._rank])

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Trade this rank's tokens of all heads for all tokens of its own heads, in one collective."""
        inputs = (query, key, value)
        batch = query.shape[1]
        dtype = torch.promote_types(torch.promote_types(query.dtype, key.dtype), value.dtype)
        parts = list(zip(*map(_by_rank, inputs, (self._heads, self._kv_heads, self._kv_heads)), strict=True))
        messages = [torch.cat(three, 2).to(dtype).flatten() for three in parts]
        widths = [part.shape[2] for part in parts[self._rank]]
        received = [length * batch * sum(widths) for length in self._lengths]
        whole = all_to_all(torch.cat(messages), [len(each) for each in messages], received, self._group)
        pairs = zip(whole.view(-1, batch, sum(widths)).split(widths, 2), inputs, strict=True)
        return [part.unflatten(2, (-1, given.shape[3])).to(given.dtype) for part, given in pairs]

    def to_tokens(self, output: Tensor) -> Tensor:
        """The reverse of `to_heads`, for attention's output."""
        _, batch, heads, features = output.shape
        sent = [length * batch * heads * features for length in self._lengths]
        length = self._lengths[self._rank]
        received = [length * batch * (high - low) * features for low, high in self._heads]
        parts = all_to_all(output.reshape(-1), sent, received, self._group).split(received)
        return torch.cat([part.view(length, batch, -1, features) for part in parts], 2)
