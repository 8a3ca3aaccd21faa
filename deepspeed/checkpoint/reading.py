"""Opens a checkpoint folder, ours or upstream's."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from deepspeed._utils.logging import warn_once
from deepspeed.checkpoint import manifest as schema
from deepspeed.checkpoint.errors import CheckpointError, damaged
from deepspeed.checkpoint.folder import UPSTREAM_FILE, names_in
from deepspeed.checkpoint.manifest import MANIFEST, Manifest
from deepspeed.checkpoint.resplit import resplit
from deepspeed.checkpoint.stages import join_stages
from deepspeed.checkpoint.state import Reader, SavedOptimizer, SavedParameter, SavedParameterState, SavedState
from deepspeed.checkpoint.stored import BLOCK_BYTES, Extent, StoredTensor, open_stored, verify_bytes
from deepspeed.checkpoint.values import decode, named_dtype, unpickled


def manifest_bytes(folder: Path) -> bytes | None:
    return (folder / MANIFEST).read_bytes() if (folder / MANIFEST).is_file() else None


def open_checkpoint(folder: Path, reader: Reader, manifest_data: bytes | None = None) -> SavedState:
    manifest_data = manifest_bytes(folder) if manifest_data is None else manifest_data
    if manifest_data is None:
        from deepspeed.checkpoint.upstream.reading import open_upstream

        parts = [open_upstream(folder, reader)]
    else:
        if any(map(UPSTREAM_FILE.fullmatch, names_in(folder))):
            warn_once(f"{folder} also holds files in upstream's format. They are ignored while {MANIFEST} is there")
        parts = Ranges(folder, schema.parse(manifest_data, folder / MANIFEST)).parts_for(reader)
    state = parts[0]
    if len(parts) > 1 or (state.parts == 1 and reader.slices is not None):
        state = resplit(parts, reader.slices or {})
        if reader.slices is not None:
            return state
        state.parts = len(parts) if reader.parts is None else 1
    if reader.parts not in (None, state.parts):
        raise CheckpointError(
            f"{folder} was saved at model-parallel size {state.parts} and cannot be read at size {reader.parts}: "
            "only the client knows how it split its tensors"
        )
    return state


class Ranges:
    """A checkpoint in this package's format."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self.paths = {name: folder / name for name in manifest.files}
        self.width = len(manifest.parts) // manifest.stages

    def parts_for(self, reader: Reader) -> list[SavedState]:
        """The reader's own part, or all parts if they were split differently than it needs and can be joined."""
        count = self.width
        stages = self.manifest.stages
        own = self._open_stages(reader, reader.part % count)
        kept = {key: part for key, part in (reader.slices or {}).items() if key in own.parameters}
        same = kept.items() <= own.slices.items() if reader.stages > 1 else kept == own.slices
        joinable = self.manifest.joinable or (stages > 1 and own.slices)
        if not joinable or (reader.slices is not None and reader.parts == count and same):
            return [own]
        return [self._open_stages(reader, index) for index in range(count)]

    def _open_stages(self, reader: Reader, index: int) -> SavedState:
        stages = [self._open(reader, each) for each in range(index, len(self.manifest.parts), self.width)]
        own = reader.stage if reader.stages == len(stages) else 0
        return join_stages(stages, own, reader.groups) if len(stages) > 1 else stages[0]

    def _open(self, reader: Reader, index: int) -> SavedState:
        manifest = self.manifest
        part = manifest.parts[index]
        rank = part.ranks[reader.saved_rank(len(part.ranks))]
        if manifest.node_local and not self._path(rank.client).exists():
            rank = next((other for other in part.ranks if self._path(other.client).exists()), rank)
        replica = part.replicas[rank.replica]

        def restore(value: Any) -> Any:
            return decode(value, lambda key: self._tensor(part.stored[key]).read(), reader.allow_pickle)

        return SavedState(
            path=self._path(rank.client),
            format=f"{schema.FORMAT} {schema.VERSION}",
            writer=manifest.writer,
            stage=manifest.stage,
            world=len(part.ranks),
            parts=self.width,
            counters=manifest.counters,
            loader=manifest.loader,
            config=decode(manifest.config),
            keys=part.keys,
            parameters=self._parameters(part.parameters),
            aliases=part.aliases,
            unlisted=self._parameters(part.unlisted),
            excluded=part.excluded,
            slices={name: record.slice for name, record in part.parameters.items() if record.slice},
            buffers=self._tensors(replica.buffers),
            extra={key: functools.partial(restore, value) for key, value in replica.extra.items()},
            optimizer=lambda: self._optimizer(part.optimizer, restore) if part.optimizer else None,
            scheduler=lambda: restore(part.scheduler),
            client_state=lambda: self._client_state(rank.client),
            verify_files=self._verify_files,
        )

    def verify_file(self, name: str) -> None:
        """Check the file's size, and its bytes up to where the tensors begin."""
        path = self._path(name)
        record = self.manifest.files[name]
        with open_stored(path) as file:
            size = file.seek(0, 2)
            if size != record.size:
                cause = "truncated" if size < record.size else "extended"
                raise damaged(path, f"it has {size} bytes, not {record.size} ({cause}, or from another save)")
            verify_bytes(file, 0, record.head, record.checksum)

    def tensors(self) -> list[StoredTensor]:
        """Every tensor of every part and rank."""
        records: list[schema.Tensor] = []
        for part in self.manifest.parts:
            records += [parameter.tensor for parameter in (*part.parameters.values(), *part.unlisted.values())]
            records += [tensor for replica in part.replicas for tensor in replica.buffers.values()]
            if part.optimizer:
                for state in part.optimizer.state.values():
                    records += state.elementwise.values()
            records += part.stored.values()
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
        tensor = StoredTensor(tuple(record.shape), named_dtype(record.dtype))
        for start, stop, file, offset, checksums in record.pieces:
            if len(checksums) != -(-(stop - start) * tensor.dtype.itemsize // BLOCK_BYTES):
                raise damaged(self.folder / MANIFEST, f"a piece of {file} has the wrong number of checksums")
            tensor.extents.append(Extent(start, stop, self._path(file), offset, checksums))
        return tensor

    def _tensors(self, records: dict[str, schema.Tensor]) -> dict[str, StoredTensor]:
        return {name: self._tensor(record) for name, record in records.items()}

    def _parameters(self, records: dict[str, schema.Parameter]) -> dict[str, SavedParameter]:
        return {
            name: SavedParameter(self._tensor(record.tensor), named_dtype(record.dtype), record.kind == "trained")
            for name, record in records.items()
        }

    def _optimizer(self, record: schema.Optimizer, restore: Callable[[Any], Any]) -> SavedOptimizer:
        state = {
            name: SavedParameterState(
                self._tensors(entry.elementwise),
                restore(entry.values),
                {(start, stop): functools.partial(restore, values) for start, stop, values in entry.ranges},
            )
            for name, entry in record.state.items()
        }
        groups = [(group.names, restore(group.options)) for group in record.groups]
        return SavedOptimizer(record.type, groups, state, *map(restore, (record.values, record.scaler, record.extra)))

    def _client_state(self, name: str) -> dict[str, Any]:
        self.verify_file(name)
        return unpickled(self._path(name).read_bytes())
