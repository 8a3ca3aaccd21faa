"""Upstream's checkpoints of experts.

Each expert's weights are in a file of its own, under its global number. The optimizer's files know only a rank's own
experts, numbered from 0, and which ranks have which is not saved: it follows from the sizes and the config.
"""

import collections
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from deepspeed.checkpoint.stored import StoredTensor
from deepspeed.checkpoint.torchfile import TorchFile
from deepspeed.checkpoint.upstream import layouts
from deepspeed.checkpoint.upstream.layouts import Flat, Misfit, Trained
from deepspeed.checkpoint.upstream.names import EXPERT_KEY


def count_experts(names: Iterable[str]) -> collections.Counter[str]:
    """How many experts these names have in each list of experts."""
    found = {match.groups() for name in names if (match := re.match(EXPERT_KEY, name))}
    return collections.Counter(prefix for prefix, _ in found)


def unnumbered(name: str) -> str:
    return re.sub(EXPERT_KEY, r"\1", name)


class Placement:
    """Which ranks had which experts.

    keys: those of the whole module.
    data_first: neighbouring ranks had the same experts, as under `use_data_before_expert_parallelism`.
    """

    def __init__(self, keys: Iterable[str], data_first: bool) -> None:
        self.counts = count_experts(keys)
        self.data_first = data_first

    def share_of(self, rank: int, ranks: int, ep_size: int) -> int:
        """Which of the `ep_size` shares of a layer's experts a rank had."""
        return rank // (ranks // ep_size) if self.data_first else rank % ep_size

    def flats(self, flat: Flat, own: collections.Counter[str], files: Sequence[TorchFile]) -> Iterator[Flat]:
        """The flat parameters of a group of experts, one for each share.

        flat: the first rank's, whose numbers of experts in each list are `own`.
        files: of all ranks among which the experts were divided.
        """
        first = next(iter(count_experts(flat.shapes)))
        ep_size = self.counts[first] // own[first]
        for share in range(ep_size):
            shapes = {_shifted(name, share, own): shape for name, shape in flat.shapes.items()}
            holders = [file for rank, file in enumerate(files) if self.share_of(rank, len(files), ep_size) == share]
            yield Flat(flat.group, shapes, holders)

    def from_positions(
        self,
        files: Sequence[TorchFile],
        tensors: dict[str, StoredTensor],
        groups: list[list[str]],
        readers_counts: Mapping[str, int],
    ) -> Trained:
        """Join the optimizers at stage 0 of the ranks of the widest exchange.

        Only the groups that upstream's helpers make are named after their `ep_size`. Otherwise every layer is taken
        to be divided as far as possible, or failing that, as the reader's is.
        """
        widest = {prefix: min(len(files), count) for prefix, count in self.counts.items()}
        readers = {prefix: self.counts[prefix] // count for prefix, count in readers_counts.items() if prefix in widest}

        def read(ep_sizes: dict[str, int], rank: int) -> Trained:
            labels = layouts.group_labels(files[rank])
            own = []
            for index, names in enumerate(groups):
                labelled = re.fullmatch(r"ep_size_(\d+)", str(labels.get(index)))
                sizes = dict.fromkeys(ep_sizes, int(labelled[1])) if labelled else ep_sizes
                own.append(self._on_rank(names, sizes, rank, len(files)))
            return layouts.from_positions(files[rank], tensors, own)

        try:
            shares = [read(widest, rank) for rank in range(len(files))]
        except Misfit:
            if max(readers.values(), default=0) != len(files):
                raise
            shares = [read(widest | readers, rank) for rank in range(len(files))]
        return functools.reduce(Trained.joined, shares)

    def _on_rank(self, names: list[str], ep_sizes: dict[str, int], rank: int, ranks: int) -> list[str]:
        """The names in an optimizer's group on one rank, given those on any other."""
        endings: dict[str, dict[str, None]] = {}
        for name in names:
            if (found := re.match(EXPERT_KEY, name)) and found[1] in ep_sizes:
                endings.setdefault(found[1], {})[name[found.end() :]] = None
        result = []
        for name in names:
            found = re.match(EXPERT_KEY, name)
            if not found:
                result.append(name)
            elif ends := endings.pop(found[1], None):
                count = self.counts[found[1]] // ep_sizes[found[1]]
                first = count * self.share_of(rank, ranks, ep_sizes[found[1]])
                result += [f"{found[1]}{first + index}.{end}" for index in range(count) for end in ends]
        return result


def _shifted(name: str, share: int, own: collections.Counter[str]) -> str:
    return re.sub(EXPERT_KEY, lambda found: f"{found[1]}{int(found[2]) + share * own[found[1]]}.", name, count=1)
