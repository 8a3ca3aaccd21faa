"""Updates offloaded chunks a sub-group at a time, so that copies and disk I/O overlap the arithmetic.

    sub-group n + 1    read from the swap file
    sub-group n        updated
    sub-group n - 1    written back, and its weights copied to the device

A sub-group is a page-aligned range of a chunk's master, weights and states, and may cut through a parameter. The
optimizer is shown each piece as a parameter of its own, with the step count that the whole parameter had before.
That also bounds the fp32 copies which an optimizer without a kernel needs of lean state, on the device too.
"""

import collections
import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepspeed.ops.aio.files import aligned
from deepspeed.ops.moments import BLOCK, QuantizedMoment, address_of
from deepspeed.ops.whole import WholeTensorOptimizer

from ..offload.swap import Staged
from ..parameter import ShardedParameter
from .lean import Rounding
from .masters import Chunk, call_optimizer
from .shardable import ZeRORuntimeException

# The elements of a sub-group. A swapped one is smaller, because it needs staging buffers.
_SWAPPED_SIZE = 1 << 21
_HOST_SIZE = 1 << 24
_FEWEST_STAGED = 3
_MOST_STAGED = 6


class _Piece(NamedTuple):
    record: ShardedParameter
    in_range: slice
    in_sub_group: slice


