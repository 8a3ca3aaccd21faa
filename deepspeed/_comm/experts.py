"""The groups of expert parallelism. Four replicas of the dense parameters, at `ep_size` 2:

0 1      A row has each expert once, and exchanges tokens: it is a `parallel` group.
2 3      A column has the same experts, and ZeRO shards them among these `replicas`.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .collectives import get_world_group
from .grid import Group, group_of, when_the_world_ends

_latest: "weakref.WeakKeyDictionary[Group, dict[str, ExpertGroups]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class ExpertGroups:
    """This rank's row and column. `columns` has the global ranks of each column."""

    parallel: Group
    replicas: Group
    columns: tuple[tuple[int, ...], ...]

    def spans(self, among: Group) -> bool:
        """Whether the rows and columns are made of the ranks of `among`."""
        return {rank for column in self.columns for rank in column} == set(dist.get_process_group_ranks(among))

    def __deepcopy__(self, memo: dict) -> "ExpertGroups":
        return self

    def __reduce__(self) -> Any:
        """Process groups cannot be pickled, so this unpickles as None and the layer joins new groups."""
        return type(None), ()


def group_name(ep_size: int) -> str:
    return f"ep_size_{ep_size}"


def mark_as_expert(param: Tensor, ep_size: int) -> None:
    """Set the attributes by which clients tell an expert's parameter."""
    vars(param).update(allreduce=False, group_name=group_name(ep_size))


# The `ExpertGroups` of each parameter that has this rank's experts outside any `ExpertList`. The ranks of a row have
# equal parts of one *stack*, in their order along its first dimension, and a checkpoint holds the whole stack.
stacks = WeakIdKeyDictionary()


def divide(among: Group, ep_size: int, data_first: bool = False) -> ExpertGroups:
    """Make the expert groups for the ranks of `among`. Collective over all ranks.

    Neighbouring ranks form a row, or with `data_first` a column.
    """
    ranks = dist.get_process_group_ranks(among)
    if ep_size < 1 or len(ranks) % ep_size:
        raise ValueError(f"ep_size is {ep_size}, which does not divide the {len(ranks)} data-parallel rank(s)")
    run = len(ranks) // ep_size if data_first else ep_size
    offset = among.rank() % run
    start = among.rank() - offset
    consecutive = group_of(ranks[start : start + run])
    strided = group_of(ranks[offset::run])
    if data_first:
        columns = tuple(tuple(ranks[first : first + run]) for first in range(0, len(ranks), run))
        groups = ExpertGroups(parallel=strided, replicas=consecutive, columns=columns)
    else:
        columns = tuple(tuple(ranks[first::run]) for first in range(run))
        groups = ExpertGroups(parallel=consecutive, replicas=strided, columns=columns)
    when_the_world_ends(_latest.clear)  # A row or a column may be the world itself, which is then never let go.
    latest_groups()[group_name(ep_size)] = groups
    return groups


def latest_groups() -> dict[str, ExpertGroups]:
    return _latest.setdefault(get_world_group(), {})


class ExpertList(nn.ModuleList):
    """One rank's share of a layer's experts. Every parameter below it differs between the ranks of a row."""

    ep_size = 1
    groups: ExpertGroups | None = None  # This is None if one rank holds all experts.
    # This rank's position in its row. A pickle keeps it, so that the experts cannot be mistaken for another rank's.
    position: int | None = None

    def join(self, groups: ExpertGroups) -> None:
        """Take this rank's place in the groups."""
        if self.position not in (None, groups.parallel.rank()):
            raise ValueError(
                f"this model has the experts of rank {self.position} of a group, and is now on its rank "
                f"{groups.parallel.rank()}. To move experts between ranks, save and load a checkpoint"
            )
        self.groups = groups if self.ep_size > 1 else None
        self.position = groups.parallel.rank()
        for param in self.parameters():  # An adapter may have added parameters since the experts were built.
            mark_as_expert(param, self.ep_size)

    def check_joined(self) -> None:
        if self.ep_size > 1 and self.groups is None:
            raise RuntimeError(
                f"a layer with ep_size {self.ep_size} does not know yet which experts this rank has: call "
                "deepspeed.initialize() or the layer's set_deepspeed_parallelism() first"
            )

    @property
    def first(self) -> int:
        """The global number of this rank's first expert."""
        return (self.position or 0) * len(self)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """If the state dict holds the experts of all ranks, pick this rank's by their global numbers."""
        parts = {key: key.removeprefix(prefix).partition(".") for key in state_dict if key.startswith(prefix)}
        numbers = {key: int(number) for key, (number, *_) in parts.items() if number.isdigit()}
        if len(self) <= max(numbers.values(), default=0) < len(self) * self.ep_size:
            self.check_joined()
            values = {key: state_dict.pop(key) for key in numbers}
            for key, number in numbers.items():
                if 0 <= number - self.first < len(self):
                    state_dict[f"{prefix}{number - self.first}.{parts[key][2]}"] = values[key]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def divided_experts(root: nn.Module) -> Iterator[tuple[str, ExpertList, ExpertGroups]]:
    for name, module in root.named_modules(remove_duplicate=False):
        if isinstance(module, ExpertList):
            module.check_joined()
            if module.groups:
                yield name, module, module.groups


def expert_parameters(root: nn.Module) -> dict[Tensor, ExpertGroups]:
    """The parameters in which the ranks of a row differ, of whichever kind."""
    found = {param: groups for _, experts, groups in divided_experts(root) for param in experts.parameters()}
    return found | {param: stacks[param] for param in root.parameters() if param in stacks}
