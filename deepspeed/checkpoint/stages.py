"""Reads the parts that a pipeline's stages saved as one model, in which any stage finds its layers by name."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from deepspeed._utils.logging import warn_once
from deepspeed.checkpoint.errors import CheckpointError, listed
from deepspeed.checkpoint.state import SavedOptimizer, SavedState
from deepspeed.checkpoint.stored import StoredTensor
from deepspeed.checkpoint.upstream.names import TIED
from deepspeed.checkpoint.values import encode

_BY_NAME = ("parameters", "aliases", "buffers", "extra", "unlisted", "slices")
_ELEMENTS_AT_A_TIME = 1 << 16


def join_stages(stages: Sequence[SavedState], own: int | None, groups: list[list[str]] | None) -> SavedState:
    """own: the reader's stage, if it has as many. What has no name, such as the client's state, is that one's or else
    the first one's.
    groups: those of the reader's optimizer.
    """
    stages = [dataclasses.replace(stage, optimizer=functools.cache(stage.optimizer)) for stage in stages]
    first = stages[own or 0]
    own_first = [first, *(stage for stage in stages if stage is not first)]
    trainers = _trainers_of_ties(own_first, merges=own is None)

    def first_wins(field: str) -> dict[str, Any]:
        found = {name: value for stage in reversed(own_first) for name, value in getattr(stage, field).items()}
        trained = {name: getattr(stage, field) for name, stage in trainers.items()}
        return found | {name: table[name] for name, table in trained.items() if name in table}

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
        if not optimizers():
            return None
        joined = _join_optimizers([saved for _, saved in optimizers()], groups)
        for stage, saved in optimizers():
            joined.state |= {name: saved.state[name] for name, trainer in trainers.items() if trainer is stage}
        return joined

    return dataclasses.replace(
        first,
        keys=list(dict.fromkeys(key for stage in stages for key in stage.keys)),
        excluded=[key for stage in stages for key in stage.excluded],
        remade=[name for stage in stages for name in stage.remade],
        staged=True,
        joinable=any(stage.joinable for stage in stages),
        optimizer=optimizer,
        scheduler=lambda: (optimizers()[0][0] if groups and optimizers() else first).scheduler(),
        **{field: first_wins(field) for field in _BY_NAME},  # type: ignore[arg-type]
    )


def _trainers_of_ties(stages: Sequence[SavedState], merges: bool) -> dict[str, SavedState]:
    """For each parameter of a tied layer, the first of these stages that has trained its copy.

    Upstream shares only the layer's tied weight. Each stage has a copy of the rest, which it may never use.
    """
    trainers: dict[str, SavedState] = {}
    apart = []
    # Weights load without an optimizer that can be read. If its state is needed, reading it raises the error again.
    with contextlib.suppress(CheckpointError, ImportError):
        for stage in stages:
            has_ties = any(name.startswith(TIED) for name in stage.parameters)
            saved = stage.optimizer() if has_ties else None
            for name, entry in saved.state.items() if saved else ():
                if not name.startswith(TIED) or (name in trainers and not merges):
                    continue
                if not any(run.any() for moment in entry.elementwise.values() for run in _runs(moment)):
                    continue
                if _differ(name, trainers.setdefault(name, stage), stage):
                    apart.append(name)
    if apart:
        warn_once(f"Several stages trained copies of their own, and the first stage's is taken: {listed(apart)}")
    return trainers


def _differ(name: str, first: SavedState, second: SavedState) -> bool:
    """Rounding may set the copies of a tied weight slightly apart. Training them apart shows at their beginning."""
    one = first.tensor(name)
    other = second.tensor(name)
    if one is None or other is None or one.shape != other.shape:
        return False
    return not torch.allclose(next(_runs(one)), next(_runs(other)), rtol=1e-3, atol=1e-5)


def _runs(tensor: StoredTensor) -> Iterator[torch.Tensor]:
    for start in range(0, tensor.numel, _ELEMENTS_AT_A_TIME):
        run = torch.empty(min(_ELEMENTS_AT_A_TIME, tensor.numel - start), dtype=torch.float32, device="cpu")
        tensor.read_into(run, start)
        yield run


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