class _SubGroup:
    def __init__(self, chunk: Chunk, span: slice, pieces: list[_Piece]) -> None:
        self.chunk = chunk
        self.span = span
        self.pieces = pieces
        self.staged: dict[Tensor, Staged] = {}

    def read(self) -> None:
        for array in (self.chunk.master, self.chunk.weights, *self.chunk.states.values()):
            self._stage(array)

    def _stage(self, array: Tensor) -> list[Staged]:
        parts = {array: self.span}
        if isinstance(array, QuantizedMoment):
            parts = {array.codes: self.span, array.scales: slice(self.span.start // BLOCK, self.span.stop // BLOCK)}
        for part, span in parts.items():
            if part not in self.staged:
                self.staged[part] = Staged(part[span])
        return [self.staged[part] for part in parts]

    def values(self, array: Tensor) -> Tensor:
        """This sub-group's range of one of the chunk's arrays, in memory."""
        parts = [staged.wait() for staged in self._stage(array)]
        if isinstance(array, QuantizedMoment):
            return QuantizedMoment(parts[0], parts[1], array.is_signed_moment)
        return parts[0]

    def write(self) -> None:
        for staged in self.staged.values():
            staged.wait()  # It may hold only the state of parameters that had no gradient.
            staged.store()

    def close(self) -> None:
        while self.staged:
            self.staged.popitem()[1].wait()


def _cut(chunk: Chunk, grads: Mapping[ShardedParameter, Tensor], limit: int) -> list[_SubGroup]:
    """The sub-groups that have a gradient."""
    size = min(aligned(limit) or _HOST_SIZE, _SWAPPED_SIZE if chunk.swapped else _HOST_SIZE)
    if chunk.form.quantized_moments:  # The scales must begin on a page too.
        size = BLOCK * aligned(size // BLOCK)
    pieces: dict[int, list[_Piece]] = collections.defaultdict(list)
    for record in chunk.records:
        first = record.position - chunk.start
        last = first + record.stop - record.start
        if record not in grads or first == last:
            continue
        for start in range(first - first % size, last, size):
            low = max(first, start)
            high = min(last, start + size)
            pieces[start].append(_Piece(record, slice(low - first, high - first), slice(low - start, high - start)))
    return [_SubGroup(chunk, slice(start, start + size), pieces[start]) for start in sorted(pieces)]


class SubGroupStep:
    """One step over some chunks. Inside `with`, call `update` on each, in the order given."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        masters: Mapping[ShardedParameter, Tensor],
        chunks: Sequence[Chunk],
        grads: Mapping[ShardedParameter, Tensor],
        factor: float,
        limit: int,
        rounding: Rounding | None,
    ) -> None:
        assert not isinstance(optimizer, WholeTensorOptimizer), "LAMB and Muon cannot be stepped in sub-groups"
        self._optimizer = optimizer
        self._masters = masters
        self._grads = grads
        self._factor = factor
        self._rounding = rounding
        self._group_of = {p: index for index, group in enumerate(optimizer.param_groups) for p in group["params"]}
        self._options: dict[int, dict[str, Any]] = {}  # What the optimizer made of each group; some count steps there.
        for chunk in chunks:
            for record in chunk.records:
                chunk.stow(record, optimizer.state.get(masters[record], {}))
        self._unread = collections.deque(sub_group for chunk in chunks for sub_group in _cut(chunk, grads, limit))
        self._reading: collections.deque[_SubGroup] = collections.deque()
        self._writing: collections.deque[_SubGroup] = collections.deque()
        buffers = max((chunk.offload.buffers for chunk in chunks if chunk.offload), default=0)
        self._most_staged = min(max(buffers, _FEWEST_STAGED), _MOST_STAGED)

    def __enter__(self) -> "SubGroupStep":
        self._read_ahead()
        return self

    def __exit__(self, *_: object) -> None:
        for index, options in self._options.items():
            self._optimizer.param_groups[index].update({k: v for k, v in options.items() if k != "params"})
        with contextlib.ExitStack() as stack:
            for sub_group in (*self._reading, *self._writing):
                stack.callback(sub_group.close)

    def _read_ahead(self) -> None:
        while self._unread and len(self._reading) < self._most_staged - 1:
            while len(self._reading) + len(self._writing) >= self._most_staged:
                self._writing.popleft().close()
            self._reading.append(self._unread.popleft())
            self._reading[-1].read()

    def update(self, chunk: Chunk) -> None:
        while self._reading and self._reading[0].chunk is chunk:
            sub_group = self._reading[0]
            self._step(sub_group)
            sub_group.write()
            chunk.push(sub_group.span)
            self._writing.append(self._reading.popleft())
            self._read_ahead()

    def _step(self, sub_group: _SubGroup) -> None:
        master = sub_group.values(sub_group.chunk.master)
        weights = sub_group.values(sub_group.chunk.weights)
        pieces = {
            master[piece.in_sub_group]: piece
            for piece in sub_group.pieces
            if self._masters[piece.record] in self._group_of
        }
        grads = {param: self._grads[piece.record][piece.in_range] for param, piece in pieces.items()}
        copies = (
            {} if weights.dtype == master.dtype else {p: weights[piece.in_sub_group] for p, piece in pieces.items()}
        )
        states = collections.defaultdict(
            dict, {param: self._state(sub_group, piece) for param, piece in pieces.items()}
        )
        with self._showing(pieces, states):
            call_optimizer(self._optimizer, grads, copies, [(master, weights)], self._factor, self._rounding_of(pieces))
        for param, piece in pieces.items():
            self._keep(sub_group, piece, states[param], param.shape)

    def _rounding_of(self, pieces: Mapping[Tensor, _Piece]) -> Rounding | None:
        if self._rounding is None:
            return None
        form, firsts = self._rounding
        counters = {param: firsts[self._masters[each.record]] + each.in_range.start for param, each in pieces.items()}
        return Rounding(form, counters)

    def _state(self, sub_group: _SubGroup, piece: _Piece) -> dict[str, Any]:
        master = self._masters[piece.record]
        return {
            key: sub_group.values(sub_group.chunk.state(key, value.dtype))[piece.in_sub_group]
            if self._is_elementwise(key, value, master.shape)
            else copy.deepcopy(value)
            for key, value in self._optimizer.state.get(master, {}).items()
        }

    def _keep(self, sub_group: _SubGroup, piece: _Piece, state: dict[str, Any], shape: torch.Size) -> None:
        for key, value in state.items():
            if self._is_elementwise(key, value, shape):
                array = sub_group.chunk.state(key, value.dtype)
                if address_of(place := sub_group.values(array)[piece.in_sub_group]) != address_of(value):
                    place.copy_(value)
                state[key] = sub_group.chunk.owned(piece.record, array)
        if state and piece.in_range.stop == len(master := self._masters[piece.record]):
            self._optimizer.state[master].update(state)

    def _is_elementwise(self, key: str, value: Any, shape: torch.Size) -> bool:
        if torch.is_tensor(value) and value.shape != shape and value.numel() != 1:
            raise ZeRORuntimeException(
                f"NVMe offload updates a parameter piece by piece, but {type(self._optimizer).__name__} keeps "
                f'{key!r}, which is neither a scalar nor one value for each element. Offload to "cpu" instead.'
            )
        return torch.is_tensor(value) and value.shape == shape

    @contextlib.contextmanager
    def _showing(self, pieces: Mapping[Tensor, _Piece], states: Any) -> Iterator[None]:
        optimizer = self._optimizer
        real = optimizer.param_groups, optimizer.state
        groups: dict[int, dict[str, Any]] = {}
        for param, piece in pieces.items():
            index = self._group_of[self._masters[piece.record]]
            groups.setdefault(index, {**real[0][index], "params": []})["params"].append(param)
        optimizer.param_groups = list(groups.values())
        optimizer.state = states
        try:
            yield
        finally:
            optimizer.param_groups, optimizer.state = real
            self._options |= {index: {**group, "params": None} for index, group in groups.items()}
