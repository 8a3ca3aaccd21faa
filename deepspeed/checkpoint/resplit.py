"""Reads a checkpoint at another tensor-parallel size: joins the saved slices of each tensor, and cuts it anew."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from deepspeed._utils.slices import Slice
from deepspeed.checkpoint.errors import CheckpointError
from deepspeed.checkpoint.state import Reader, SavedOptimizer, SavedParameter, SavedParameterState, SavedState
from deepspeed.checkpoint.stored import StoredTensor


@dataclasses.dataclass
class _Derived(StoredTensor):
    """A tensor that is computed from others. Any range of it depends on the whole of each source."""

    sources: Sequence[StoredTensor] = ()

    def verify(self, start: int = 0, stop: int | None = None) -> None:
        if start == stop:
            return
        for source in self.sources:
            source.verify()

    def read_into(self, target: torch.Tensor, start: int = 0) -> None:
        if target.numel():
            super().read_into(target, start)


def _values(tensor: StoredTensor) -> torch.Tensor:
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    tensor.read_into(values)
    return values


def _joined(tensors: Sequence[StoredTensor], slices: Sequence[Slice]) -> StoredTensor:
    def load() -> torch.Tensor:
        whole = torch.empty(slices[0].shape, dtype=tensors[0].dtype, device="cpu")
        for tensor, (_, dim, spans) in zip(tensors, slices, strict=True):
            pieces = _values(tensor).split([high - low for low, high in spans], dim)
            for piece, (low, high) in zip(pieces, spans, strict=True):
                whole.narrow(dim, low, high - low).copy_(piece)
        return whole

    return _Derived(slices[0].shape, tensors[0].dtype, load=load, sources=tensors)


def sliced(whole: StoredTensor, wanted: Slice | None) -> StoredTensor:
    """The wanted slice of a tensor. A tensor of the wrong shape is returned uncut, for the caller to report."""
    if wanted is None or whole.shape != wanted.shape:
        return whole
    return _Derived(wanted.local_shape, whole.dtype, load=lambda: wanted.take(_values(whole)), sources=[whole])


def _with_rows(whole: StoredTensor, rows: int) -> StoredTensor:
    """The tensor cut short, or padded with zeros."""

    def load() -> torch.Tensor:
        values = torch.zeros(rows, *whole.shape[1:], dtype=whole.dtype, device="cpu")
        whole.read_into(values[: whole.shape[0]])
        return values

    return _Derived((rows, *whole.shape[1:]), whole.dtype, load=load, sources=[whole])


def needs_padding(state: SavedState, reader: Reader) -> bool:
    """Whether the reader pads a vocabulary to another size than the checkpoint does."""
    saved = {name: state.parameter(name) for name in reader.shapes if state.patterns.vocabulary(name)}
    return any(each and each.tensor.shape != reader.shapes[name] for name, each in saved.items())


def resplit_by_patterns(parts: Sequence[SavedState], reader: Reader) -> SavedState:
    """Like `resplit`, for tensors that the client split by itself, and splits evenly now."""
    patterns = parts[0].patterns
    saved: list[dict[str, Slice]] = [{} for _ in parts]
    wanted = {}
    padded = set()
    shapes = {parts[0].aliases.get(key, key): shape for key, shape in reader.shapes.items()}
    weights = [part.unlisted | part.parameters for part in parts]
    for name in weights[0]:
        slices = patterns.slices(name, [each[name].tensor.shape for each in weights])
        if slices is None:
            continue
        for own, each in zip(saved, slices, strict=True):
            own[name] = each
        shape = shapes.get(name)
        rows = patterns.vocabulary(name)
        if rows and not reader.shapes:  # A converter gets the vocabulary without its padding.
            shape = (rows, *slices[0].shape[1:])
        if shape and (cut := patterns.slices(name, [shape] * (reader.parts or 1))):
            wanted[name] = cut[reader.part]
            if rows and wanted[name].shape[0] >= rows:
                padded.add(name)
    parts = [dataclasses.replace(part, slices=own) for part, own in zip(parts, saved, strict=True)]
    return resplit(parts, wanted, padded)


def resplit(parts: Sequence[SavedState], wanted: Mapping[str, Slice], padded: Collection[str] = ()) -> SavedState:
    """Join all `parts` of a checkpoint and cut out the wanted slices. Unsplit tensors come from the first part.

    padded: the parameters whose last rows are padding, of which the reader may have more or fewer.
    """
    first = parts[0]
    wanted = {first.aliases.get(key, key): each for key, each in wanted.items()}

    def convert(name: str, tensor_of: Callable[[int], StoredTensor]) -> StoredTensor:
        if name not in first.slices:
            return sliced(tensor_of(0), wanted.get(name))
        tensors = [tensor_of(index) for index in range(len(parts))]
        whole = _joined(tensors, [part.slices[name] for part in parts])
        return sliced(_with_rows(whole, wanted[name].shape[0]) if name in padded else whole, wanted.get(name))

    def state(name: str, entries: list[SavedParameterState]) -> SavedParameterState:
        if entries[0].ranges and (name in first.slices or name in wanted):
            raise CheckpointError(
                f"The optimizer's state of {name} is not one value for each element, so it cannot be split anew. Load "
                "it at the tensor-parallel size that saved it, or pass load_optimizer_states=False"
            )

        def moment(key: str, index: int) -> StoredTensor:
            return entries[index].elementwise[key]

        tensors = {key: convert(name, functools.partial(moment, key)) for key in entries[0].elementwise}
        return dataclasses.replace(entries[0], elementwise=tensors)

    def optimizer() -> SavedOptimizer | None:
        if not (saved := [each for part in parts if (each := part.optimizer())]):
            return None
        states = {name: state(name, [each.state[name] for each in saved]) for name in saved[0].state}
        return dataclasses.replace(saved[0], state=states)

    def weights(tables: list[dict[str, SavedParameter]]) -> dict[str, SavedParameter]:
        def weight(name: str, index: int) -> StoredTensor:
            return tables[index][name].tensor

        return {
            name: dataclasses.replace(saved, tensor=convert(name, functools.partial(weight, name)))
            for name, saved in tables[0].items()
        }

    parameters = weights([part.parameters for part in parts])
    unlisted = weights([part.unlisted for part in parts])
    return dataclasses.replace(first, parameters=parameters, unlisted=unlisted, optimizer=optimizer, slices={}, parts=1)
