"""Lays named tensors out as upstream's flat ones: the reverse of layouts.py."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from deepspeed._utils.logging import warn_once
from deepspeed.checkpoint.errors import CheckpointError
from deepspeed.checkpoint.state import SavedOptimizer, SavedParameterState, SavedState
from deepspeed.checkpoint.stored import StoredTensor
from deepspeed.checkpoint.upstream.pickling import Fragment

_ALIGNMENT_BYTES = 16


class _Span(NamedTuple):
    """Elements `start` to `stop` of a parameter, which lie at `offset` in a rank's flat tensor."""

    name: str
    start: int
    stop: int
    offset: int


def _copy(tensor: StoredTensor, span: _Span, flat: torch.Tensor) -> None:
    tensor.verify(span.start, span.stop)
    tensor.read_into(flat[span.offset : span.offset + span.stop - span.start], span.start)


def _piece_span(name: str, numel: int, rank: int, world: int, offset: int) -> _Span:
    length = -(-numel // world)
    return _Span(name, min(numel, rank * length), min(numel, (rank + 1) * length), offset)


def piece(tensor: StoredTensor, rank: int, world: int, dtype: torch.dtype) -> torch.Tensor:
    """One rank's piece of a tensor at stage 3, padded with zeros to the length that all pieces share."""
    result = torch.zeros(-(-tensor.numel // world), dtype=dtype)
    _copy(tensor, _piece_span("", tensor.numel, rank, world, 0), result)
    return result


class Flats:
    """The flat parameters that upstream's optimizer has at a stage and world size, given its ZeRO config."""

    def __init__(self, state: SavedState, optimizer: SavedOptimizer, stage: int, world: int, zero: dict) -> None:
        self.optimizer = optimizer
        self.stage = stage
        self.world = world if stage else 1
        self.parameters = {**state.unlisted, **state.parameters}
        self.aligned = stage in (1, 2) and bool(zero.get("parameter_alignment"))
        self.members: list[tuple[int, list[str]]] = []  # For each flat parameter, its group and its members' names.
        for group, (names, _) in enumerate(optimizer.groups):
            names = [name for name in names if name in self.parameters and self.parameters[name].trained]
            if stage in (1, 2) and zero.get("round_robin_gradients"):
                names = [name for rank in range(world) for name in names[rank::world]]
            runs = self._sub_groups(names, zero.get("sub_group_size", 1e9)) if stage == 3 else [names]
            self.members += [(group, run) for run in runs]

    def master(self, name: str) -> StoredTensor:
        return self.parameters[name].tensor

    def shapes(self) -> list[dict[str, torch.Size]]:
        return [OrderedDict((name, torch.Size(self.master(name).shape)) for name in names) for _, names in self.members]

    def alignment_paddings(self) -> list[list[int]]:
        return [self._gaps(names) for _, names in self.members]

    def end_paddings(self, rank: int) -> list[int]:
        lengths = [(self._spans(names, rank)[1], self._joined_length(names)) for _, names in self.members]
        return [min(length, max(0, (rank + 1) * length - total)) for length, total in lengths]

    def fragments(self, rank: int) -> list[dict[str, Fragment]]:
        spans = [self._spans(names, rank)[0] for _, names in self.members]
        return [OrderedDict((s.name, Fragment(numel=s.stop - s.start, start=s.offset)) for s in each) for each in spans]

    def of_rank(self, rank: int) -> tuple[list[torch.Tensor], dict[str, Any]]:
        """A rank's flat masters, and the state dict of an optimizer over them."""
        masters = []
        state = {}
        groups = [{**options, "params": []} for _, options in self.optimizer.groups]
        for index, (group, names) in enumerate(self.members):
            spans, length = self._spans(names, rank)
            masters.append(self._join({name: self.master(name) for name in names}, spans, length))
            groups[group]["params"].append(index)
            entry = self.values(names)
            for key in self._keys(names):
                having = [name for name in names if key in self._state(name).elementwise]
                entry[key] = self._join({name: self._state(name).elementwise[key] for name in having}, spans, length)
            if entry:
                state[index] = entry
        return masters, {"state": state, "param_groups": groups}

    def by_position(self) -> dict[str, Any]:
        """The state dict of an optimizer over the whole parameters."""
        state = {}
        groups = []
        count = 0
        for names, options in self.optimizer.groups:
            groups.append({**options, "params": list(range(count, count + len(names)))})
            for index, name in enumerate(names, count):
                if entry := self.optimizer.state.get(name):
                    state[index] = {**entry.values, **{key: t.read() for key, t in entry.elementwise.items()}}
                    for span, read in entry.ranges.items():
                        if span != (0, self.master(name).numel):
                            raise self._not_elementwise(name)
                        state[index] |= read()
            count += len(names)
        return {"state": state, "param_groups": groups}

    def completed_state(self, name: str) -> Iterator[tuple[str, Any]]:
        """A parameter's step and full moments. Upstream needs the same keys throughout a group, so zeros fill in."""
        for _, names in self.members:
            if name in names:
                yield from ((key, value) for key, value in self.values(names).items() if key == "step")
                for key in self._keys(names):
                    tensor = self._state(name).elementwise.get(key)
                    yield key, tensor.read(torch.float32) if tensor else torch.zeros(self.master(name).shape)

    def values(self, names: list[str]) -> dict[str, Any]:
        """The scalar state of a flat parameter, such as its step, which all its members have to share."""
        entries = [self._state(name).values for name in names]
        if len({float(entry.get("step", 0)) for entry in entries}) > 1:
            warn_once("Upstream keeps one step count for a group. Parameters that skipped updates get the largest")
        return dict(max(entries, key=lambda entry: float(entry.get("step", 0)), default={}))

    def _state(self, name: str) -> SavedParameterState:
        entry = self.optimizer.state.get(name) or SavedParameterState()
        if entry.ranges:
            raise self._not_elementwise(name)
        return entry

    def _not_elementwise(self, name: str) -> CheckpointError:
        return CheckpointError(
            f"What {self.optimizer.type} keeps for {name} is not one value for each element, "
            "so it can be exported only from stage 0 to stage 0"
        )

    def _keys(self, names: list[str]) -> list[str]:
        return list(dict.fromkeys(key for name in names for key in self._state(name).elementwise))

    def _join(self, tensors: dict[str, StoredTensor], spans: list[_Span], length: int) -> torch.Tensor:
        result = torch.zeros(length, dtype=torch.float32)
        for span in spans:
            if span.name in tensors:
                _copy(tensors[span.name], span, result)
        return result

    def _sub_groups(self, names: list[str], limit: float) -> list[list[str]]:
        runs: list[list[str]] = []
        size = limit
        for name in names:
            if size >= limit or self.parameters[name].dtype != self.parameters[runs[-1][-1]].dtype:
                runs.append([])
                size = 0
            runs[-1].append(name)
            size += -(-self.master(name).numel // self.world)
        return runs

    def _gaps(self, names: list[str]) -> list[int]:
        """The padding after each parameter."""
        gaps = [0] * len(names)
        if self.aligned:
            for index, name in enumerate(names[:-1]):
                multiple = _ALIGNMENT_BYTES // self.parameters[name].dtype.itemsize
                gaps[index] = -self.master(name).numel % multiple
        return gaps

    def _joined_length(self, names: list[str]) -> int:
        return sum(self.master(name).numel for name in names) + sum(self._gaps(names))

    def _spans(self, names: list[str], rank: int) -> tuple[list[_Span], int]:
        """What lies in a rank's part of a flat parameter, and that part's length."""
        spans = []
        offset = 0
        if self.stage == 3:
            for name in names:
                spans.append(_piece_span(name, self.master(name).numel, rank, self.world, offset))
                offset += -(-self.master(name).numel // self.world)
            return spans, offset
        multiple = 2 if self.stage else 1
        total = self._joined_length(names)
        length = -(-total // (multiple * self.world)) * multiple
        for name, gap in zip(names, self._gaps(names), strict=True):
            first = max(offset, rank * length)
            last = min(offset + self.master(name).numel, (rank + 1) * length)
            if first < last:
                spans.append(_Span(name, first - offset, last - offset, first - rank * length))
            offset += self.master(name).numel + gap
        return spans, length
