"""Reads the parts that a pipeline's stages saved as one model, in which any stage finds its layers by name."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from deepspeed.checkpoint.state import SavedOptimizer, SavedState
from deepspeed.checkpoint.values import encode

_BY_NAME = ("parameters", "aliases", "buffers", "extra", "unlisted", "slices")


def join_stages(stages: Sequence[SavedState], own: int, groups: list[list[str]] | None) -> SavedState:
    """What has no name, such as the client's state, is that of stage `own`. `groups` are the reader's optimizer's."""

    own_first = [stages[own], *stages[:own], *stages[own + 1 :]]

    def first_wins(field: str) -> dict[str, Any]:
        return {name: value for stage in reversed(own_first) for name, value in getattr(stage, field).items()}

    def fit(saved: SavedOptimizer) -> int:
        if groups is None or len(saved.groups) != len(groups):
            return -1
        return sum(len(set(names).intersection(live)) for (names, _), live in zip(saved.groups, groups, strict=True))

    @functools.cache
    def optimizers() -> list[tuple[SavedState, SavedOptimizer]]:
        """First the one whose groups are most like the reader's, since a scheduler knows them by position."""
        found = [(stage, saved) for stage in own_first if (saved := stage.optimizer())]
        return sorted(found, key=lambda pair: -fit(pair[1]))

    def optimizer() -> SavedOptimizer | None:
        return _join_optimizers([saved for _, saved in optimizers()], groups) if optimizers() else None

    return dataclasses.replace(
        stages[own],
        keys=list(dict.fromkeys(key for stage in stages for key in stage.keys)),
        excluded=[key for stage in stages for key in stage.excluded],
        staged=True,
        joinable=any(stage.joinable for stage in stages),
        optimizer=optimizer,
        scheduler=lambda: (optimizers()[0][0] if groups and optimizers() else stages[own]).scheduler(),
        **{field: first_wins(field) for field in _BY_NAME},  # type: ignore[arg-type]
    )


def _join_optimizers(saved: list[SavedOptimizer], wanted: list[list[str]] | None) -> SavedOptimizer:
    """Another stage's group joins one with the same options, if possible the one in the same position."""
    groups = [(list(names), options) for names, options in saved[0].groups]
    needed = None if wanted is None else {name for names in wanted for name in names}
    placed = {name for names, _ in groups for name in names}
    for other in saved[1:]:
        for index, (names, options) in enumerate(other.groups):
            if names := [name for name in names if name not in placed and (needed is None or name in needed)]:
                placed.update(names)
                alike = (own for own, its in [*groups[index : index + 1], *groups] if encode(its) == encode(options))
                if (home := next(alike, None)) is None:
                    groups.append((names, options))
                else:
                    home += names
    state = {name: entry for each in reversed(saved) for name, entry in each.state.items()}
    return dataclasses.replace(saved[0], groups=groups, state=state, scheduled=len(saved[0].groups))
