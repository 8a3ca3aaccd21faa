"""Gives whole parameters to an optimizer that knows nothing of ZeRO, such as Adafactor or torch's Muon.

Each parameter is dealt to one rank, its *keeper*, for good. There the optimizer has a whole fp32 copy of it and all
its state, and on the other ranks an empty tensor that never has a gradient. The ranges stay what checkpoints and the
model are made from, so a step sends the keeper the ranges of the weights and the gradient, and the result back.
At stage 0 every rank is the keeper. Tensor-parallel ranks join their slices, and each updates the whole.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from deepspeed._comm.splits import splits
from deepspeed._utils.torch_internals import get_data

from ..parameter import ShardedParameter
from .dealing import Round, Team, collect, deal, hand_back, teams, whole_shape
from .inner import family_of


class WholeMasters:
    """`tensors` has what stands in the optimizer's groups. `ranges` are the updater's masters, which it adds to.

    hides_empty: during a step the groups lack the parameters that other ranks keep.
    """

    def __init__(self, ranges: Mapping[ShardedParameter, Tensor], hand: int, on_host: bool, hides_empty: bool) -> None:
        self.tensors: dict[ShardedParameter, Tensor] = {}
        self.on_host = on_host
        self._ranges = ranges
        self._hand = hand
        self._hides_empty = hides_empty
        self._rounds: list[tuple[Team, Round]] = []

    def add(self, records: Iterable[ShardedParameter]) -> None:
        """Deal out new parameters. They have no values until `fetch`."""
        for team, members in teams({record: self._ranges[record].dtype for record in records}).items():
            device = "cpu" if self.on_host else team.transport.device
            for hands in deal(members, 1 if team.replicated else team.transport.size, self._hand):
                self._rounds.append((team, hands))
                for rank, hand in enumerate(hands):
                    for record in hand:
                        is_keeper = rank == record.buffer.rank
                        shape = whole_shape(record) if is_keeper else (0,) * max(len(record.shape), 1)
                        self.tensors[record] = torch.nn.Parameter(torch.zeros(shape, dtype=team.dtype, device=device))

    @contextlib.contextmanager
    def shown_to(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        """The context of a step. Most optimizers see all tensors, since they may know them by position."""
        if not self._hides_empty:
            yield
            return
        empty = {tensor for tensor in self.tensors.values() if not tensor.numel()}
        with contextlib.ExitStack() as stack:
            for group in [group for member in family_of(optimizer).values() for group in member.param_groups]:
                is_shown = [param not in empty for param in group["params"]]
                for key in group.keys() & {"params", "param_names"}:
                    stack.callback(group[key].__setitem__, slice(None), list(group[key]))
                    group[key][:] = itertools.compress(group[key], is_shown)
            yield

    def fetch(self) -> None:
        """Collective. Bring the whole copies up to date with the ranges."""
        for record, values in self.joined(self._ranges):
            get_data(self.tensors[record]).copy_(values)

    def gradients(self, grads: Mapping[ShardedParameter, Tensor]) -> dict[Tensor, Tensor]:
        """Collective. The whole gradients of the parameters that this rank keeps."""
        return {self.tensors[record]: grad.to(self.tensors[record].device) for record, grad in self.joined(grads)}

    def joined(self, ranges: Mapping[ShardedParameter, Tensor]) -> Iterator[tuple[ShardedParameter, Tensor]]:
        """Collective. Given all ranks' ranges of something, the whole of it for each parameter that this rank keeps."""
        for team, dealt in self._rounds:
            hands = [[record for record in hand if record in ranges] for hand in dealt]
            if not any(hands):
                continue
            flat = {record: ranges[record].detach().to_dense().reshape(-1) for hand in hands for record in hand}
            for record, values in (flat if team.replicated else collect(team, hands, flat)).items():
                yield record, joined_slices(record, values.to(team.dtype).view(record.shape))

    def store(self) -> None:
        """Collective. Bring the ranges up to date with the whole copies."""
        for team, hands in self._rounds:
            own = hands[0 if team.replicated else team.transport.rank]
            flat = {record: own_slice(record, self.tensors[record].detach()).reshape(-1) for record in own}
            for record, values in flat.items() if team.replicated else hand_back(team, hands, flat):
                self._ranges[record].detach().view(-1).copy_(values)


def joined_slices(record: ShardedParameter, values: Tensor) -> Tensor:
    """Collective among the tensor-parallel ranks, if they have split the parameter."""
    split = splits.get(record.param)
    return split.join(values.to(record.ledger.device)) if split else values


def own_slice(record: ShardedParameter, whole: Tensor) -> Tensor:
    """The part of a whole parameter that tensor parallelism has left to this rank's data-parallel group."""
    split = splits.get(record.param)
    return split.take(whole) if split else whole
