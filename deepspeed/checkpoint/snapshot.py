"""What one rank contributes to a checkpoint: the ranges that it writes, and its share of the manifest."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash

from deepspeed._sharding import state_tables
from deepspeed._utils.dtypes import dtype_name
from deepspeed._utils.logging import warn_once
from deepspeed.checkpoint import manifest as schema
from deepspeed.checkpoint import runs
from deepspeed.checkpoint.contents import Contents
from deepspeed.checkpoint.errors import CheckpointError, listed
from deepspeed.checkpoint.filesystem import checksum
from deepspeed.checkpoint.inventory import LiveParameter
from deepspeed.checkpoint.stored import blocks_of
from deepspeed.checkpoint.tensorfile import Places, write_tensors
from deepspeed.checkpoint.training_state import TrainingState
from deepspeed.checkpoint.values import encode, is_dense, is_scalar
from deepspeed.checkpoint.wrapped_optimizers import extra_state, joined_key, joined_state, loose_values


class _Turn(NamedTuple):
    """This rank's place among the ranks that write to its file system and hold the same. They divide that."""

    position: int
    among: int

    def divide(self, parameters: Sequence[LiveParameter]) -> dict[LiveParameter, tuple[int, int]]:
        """This rank's range of each, when they are laid end to end and cut evenly. That makes few pieces."""
        total = sum(each.numel for each in parameters)
        first, last = (total * edge // self.among for edge in (self.position, self.position + 1))
        spans = {}
        for each in parameters:
            spans[each] = (min(max(first, 0), each.numel), min(max(last, 0), each.numel))
            first = first - each.numel
            last = last - each.numel
        return spans


class Snapshot:
    """It holds views of the live tensors: write it, or replace `tensors` by copies, before training goes on."""

    def __init__(self, training: TrainingState, contents: Contents, near: list[int], exclude_frozen: bool) -> None:
        """near: the data-parallel ranks that write to this one's file system."""
        self.tensors: dict[str, torch.Tensor] = {}
        self._starts: dict[str, int] = {}
        self._index = schema.Index()
        self._stored: dict[str, schema.Tensor] = {}
        self._rank = dist.get_rank()
        self._first = near[0] == self._rank
        self.inventory = contents.inventory
        self._masters = training.masters
        everything = self.inventory.parameters
        unlisted = contents.unlisted
        excluded = self.excluded = self.inventory.frozen_keys() if exclude_frozen else set()
        kept = [each for each in everything if each.name not in excluded]
        if unloaded := [each.name for each in kept if each.record and each.record.unloaded]:
            raise CheckpointError(f"Made under zero.Init(skip_init=True) and never loaded: {listed(unloaded)}")
        if self._first and self.inventory.gathered():
            warn_once("Saving inside GatheredParameters: edits made in the block count only once it has ended")

        @functools.cache
        def turn_among(holders: Any) -> _Turn:
            writers = sorted(set(near).intersection(holders.ranks)) if holders else near
            return _Turn(writers.index(self._rank), len(writers))

        alike: dict[tuple[_Turn, bool], list[LiveParameter]] = {}
        for each in filter(_is_replicated, everything + unlisted):
            experts = training.sharding.model.packer.experts.get(each.param)
            turn = turn_among(experts.host if experts else None)
            alike.setdefault((turn, each.record in self._masters), []).append(each)
        self._spans = {each: span for (turn, _), run in alike.items() for each, span in turn.divide(run).items()}
        for each in everything + unlisted:
            if each.record and not _is_replicated(each) and (copies := each.record.buffer.mesh.replicate):
                # Under hybrid sharding several ranks have this range. They take the parameters in turns.
                turn = turn_among(copies.host)
                if each.record.key % turn.among != turn.position:
                    self._spans[each] = (0, 0)
        self._led = {each for (turn, _), run in alike.items() for each in run if turn.position == 0}
        self._extra = {key: value for key, value in self.inventory.extra.items() if key not in excluded}
        scheduler = training.scheduler
        self.part = schema.Part(
            keys=[key for key in self.inventory.entries if key not in excluded],
            parameters={each.name: self._parameter(each, "weight") for each in kept},
            aliases={key: each.name for each in kept for key in each.keys[1:]},
            unlisted={each.name: self._parameter(each, "unlisted") for each in unlisted},
            excluded=sorted(excluded),
            ranks=[],
            optimizer=self._optimizer(training.updater, everything + unlisted) if training.updater else None,
            scheduler=self._common(scheduler.state_dict()) if hasattr(scheduler, "state_dict") else None,
            stored={},
        )
        self.part.stored = self._stored

    def replica_digest(self) -> str:
        """Equal on ranks whose buffers and extra state are equal."""
        return checksum(ascii(encode([self.inventory.buffers, self._extra], _digest)).encode())

    def include_replica(self) -> None:
        buffers = {key: self._add(f"buffer/{key}", b.shape, b, 0) for key, b in self.inventory.buffers.items()}
        extra = {key: self._own(value) for key, value in self._extra.items()}
        self._index.replica = schema.Replica(buffers=buffers, extra=extra)

    def write(self, path: Path) -> schema.File:
        """Write the tensors, and after them the index."""
        written = write_tensors(path, self.tensors, self._describe)
        return schema.File(
            size=written.size,
            head=len(written.header),
            checksum=checksum(written.header),
            index=(len(written.trailer), checksum(written.trailer)),
        )

    def _describe(self, places: Places) -> bytes:
        for key, (offset, checksums) in places.items():
            start = self._starts[key]
            self._index.places[key] = schema.Place(start, start + self.tensors[key].numel(), offset, checksums)
        return json.dumps(self._index.model_dump(exclude_defaults=True), separators=(",", ":")).encode()

    def _add(self, key: str, shape: Sequence[int], values: torch.Tensor, start: int) -> schema.Tensor:
        record = schema.Tensor(shape=list(shape), dtype=dtype_name(values.dtype), key=key)
        if values.numel():
            self.tensors[key] = values.detach()
            self._starts[key] = start
            record.runs.append(runs.single(start, start + values.numel(), self._rank))
        return record

    def _add_range(self, key: str, parameter: LiveParameter, values: torch.Tensor, start: int) -> schema.Tensor:
        values = values.detach().reshape(-1)
        if parameter in self._spans:
            start, stop = self._spans[parameter]
            values = values[start:stop]
        return self._add(key, parameter.saved_shape, values, parameter.saved_offset + start)

    def _store(self, stored: dict[str, schema.Tensor], tensor: torch.Tensor) -> str:
        key = _digest(tensor)
        if key not in stored:
            stored[key] = self._add(f"stored/{key}", tensor.shape, tensor, 0)
        return key

    def _common(self, value: Any) -> Any:
        """Encode what all ranks hold alike, for the manifest."""
        return encode(value, functools.partial(self._store, self._stored)) if self._first else None

    def _own(self, value: Any) -> Any:
        """Encode a value for this rank's index."""
        return encode(value, functools.partial(self._store, self._index.stored))

    def _parameter(self, parameter: LiveParameter, role: str) -> schema.Parameter:
        values = self._masters.get(parameter.record, parameter.owned) if parameter.record else parameter.owned
        return schema.Parameter(
            kind="trained" if parameter.param.requires_grad else "frozen",
            dtype=dtype_name(parameter.dtype),
            tensor=self._add_range(f"{role}/{parameter.name}", parameter, values, parameter.span[0]),
            slice=parameter.slice,
        )

    def _optimizer(self, updater: Any, parameters: list[LiveParameter]) -> schema.Optimizer:
        optimizer = updater.optimizer
        owners = owners_of_masters(updater, parameters)
        groups = [
            schema.Group(names=names, options=self._common({k: v for k, v in group.items() if k != "params"}))
            for names, group in zip(group_names(updater, parameters), optimizer.param_groups, strict=True)
        ]
        tables = state_tables(optimizer)
        # An empty range may never be updated, so any step count that it has may be wrong.
        states = {master: state for master in owners if master.numel() and (state := joined_state(tables, master))}
        # The moments of a 0-d parameter look like scalars. The other parameters show which keys really are.
        scalars = {joined_key(path, "step") for path in tables} | {
            key for master, state in states.items() for key, value in state.items() if master.dim() and _is_0d(value)
        }
        return schema.Optimizer(
            type=type(optimizer).__name__,
            groups=groups,
            state={owners[m].name: self._state(owners[m], m, state, scalars) for m, state in states.items()},
            values=self._common(loose_values(optimizer.state)),
            scaler=self._common(updater.scaler.state_dict()),
            extra=self._common(extra_state(optimizer, owners) if self._first else None),
        )

    def _state(
        self, parameter: LiveParameter, master: torch.Tensor, state: dict[str, Any], scalars: set[str]
    ) -> schema.ParameterState:
        tensors = {key: value for key, value in state.items() if key not in scalars and torch.is_tensor(value)}
        start, stop = span_of(parameter, master)
        fits = all(is_dense(value) and value.shape == master.shape for value in tensors.values())
        if not fits or master.numel() != stop - start:
            tensors = {}  # Quantized or factored state, or that of joined slices: its parts make sense only together.
        entry = schema.ParameterState()
        for key, value in tensors.items():
            if range(*self._spans.get(parameter, (start, stop))):
                entry.elementwise[key] = self._add_range(f"optimizer/{key}/{parameter.name}", parameter, value, start)
        if parameter in self._led or parameter not in self._spans:
            rest = {key: self._own(value) for key, value in state.items() if key not in tensors}
            saved = (parameter.saved_offset + start, parameter.saved_offset + stop)
            self._index.ranges[parameter.name] = schema.RangeState(*saved, rest)
            entry.holders = [runs.single(*saved, self._rank)]
            entry.values = rest if all(map(is_scalar, rest.values())) else None
        return entry


def owners_of_masters(updater: Any, parameters: list[LiveParameter]) -> dict[torch.Tensor, LiveParameter]:
    """By the tensors in the optimizer's groups."""
    return {updater.optimized[each.record]: each for each in parameters if each.record in updater.masters}


def span_of(parameter: LiveParameter, master: torch.Tensor) -> tuple[int, int]:
    """The elements that a master's state is for. Some optimizers get a whole parameter on one rank."""
    if not master.numel():
        return 0, 0
    return (0, parameter.numel) if master.numel() >= parameter.numel else parameter.span


def group_names(updater: Any, parameters: list[LiveParameter]) -> list[list[str]]:
    """A group holds the masters of trained parameters, and frozen ones as they are."""
    owners = {each.param: each for each in parameters} | owners_of_masters(updater, parameters)
    groups = updater.optimizer.param_groups
    return [[owners[tensor].name if tensor in owners else "" for tensor in group["params"]] for group in groups]


def _is_replicated(parameter: LiveParameter) -> bool:
    return parameter.record is None or parameter.record.buffer.replicated


def _digest(tensor: torch.Tensor) -> str:
    digest = xxhash.xxh3_128(repr((tensor.shape, tensor.dtype)).encode())
    for block in blocks_of(tensor):
        digest.update(block)
    return digest.hexdigest()


def _is_0d(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.dim()
