"""Where the documents and the padding of a whole sequence lie, put together from the ranks' shares of it."""

import itertools
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from deepspeed._comm.host import RanksOutOfStep, by_rank, host_group
from deepspeed._utils.logging import warn_once
from deepspeed._utils.torch_internals import unrecorded


@dataclass(frozen=True)
class Documents:
    lengths: list[int]  # The number of tokens that each rank has of a row.
    # The indices, in the flattened batch, of the tokens that are not padding. None if no row needs to be cut.
    tokens: Tensor | None
    sizes: list[int]  # The length of each document, in the order of `tokens`.
    reaches: list[int]  # One more than each rank's largest position.

    @property
    def edges(self) -> list[int]:
        return [0, *itertools.accumulate(self.sizes)]


def _real_tokens(mask: Tensor | None, causal: bool, shape: tuple[int, int]) -> Tensor:
    """Which of this rank's tokens are not padding: those that the model's mask lets attend to themselves."""
    if mask is None:
        return torch.ones(shape, dtype=torch.bool, device="cpu")
    if not torch.is_tensor(mask) or mask.dim() not in (2, 4) or mask.shape[-1] != shape[1] or mask.requires_grad:
        raise NotImplementedError("Ulysses supports padding masks for this rank's tokens, and no other kind")
    if mask.dim() == 2:
        return mask.bool().cpu()
    allowed = mask[:, 0] == 0 if mask.is_floating_point() else mask[:, 0].bool()
    if mask.shape[1] > 1 or (mask.is_floating_point() and ((mask != 0) & (mask > -1e4)).any()):
        raise NotImplementedError("Ulysses does not support a mask that adds a bias, or differs between heads")
    if causal and allowed.diagonal(1, 1, 2).logical_and(allowed.diagonal(0, 1, 2)[:, :-1]).any():
        raise NotImplementedError("Ulysses does not support a mask under which a causal model looks ahead")
    return allowed.diagonal(0, 1, 2).expand(shape).cpu()


@unrecorded
def find_documents(
    group: dist.ProcessGroup, positions: Tensor | None, mask: Tensor | None, causal: bool, like: Tensor
) -> Documents:
    """Collective. A document begins wherever the positions do not rise. `like` is (batch, heads, tokens, features)."""
    host = host_group(group)
    shape = (like.shape[0], like.shape[2])
    if positions is None or positions.dim() != 2:
        raise NotImplementedError(
            "Ulysses does not support this model: its attention function is not given position_ids of shape "
            "(batch, tokens). All models that use the registered attention go through Ulysses"
        )
    shares = host.exchange((positions.expand(shape).cpu().numpy(), _real_tokens(mask, causal, shape).numpy()))
    if len({len(places) for places, _ in shares}) > 1:
        found = by_rank(zip(host.ranks, (f"{len(places)} row(s)" for places, _ in shares), strict=True))
        raise RanksOutOfStep(f"the ranks of a sequence-parallel group must have parts of one batch:{found}")
    lengths = [places.shape[1] for places, _ in shares]
    if apart := all((places == range(places.shape[1])).all() for places, _ in shares):
        warn_once(
            "Every rank's position_ids start at 0, so Ulysses takes their tokens for separate documents. Pass the "
            "positions in the whole sequence, as UlyssesSPDataLoaderAdapter does"
        )
    places, real = (torch.cat([torch.from_numpy(part) for part in parts], 1) for parts in zip(*shares, strict=True))
    tokens = real.flatten().nonzero().flatten()
    places = places.flatten()[tokens]
    rows = tokens // real.shape[1]
    owners = torch.bucketize(tokens % real.shape[1], torch.tensor(lengths, device="cpu").cumsum(0), right=True)
    starts = ((places.diff() <= 0) | (rows.diff() != 0) | (apart & (owners.diff() != 0))).nonzero().flatten() + 1
    sizes = [high - low for low, high in itertools.pairwise([0, *starts.tolist(), len(tokens)])]
    # Causal attention never sees padding that comes last.
    harmless = bool((real[:, :-1] >= real[:, 1:]).all() if causal else real.all())
    plain = not len(tokens) or (harmless and len(sizes) == len(rows.unique()))
    reaches = [int(places.max()) + 1 for places, _ in shares]
    return Documents(lengths, None if plain else tokens.to(like.device), sizes, reaches)
