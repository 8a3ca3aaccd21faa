"""Reads this package's format. A rank's file, and so its index, is opened only when something in it is needed."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deepspeed.checkpoint import manifest as schema
from deepspeed.checkpoint import runs
from deepspeed.checkpoint.errors import CheckpointError, damaged
from deepspeed.checkpoint.filesystem import checksum
from deepspeed.checkpoint.manifest import MANIFEST, Manifest
from deepspeed.checkpoint.patterns import Patterns
from deepspeed.checkpoint.state import Reader, SavedOptimizer, SavedParameter, SavedParameterState, SavedState
from deepspeed.checkpoint.stored import BLOCK_BYTES, Extent, StoredTensor, open_stored, read_exactly, verify_bytes
from deepspeed.checkpoint.upstream.names import model_file
from deepspeed.checkpoint.values import decode, named_dtype, unpickled

Restore = Callable[[Any], Any]


@dataclass(kw_only=True)
class _Indexed(StoredTensor):
    """A tensor whose pieces are found through the indexes of the ranks that wrote them."""

    source: "Ranges" = field(repr=False)
    record: schema.Tensor

    def overlapping(self, start: int, stop: int) -> list[Extent]:
        found = runs.pieces(self.record.runs, start, stop)
        return [Extent(first, last, self.source.file_of(rank), 0) for first, last, rank in found]

    def located(self, extent: Extent) -> Extent:
        place = self.source.index(extent.path).places.get(self.record.key)
        if place is None or place[:2] != extent[:2]:
            raise damaged(extent.path, f"its index lacks elements {extent.start} to {extent.stop} of {self.record.key}")
        offset = self.source.manifest.files[extent.path.name].head + place.offset
        return _checked(extent._replace(offset=offset, checksums=place.checksums), self)


def _checked(extent: Extent, tensor: StoredTensor) -> Extent:
    if len(extent.checksums) != -(-(extent.stop - extent.start) * tensor.dtype.itemsize // BLOCK_BYTES):
        raise damaged(extent.path.with_name(MANIFEST), f"a piece of {extent.path.name} has too many or few checksums")
    return extent


class _RangeStates(Mapping[tuple[int, int], Callable[[], dict[str, Any]]]):
    """One parameter's optimizer state by range, read from the index of the rank that had the range."""

    def __init__(self, holders: list[runs.Run], read: Callable[[list[int]], dict[str, Any]]) -> None:
        self._holders = holders
        self._read = read

    def __getitem__(self, span: tuple[int, int]) -> Callable[[], dict[str, Any]]:
        ranks = [rank for start, stop, rank in runs.pieces(self._holders, *span) if (start, stop) == span]
        if not ranks:
            raise KeyError(span)
        return functools.partial(self._read, ranks)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        seen = set()
        for start, stop, _ in runs.pieces(self._holders):
            if (start, stop) not in seen:
                seen.add((start, stop))
                yield start, stop

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return bool(self._holders)


