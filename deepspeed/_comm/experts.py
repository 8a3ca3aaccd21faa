"""The groups of expert parallelism. Four replicas of the dense parameters, at `ep_size` 2:

0 1      A row has each expert once, and exchanges tokens: it is a `parallel` group.
2 3      A column has the same experts, and ZeRO shards them among these `replicas`.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn

from .collectives import get_world_group
from .grid import Group, group_of

_latest: "weakref.WeakKeyDictionary[Group, dict[str, ExpertGroups]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class ExpertGroups:
    parallel: Group
    replicas: Group

    def __deepcopy__(self, memo: dict) -> "ExpertGroups":
        return self

    def __reduce__(self) -> Any:
        """A pickled layer finds its groups anew."""
        return type(None), ()


def group_name(ep_size: int) -> str:
    return f"ep_size_{ep_size}"


def divide(among: Group, ep_size: int, data_first: bool = False) -> ExpertGroups:
    """Collective over all ranks. With `data_first`, the columns are runs of neighbours, and not the rows."""
    ranks = dist.get_process_group_ranks(among)
    if ep_size < 1 or len(ranks) % ep_size:
        raise ValueError(f"ep_size is {ep_size}, which does not divide the {len(ranks)} data-parallel rank(s)")
    run = len(ranks) // ep_size if data_first else ep_size
    offset = among.rank() % run
    near, far = group_of(ranks[among.rank() - offset :][:run]), group_of(ranks[offset::run])
    groups = latest_groups()[group_name(ep_size)] = ExpertGroups(far, near) if data_first else ExpertGroups(near, far)
    return groups


def latest_groups() -> dict[str, ExpertGroups]:
    return _latest.setdefault(get_world_group(), {})


class ExpertList(nn.ModuleList):
    """One rank's share of a layer's experts. Every parameter below it differs between the ranks of a row."""

    ep_size = 1
    groups: ExpertGroups | None = None  # None if one rank has them all.
    position: int | None = None  # In its row. A pickle keeps it, and so cannot pass for another rank's experts.

    def check_joined(self) -> None:
        if self.ep_size > 1 and self.groups is None:
            raise RuntimeError(
                f"a layer with ep_size {self.ep_size} does not know yet which experts this rank has: call "
                "deepspeed.initialize() or the layer's set_deepspeed_parallelism() first"
            )

    @property
    def first(self) -> int:
        """The global number of the first."""
        return (self.position or 0) * len(self)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Given more experts than it has, it takes its own by their global numbers."""
        parts = {key: key.removeprefix(prefix).partition(".") for key in state_dict if key.startswith(prefix)}
        numbers = {key: int(number) for key, (number, *_) in parts.items() if number.isdigit()}
        if len(self) <= max(numbers.values(), default=0) < len(self) * self.ep_size:
            self.check_joined()
            values = {key: state_dict.pop(key) for key in numbers}
            for key, number in numbers.items():
                if 0 <= number - self.first < len(self):
                    state_dict[f"{prefix}{number - self.first}.{parts[key][2]}"] = values[key]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


# What the engine that trains some experts wants called in backward, ahead of each of their exchanges.
fences: "weakref.WeakKeyDictionary[ExpertList, weakref.WeakMethod]" = weakref.WeakKeyDictionary()


def divided_experts(root: nn.Module) -> Iterator[tuple[str, ExpertList, ExpertGroups]]:
    for name, module in root.named_modules(remove_duplicate=False):
        if isinstance(module, ExpertList):
            module.check_joined()
            if module.groups:
                yield name, module, module.groups
