"""Fits a saved optimizer to one whose experts are grouped otherwise, though the program is the same.

Upstream gives experts groups of their own even if the config makes the optimizer, and cuts those groups at a size.
The pieces have the options of the group that they came from, so they can stand for it.
"""

import dataclasses
from typing import Any

from deepspeed.checkpoint.errors import CheckpointError
from deepspeed.checkpoint.state import SavedOptimizer
from deepspeed.checkpoint.values import encode

Sources = list[list[int]]  # For each live group, the saved groups that stand for it.

_LABELS = ("name", "moe")  # The only options in which a group of experts differs from the one that it came from.


def find_sources(saved: SavedOptimizer, live: list[list[str]]) -> Sources | None:
    """None unless the groups differ, and differ only in how experts were set apart. `live` has the saved names."""
    group_of = {name: index for index, (names, _) in enumerate(saved.groups) for name in names}
    scheduled = saved.scheduled or len(saved.groups)
    sources = []
    for position, names in enumerate(live):
        found = sorted({group_of[name] for name in names if name in group_of})
        if not names:  # Nothing is trained with the options of an empty group.
            found = [min(position, scheduled - 1)]
        if not found or found[0] >= scheduled:
            return None
        if any(encode(_options(saved, index)) != encode(_options(saved, found[0])) for index in found):
            return None
        sources.append(found)
    of_experts = {index for index, (_, options) in enumerate(saved.groups) if options.get("moe")}
    ordinary = [set(found) - of_experts for found, names in zip(sources, live, strict=True) if names]
    were_merged = any(len(each) > 1 for each in ordinary)
    were_split = sum(map(len, ordinary)) > len(set().union(*ordinary))
    if not of_experts or were_merged or were_split:
        return None
    return None if sources == [[index] for index in range(len(saved.groups))] else sources


def regrouped(saved: SavedOptimizer, live: list[list[str]], sources: Sources) -> SavedOptimizer:
    """The optimizer as it would have been saved with the live groups."""
    known = {name for names, _ in saved.groups for name in names}
    groups = [
        ([name for name in names if name in known], _options(saved, found[0]))
        for names, found in zip(live, sources, strict=True)
    ]
    return dataclasses.replace(saved, groups=groups, scheduled=None)


def regrouped_schedule(saved: Any, own: Any, sources: Sources, count: int) -> Any:
    """A scheduler's state for `count` saved groups, with an item for each live group in the lists that are by group.

    own: the live scheduler's state, which shows which lists those are.
    """
    if isinstance(saved, dict) and isinstance(own, dict):
        return saved | {key: regrouped_schedule(saved[key], own[key], sources, count) for key in own if key in saved}
    if type(saved) is not list or type(own) is not list or encode(saved) == encode(own):
        return saved
    holds_schedulers = any(isinstance(item, dict) and "last_epoch" in item for item in saved)
    if (len(saved), len(own)) == (count, len(sources)) and not holds_schedulers:
        if any(
            encode(saved[index]) != encode(saved[found[0]]) for found in sources for index in found if index < count
        ):
            raise CheckpointError(
                "The saved scheduler has different values for groups of experts that are one group here. "
                "Build the groups as they were, or pass load_lr_scheduler_states=False"
            )
        return [saved[found[0]] for found in sources]
    if len(saved) == len(own):
        return [regrouped_schedule(*pair, sources, count) for pair in zip(saved, own, strict=True)]
    return saved


def _options(saved: SavedOptimizer, index: int) -> dict[str, Any]:
    return {key: value for key, value in sorted(saved.groups[index][1].items()) if key not in _LABELS}
