"""Reads this rank's run of a stack of experts. A run is a range of the flattened stack, so no other expert is read."""

import dataclasses
from collections.abc import Iterable

import torch

from deepspeed.checkpoint.errors import CheckpointError
from deepspeed.checkpoint.inventory import LiveParameter
from deepspeed.checkpoint.state import SavedOptimizer, SavedParameter, SavedParameterState, SavedState
from deepspeed.checkpoint.stored import StoredTensor


@dataclasses.dataclass(kw_only=True)
class _Run(StoredTensor):
    """The elements of `whole` from `offset` on. Unlike the result of `cut`, it keeps the checksums."""

    whole: StoredTensor
    offset: int

    def verify(self, start: int = 0, stop: int | None = None) -> None:
        self.whole.verify(self.offset + start, self.offset + (self.numel if stop is None else stop))

    def read_into(self, target: torch.Tensor, start: int = 0) -> None:
        self.whole.read_into(target, self.offset + start)


def own_experts(whole: StoredTensor, parameter: LiveParameter) -> StoredTensor:
    """The part of a saved tensor that the parameter has. One of the wrong shape is left for the caller to report."""
    if parameter.saved_shape == parameter.shape or whole.shape != parameter.saved_shape:
        return whole
    return _Run(parameter.shape, whole.dtype, whole=whole, offset=parameter.saved_offset)


def with_own_experts(state: SavedState, parameters: Iterable[LiveParameter]) -> SavedState:
    """A checkpoint as it would be if the model had only this rank's experts."""
    divided = [each for each in parameters if each.saved_shape != each.shape]
    by_name = {state.aliases.get(key, key): each for each in divided for key in each.keys or [each.name]}
    if not by_name:
        return state

    def weights(saved: dict[str, SavedParameter]) -> dict[str, SavedParameter]:
        result = dict(saved)
        for name in saved.keys() & by_name.keys():
            _check_shape(name, saved[name].tensor, by_name[name])
            result[name] = dataclasses.replace(saved[name], tensor=own_experts(saved[name].tensor, by_name[name]))
        return result

    def optimizer() -> SavedOptimizer | None:
        if (saved := state.optimizer()) is None:
            return None
        own = {name: _own_state(entry, by_name[name]) for name, entry in saved.state.items() if name in by_name}
        return dataclasses.replace(saved, state=saved.state | own)

    return dataclasses.replace(
        state, parameters=weights(state.parameters), unlisted=weights(state.unlisted), optimizer=optimizer
    )


def _check_shape(name: str, saved: StoredTensor, parameter: LiveParameter) -> None:
    """A stack that is as small as this rank's run would otherwise load, and give all ranks the same experts."""
    if saved.shape != parameter.saved_shape:
        raise CheckpointError(
            f"{name} was saved with the shape {list(saved.shape)}, but here the experts of all ranks make "
            f"{list(parameter.saved_shape)}"
        )


def _own_state(entry: SavedParameterState, parameter: LiveParameter) -> SavedParameterState:
    offset = parameter.saved_offset
    ranges = {
        (start - offset, stop - offset): entry.ranges[start, stop]
        for start, stop in entry.ranges
        if start < offset + parameter.numel and stop > offset
    }
    elementwise = {key: own_experts(tensor, parameter) for key, tensor in entry.elementwise.items()}
    return SavedParameterState(elementwise, entry.values, ranges)
