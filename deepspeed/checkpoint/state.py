"""A checkpoint as its readers see it, whichever format it is in: whole, named tensors that are read on demand."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from deepspeed._utils.slices import Slice
from deepspeed.checkpoint.manifest import LoaderPosition
from deepspeed.checkpoint.patterns import Patterns
from deepspeed.checkpoint.stored import StoredTensor
from deepspeed.checkpoint.upstream.names import EXPERT_KEY

COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")


@dataclass
class SavedParameter:
    tensor: StoredTensor  # The master, where there is one.
    dtype: torch.dtype  # In the module.
    trained: bool


@dataclass
class SavedParameterState:
    elementwise: dict[str, StoredTensor] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    # State that cannot be cut anew, by the range of elements that it is for.
    ranges: Mapping[tuple[int, int], Callable[[], dict[str, Any]]] = field(default_factory=dict)


@dataclass
class SavedOptimizer:
    type: str | None
    groups: list[tuple[list[str], dict[str, Any]]]  # The names of each group's parameters, and its options.
    state: dict[str, SavedParameterState]
    values: dict[Any, Any]
    scaler: dict[str, Any]
    extra: dict[str, Any] = field(default_factory=dict)
    scheduled: int | None = None  # The saved scheduler knows only so many groups; the rest are other stages'.


@dataclass
class SavedState:
    """One model-parallel part of a checkpoint. What may need pickle is a function, so that it can be left unread."""

    path: Path  # What load_checkpoint returns.
    format: str
    writer: str
    stage: int
    world: int
    parts: int
    counters: dict[str, int]
    config: Any
    keys: list[str]
    parameters: dict[str, SavedParameter]
    aliases: dict[str, str]
    buffers: dict[str, StoredTensor]
    extra: dict[str, Callable[[], Any]]
    optimizer: Callable[[], SavedOptimizer | None]
    scheduler: Callable[[], Any]
    client_state: Callable[[], dict[str, Any]]
    # Checks what reading ranges does not. Ranks divide the work: the arguments are a rank and their number.
    verify_files: Callable[[int, int], None]
    # The weights that the state dict lacks, or has under other keys. Their names are paths in the module tree.
    unlisted: dict[str, SavedParameter] = field(default_factory=dict)
    copies: Callable[[], set[str]] = set  # Finds the keys that only repeat weights in `unlisted`.
    placeholders: frozenset[str] = frozenset()  # The keys under which upstream's stage 3 saved parameters as empty.
    excluded: list[str] = field(default_factory=list)
    remade: list[str] = field(default_factory=list)  # The frozen parameters that the program made after `initialize`.
    slices: dict[str, Slice] = field(default_factory=dict)  # Of the parameters that tensor parallelism had split.
    joinable: bool = False  # The parts of a stage differ only in their slices.
    patterns: Patterns = field(default_factory=Patterns)  # How the client says that it split the parameters.
    staged: bool = False  # Joined from the stages of a pipeline.
    loader: LoaderPosition | None = None
    model_parallel_size: int = 1  # Of the run that saved, with its stages.

    @property
    def has_clients_form(self) -> bool:
        """Whether the client swapped `state_dict` for the save, as Megatron does. Only the module knows that form."""
        is_nested = any(not key.endswith("_extra_state") for key in self.extra)
        lacks_trained = any(each.trained for each in self.unlisted.values())
        return (is_nested or lacks_trained) and all(re.match(EXPERT_KEY, name) for name in self.parameters)

    def parameter(self, key: str) -> SavedParameter | None:
        return self.parameters.get(self.aliases.get(key, key))

    def tensor(self, key: str) -> StoredTensor | None:
        parameter = self.parameter(key)
        return parameter.tensor if parameter else self.buffers.get(key)


@dataclass(frozen=True)
class Reader:
    """Who reads: a data-parallel rank of a model-parallel part. The default suits the tools."""

    rank: int = 0
    world: int = 1
    part: int = 0
    parts: int | None = 1  # None accepts any number.
    allow_pickle: bool = False
    groups: list[list[str]] | None = None  # The names in the optimizer's groups: upstream's stage 0 saves none.
    slices: dict[str, Slice] | None = None  # Under tensor parallelism, what it has of each split parameter.
    stage: int = 0  # Of a pipeline. `part` and `parts` count within a stage.
    stages: int = 1
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # Of its parameters.
    keys_by_path: dict[str, list[str]] = field(default_factory=dict)  # See `Inventory.keys_by_path`.
    # A pipeline tells these two, which upstream's files leave out: how the keys of each tied layer begin, and the
    # names in each group over all stages.
    tied_layers: dict[int, str] | None = None
    groups_of_all_stages: list[list[str]] | None = None

    def saved_rank(self, saved_world: int) -> int:
        """Whose buffers and client state to take: this rank's own if it had any, else the first rank's."""
        return self.rank if saved_world == self.world else 0
