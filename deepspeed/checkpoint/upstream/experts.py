"""Upstream's checkpoints of experts.

Each expert's weights are in a file of its own, under its global number. The optimizer's files know only a rank's own
experts, numbered from 0, and which ranks have which is not saved: it follows from the sizes and the config.
"""

import collections
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from deepspeed.checkpoint.stored import StoredTensor
from deepspeed.checkpoint.torchfile import TorchFile
from deepspeed.checkpoint.upstream import layouts
from deepspeed.checkpoint.upstream.layouts import Flat, GroupByPosition, Misfit, Trained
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
        to be divided as far as possible, or failing that, as the reader's is. The groups are taken to be the reader's,
        or failing that, what those helpers make of them.
        """
        widest = {prefix: min(len(files), count) for prefix, count in self.counts.items()}
        readers = {prefix: self.counts[prefix] // count for prefix, count in readers_counts.items() if prefix in widest}

        def read(ep_sizes: dict[str, int], rank: int, sets_apart: bool) -> Trained:
            saved = layouts.groups_by_position(files[rank])
            labels = {index: group.ep_size for index, group in enumerate(saved) if not sets_apart}
            own = []
            for index, names in enumerate(groups):
                sizes = dict.fromkeys(ep_sizes, label) if (label := labels.get(index)) else ep_sizes
                own.append(self._on_rank(names, sizes, readers, rank, len(files)))
            if sets_apart:
                own = _set_apart(own, saved, ep_sizes, tensors)
            return layouts.from_positions(files[rank], tensors, own)

        guesses = [widest, widest | readers] if max(readers.values(), default=0) == len(files) else [widest]
        failures = []
        for sets_apart, ep_sizes in itertools.product((False, True), guesses):
            try:
                shares = [read(ep_sizes, rank, sets_apart) for rank in range(len(files))]
                return functools.reduce(Trained.joined, shares)
            except Misfit as misfit:
                failures.append(misfit)
        raise failures[0]

    def _on_rank(
        self, names: list[str], ep_sizes: dict[str, int], readers: dict[str, int], rank: int, ranks: int
    ) -> list[str]:
        """The names in an optimizer's group on one rank, given those of the reader, whose ep_sizes are `readers`."""
        endings: dict[str, dict[str, None]] = {}
        for name in names:
            if (found := re.match(EXPERT_KEY, name)) and found[1] in ep_sizes:
                endings.setdefault(found[1], {})[name[found.end() :]] = None
        result = []
        for name in names:
            found = re.match(EXPERT_KEY, name)
            if not found:
                result.append(name)
            elif found[1] in endings:
                prefix = found[1]
                count = self.counts[prefix] // ep_sizes[prefix]
                first = count * self.share_of(rank, ranks, ep_sizes[prefix])
                if readers.get(prefix) == ep_sizes[prefix]:  # The group may then have only some of the experts.
                    result.append(f"{prefix}{first + int(found[2]) % count}.{name[found.end() :]}")
                else:
                    ends = endings.pop(prefix)
                    result += [f"{prefix}{first + index}.{end}" for index in range(count) for end in ends]
        return list(dict.fromkeys(result))  # A pipeline's groups have the experts of all ranks.


def _set_apart(
    groups: list[list[str]], saved: list[GroupByPosition], ep_sizes: dict[str, int], tensors: dict[str, StoredTensor]
) -> list[list[str]]:
    """The groups without their experts, and those dealt in their order into groups as large as the saved ones."""
    waiting: dict[int, collections.deque[str]] = collections.defaultdict(collections.deque)
    for name in itertools.chain(*groups):
        if found := re.match(EXPERT_KEY, name):
            waiting[ep_sizes[found[1]]].append(name)
    others = [[name for name in names if not re.match(EXPERT_KEY, name)] for names in groups]
    ordinary = collections.deque(filter(None, others))
    result = []
    for group in saved:
        if group.ep_size is None:
            result.append(ordinary.popleft() if ordinary and group.size else [])
            continue
        members = []
        room = group.size
        while room > 0 and waiting[group.ep_size]:
            members.append(name := waiting[group.ep_size].popleft())
            room -= tensors[name].numel if group.is_flat and name in tensors else 1
        result.append(members)
    if ordinary or any(waiting.values()):
        raise Misfit
    return result


def _shifted(name: str, share: int, own: collections.Counter[str]) -> str:
    return re.sub(EXPERT_KEY, lambda found: f"{found[1]}{int(found[2]) + share * own[found[1]]}.", name, count=1)
