"""Updates offloaded chunks a slab at a time, so that copies and disk I/O overlap the arithmetic.

    slab n + 1    read from the swap file
    slab n        updated
    slab n - 1    written back, and its weights copied to the device

A slab is a page-aligned range of a chunk's master, weights and states, and may cut through a parameter. The optimizer
is shown each piece as a parameter of its own, with the step count that the whole parameter had before the step.
"""

import collections
import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepspeed.ops.aio.files import aligned
from deepspeed.ops.whole import WholeTensorOptimizer

from .chunk import Chunk, call_optimizer
from .offload import position
from .slot import Slot
from .swap import Staged
from .utils import ZeRORuntimeException

# In elements. Swapped slabs are smaller because each needs staging buffers.
_SWAPPED_SLAB, _HOST_SLAB = 1 << 21, 1 << 24
_FEWEST_STAGED, _MOST_STAGED = 3, 6


class _Piece(NamedTuple):
    slot: Slot
    in_slot: slice
    in_slab: slice


class _Slab:
    def __init__(self, chunk: Chunk, span: slice, pieces: list[_Piece]) -> None:
        self.chunk, self.span, self.pieces = chunk, span, pieces
        self.staged: dict[Tensor, Staged] = {}

    def read(self) -> None:
        for array in (self.chunk.master, self.chunk.weights, *self.chunk.states.values()):
            self._stage(array)

    def _stage(self, array: Tensor) -> Staged:
        if array not in self.staged:
            self.staged[array] = Staged(array[self.span])
        return self.staged[array]

    def values(self, array: Tensor) -> Tensor:
        return self._stage(array).wait()

    def write(self) -> None:
        for array in self.staged:
            self.values(array)  # It may hold only the state of parameters that had no gradient.
            self.staged[array].store()

    def close(self) -> None:
        while self.staged:
            self.staged.popitem()[1].wait()


def _cut(chunk: Chunk, grads: Mapping[Slot, Tensor], limit: int) -> list[_Slab]:
    """The slabs that have a gradient."""
    size = min(aligned(limit) or _HOST_SLAB, _SWAPPED_SLAB if chunk.swapped else _HOST_SLAB)
    pieces: dict[int, list[_Piece]] = collections.defaultdict(list)
    for slot in chunk.slots:
        first = position(slot) - chunk.start
        last = first + slot.stop - slot.start
        for start in range(first - first % size, last, size) if slot in grads and first < last else ():
            low, high = max(first, start), min(last, start + size)
            pieces[start].append(_Piece(slot, slice(low - first, high - first), slice(low - start, high - start)))
    return [_Slab(chunk, slice(start, start + size), pieces[start]) for start in sorted(pieces)]


class SlabStep:
    """One step over some chunks. Inside `with`, call `update` on each, in the order given."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        masters: Mapping[Slot, Tensor],
        chunks: Sequence[Chunk],
        grads: Mapping[Slot, Tensor],
        factor: float,
        limit: int,
    ) -> None:
        assert not isinstance(optimizer, WholeTensorOptimizer), "LAMB and Muon cannot be stepped in slabs"
        self._optimizer, self._masters, self._grads, self._factor = optimizer, masters, grads, factor
        self._group_of = {p: index for index, group in enumerate(optimizer.param_groups) for p in group["params"]}
        self._options: dict[int, dict[str, Any]] = {}  # What the optimizer made of each group; some count steps there.
        for chunk in chunks:
            for slot in chunk.slots:
                chunk.stow(slot, optimizer.state.get(masters[slot], {}))
        self._unread = collections.deque(slab for chunk in chunks for slab in _cut(chunk, grads, limit))
        self._reading: collections.deque[_Slab] = collections.deque()
        self._writing: collections.deque[_Slab] = collections.deque()
        buffers = max(chunk.offload.buffers for chunk in chunks if chunk.offload)
        self._most_staged = min(max(buffers, _FEWEST_STAGED), _MOST_STAGED)

    def __enter__(self) -> "SlabStep":
        self._read_ahead()
        return self

    def __exit__(self, *_: object) -> None:
        for index, options in self._options.items():
            self._optimizer.param_groups[index].update({k: v for k, v in options.items() if k != "params"})
        with contextlib.ExitStack() as stack:
            for slab in (*self._reading, *self._writing):
                stack.callback(slab.close)

    def _read_ahead(self) -> None:
        while self._unread and len(self._reading) < self._most_staged - 1:
            while len(self._reading) + len(self._writing) >= self._most_staged:
                self._writing.popleft().close()
            self._reading.append(self._unread.popleft())
            self._reading[-1].read()

    def update(self, chunk: Chunk) -> None:
        while self._reading and self._reading[0].chunk is chunk:
            slab = self._reading[0]
            self._step(slab)
            slab.write()
            chunk.push(slab.span)
            self._writing.append(self._reading.popleft())
            self._read_ahead()

    def _step(self, slab: _Slab) -> None:
        master, weights = slab.values(slab.chunk.master), slab.values(slab.chunk.weights)
        pieces = {master[piece.in_slab]: piece for piece in slab.pieces if self._masters[piece.slot] in self._group_of}
        grads = {param: self._grads[piece.slot][piece.in_slot] for param, piece in pieces.items()}
        copies = {} if weights.dtype == master.dtype else {p: weights[piece.in_slab] for p, piece in pieces.items()}
        states = collections.defaultdict(dict, {param: self._state(slab, piece) for param, piece in pieces.items()})
        with self._showing(pieces, states):
            call_optimizer(self._optimizer, grads, copies, [(master, weights)], self._factor)
        for param, piece in pieces.items():
            self._keep(slab, piece, states[param], param.shape)

    def _state(self, slab: _Slab, piece: _Piece) -> dict[str, Any]:
        master = self._masters[piece.slot]
        return {
            key: slab.values(slab.chunk.state(key, value.dtype))[piece.in_slab]
            if self._is_elementwise(key, value, master.shape)
            else copy.deepcopy(value)
            for key, value in self._optimizer.state.get(master, {}).items()
        }

    def _keep(self, slab: _Slab, piece: _Piece, state: dict[str, Any], shape: torch.Size) -> None:
        for key, value in state.items():
            if self._is_elementwise(key, value, shape):
                array = slab.chunk.state(key, value.dtype)
                if (place := slab.values(array)[piece.in_slab]).data_ptr() != value.data_ptr():
                    place.copy_(value)
                state[key] = slab.chunk.owned(piece.slot, array)
        if state and piece.in_slot.stop == len(master := self._masters[piece.slot]):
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
            index = self._group_of[self._masters[piece.slot]]
            groups.setdefault(index, {**real[0][index], "params": []})["params"].append(param)
        optimizer.param_groups, optimizer.state = list(groups.values()), states
        try:
            yield
        finally:
            optimizer.param_groups, optimizer.state = real
            self._options |= {index: {**group, "params": None} for index, group in groups.items()}