class Ranges:
    """A checkpoint in this package's format, as a `reading.Source`."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self.paths = {name: folder / name for name in manifest.files}
        self.stages = manifest.stages
        self.width = len(manifest.parts) // manifest.stages
        self._indexes: dict[Path, schema.Index] = {}

    def open(self, reader: Reader, index: int) -> SavedState:
        manifest = self.manifest
        part = manifest.parts[index]
        position = reader.saved_rank(len(part.ranks))
        if not self._is_here(self._path(part.ranks[position].client)):
            here = (at for at, other in enumerate(part.ranks) if self._is_here(self._path(other.client)))
            position = next(here, position)
        rank = part.ranks[position]
        buffers, extra = self._replica(part, rank, reader)
        restore = self._restorer(part.stored, reader)
        slices = {name: record.slice for name, record in (part.unlisted | part.parameters).items() if record.slice}
        return SavedState(
            path=self.state_file(index, position),
            format=f"{schema.FORMAT} {manifest.version}",
            writer=manifest.writer,
            stage=manifest.stage,
            world=len(part.ranks),
            parts=self.width,
            model_parallel_size=len(manifest.parts),
            counters=manifest.counters,
            loader=manifest.loader,
            config=decode(manifest.config),
            keys=part.keys,
            parameters=self._parameters(part.parameters),
            aliases=part.aliases,
            unlisted=self._parameters(part.unlisted),
            excluded=part.excluded,
            remade=part.remade,
            slices=slices,
            joinable=manifest.joinable or (self.stages > 1 and bool(slices)),
            patterns=Patterns(decode(part.patterns)),
            buffers=buffers,
            extra=extra,
            optimizer=lambda: self._optimizer(part.optimizer, restore, reader) if part.optimizer else None,
            scheduler=lambda: restore(part.scheduler),
            client_state=lambda: self._client_state(rank.client),
            verify_files=self._verify_files,
        )

    def _replica(self, part: schema.Part, rank: schema.Rank, reader: Reader) -> tuple[dict[str, StoredTensor], dict]:
        """A rank's buffers and extra state, with those of the experts that it lacked."""
        buffers: dict[str, StoredTensor] = {}
        extra: dict[str, Callable[[], Any]] = {}
        lacking = set(part.keys).difference(part.parameters, part.aliases)
        for holder in (rank.replica, *part.lenders):
            if not lacking:
                break
            if self.manifest.version == 1:
                replica, stored = part.replicas[holder], part.stored
            elif holder == rank.replica or self._is_here(self.file_of(holder)):
                index = self.index(self.file_of(holder))
                replica, stored = index.replica or schema.Replica(buffers={}, extra={}), index.stored
            else:
                continue
            restore = self._restorer(stored, reader)
            buffers = self._tensors(replica.buffers) | buffers
            extra = {key: functools.partial(restore, value) for key, value in replica.extra.items()} | extra
            lacking = lacking.difference(buffers, extra)
        return buffers, extra

    def _restorer(self, stored: dict[str, schema.Tensor], reader: Reader) -> Restore:
        return lambda value: decode(value, lambda key: self._tensor(stored[key]).read(), reader.allow_pickle)

    def _is_here(self, path: Path) -> bool:
        return not self.manifest.node_local or path.exists()

    def state_file(self, part: int, position: int = 0) -> Path:
        """A file that has a rank's `client_state` at its top level: its model file, if that is there."""
        name = model_file(part, position if self.manifest.stage == 3 else None)
        if name in self.manifest.model_files and (self.folder / name).exists():
            return self.folder / name
        return self._path(self.manifest.parts[part].ranks[position].client)

    def file_of(self, rank: int) -> Path:
        return self._path(schema.tensor_file(rank, self.manifest.generation))

    def index(self, path: Path) -> schema.Index:
        if path not in self._indexes:
            self._indexes[path] = self._read_index(path)
        return self._indexes[path]

    def _read_index(self, path: Path) -> schema.Index:
        try:
            return schema.Index.model_validate(json.loads(self.verify_file(path.name)))
        except ValueError as error:
            raise damaged(path, f"its index cannot be read ({type(error).__name__})") from None

    def verify_file(self, name: str) -> bytes:
        """Check the file's size, and all its bytes that are not tensors. Returns those of its index."""
        path = self._path(name)
        record = self.manifest.files[name]
        with open_stored(path) as file:
            size = file.seek(0, 2)
            if size != record.size:
                cause = "truncated" if size < record.size else "extended"
                raise damaged(path, f"it has {size} bytes, not {record.size} ({cause}, or from another save)")
            verify_bytes(file, 0, record.head, record.checksum)
            if record.index is None:
                return b""
            index = memoryview(bytearray(min(record.index[0], size)))
            file.seek(size - len(index))
            read_exactly(file, index)
        if checksum(index) != record.index[1]:
            raise damaged(path, "its index fails its checksum (altered, or from another save)")
        return bytes(index)

    def tensors(self) -> list[StoredTensor]:
        """Every tensor of every part and rank, but for those that only a damaged index names."""
        records: list[schema.Tensor] = []
        for part in self.manifest.parts:
            records += [parameter.tensor for parameter in (*part.parameters.values(), *part.unlisted.values())]
            records += [tensor for replica in part.replicas for tensor in replica.buffers.values()]
            if part.optimizer:
                for state in part.optimizer.state.values():
                    records += state.elementwise.values()
            records += part.stored.values()
        for path in (path for name, path in self.paths.items() if self.manifest.files[name].index):
            with contextlib.suppress(CheckpointError):
                index = self.index(path)
                records += [*index.stored.values(), *(index.replica.buffers.values() if index.replica else ())]
        return [self._tensor(record) for record in records]

    def _verify_files(self, rank: int, world: int) -> None:
        if self.manifest.node_local:
            # Other nodes' files are not visible here. If one of them is needed, reading it raises the error.
            names = [name for name, path in self.paths.items() if path.exists()]
        else:
            names = list(self.paths)[rank::world]
        for name in names:
            self.verify_file(name)

    def _path(self, name: str) -> Path:
        if name not in self.paths:
            raise damaged(self.folder / MANIFEST, f"it uses {name} without listing it")
        return self.paths[name]

    def _tensor(self, record: schema.Tensor) -> StoredTensor:
        if self.manifest.version > 1:
            return _Indexed(tuple(record.shape), named_dtype(record.dtype), source=self, record=record)
        tensor = StoredTensor(tuple(record.shape), named_dtype(record.dtype))
        for start, stop, file, offset, checksums in record.pieces:
            tensor.extents.append(_checked(Extent(start, stop, self._path(file), offset, checksums), tensor))
        return tensor

    def _tensors(self, records: dict[str, schema.Tensor]) -> dict[str, StoredTensor]:
        return {name: self._tensor(record) for name, record in records.items()}

    def _parameters(self, records: dict[str, schema.Parameter]) -> dict[str, SavedParameter]:
        return {
            name: SavedParameter(self._tensor(record.tensor), named_dtype(record.dtype), record.kind == "trained")
            for name, record in records.items()
        }

    def _optimizer(self, record: schema.Optimizer, restore: Restore, reader: Reader) -> SavedOptimizer:
        def read_range(name: str, ranks: list[int]) -> dict[str, Any]:
            paths = [self.file_of(rank) for rank in ranks]
            index = self.index(next(filter(self._is_here, paths), paths[0]))
            return self._restorer(index.stored, reader)(index.ranges[name].values)

        def ranges(name: str, entry: schema.ParameterState) -> Mapping:
            if entry.holders:
                return _RangeStates(entry.holders, functools.partial(read_range, name))
            return {(start, stop): functools.partial(restore, values) for start, stop, values in entry.ranges}

        state = {
            name: SavedParameterState(
                self._tensors(entry.elementwise), restore(entry.values or {}), ranges(name, entry)
            )
            for name, entry in record.state.items()
        }
        groups = [(group.names, restore(group.options)) for group in record.groups]
        return SavedOptimizer(record.type, groups, state, *map(restore, (record.values, record.scaler, record.extra)))

    def _client_state(self, name: str) -> dict[str, Any]:
        self.verify_file(name)
        with open_stored(self._path(name)) as file:
            return unpickled(file.read())
