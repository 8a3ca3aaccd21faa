"""Opens a checkpoint folder, ours or upstream's, and fits its model-parallel parts to the reader's layout."""

from pathlib import Path
from typing import Protocol

from deepspeed._utils.logging import warn_once
from deepspeed.checkpoint import manifest as schema
from deepspeed.checkpoint.errors import CheckpointError
from deepspeed.checkpoint.filesystem import current_bytes, names_in
from deepspeed.checkpoint.folder import UPSTREAM_FILE
from deepspeed.checkpoint.manifest import MANIFEST, Manifest
from deepspeed.checkpoint.ranges import Ranges
from deepspeed.checkpoint.renaming import under_keys
from deepspeed.checkpoint.resplit import needs_padding, resplit, resplit_by_patterns
from deepspeed.checkpoint.stages import join_stages
from deepspeed.checkpoint.state import Reader, SavedState


class Source(Protocol):
    """A checkpoint in some format. Its parts are numbered stage by stage, and each stage has `width` of them."""

    stages: int
    width: int

    def open(self, reader: Reader, index: int) -> SavedState: ...


def manifest_bytes(folder: Path) -> bytes | None:
    return current_bytes(folder / MANIFEST)


def open_checkpoint(folder: Path, reader: Reader) -> SavedState:
    return open_with(manifest_bytes(folder), folder, reader)


def open_with(manifest_data: bytes | None, folder: Path, reader: Reader) -> SavedState:
    """Open a checkpoint whose manifest has been read. One without a manifest is upstream's."""
    if manifest_data is None:
        from deepspeed.checkpoint.upstream.reading import Upstream

        return _fitted(Upstream(folder, reader), reader)
    record = schema.parse(manifest_data, folder / MANIFEST)
    if (reader.rank, reader.part, reader.stage) == (0, 0, 0) and _holds_upstreams_files(folder, record):
        warn_once(f"{folder} also holds files in upstream's format. They are ignored while {MANIFEST} is there")
    return _fitted(Ranges(folder, record), reader)


def _fitted(source: Source, reader: Reader) -> SavedState:
    """The reader's own part if it was split as the reader is, and otherwise all parts, joined and cut anew."""
    width = source.width
    own = _all_stages(source, reader, reader.part % width)

    def parts() -> list[SavedState]:
        return [own if index == reader.part % width else _all_stages(source, reader, index) for index in range(width)]

    if reader.slices is not None:
        kept = {key: part for key, part in reader.slices.items() if key in own.parameters or key in own.unlisted}
        is_alike = kept.items() <= own.slices.items() if reader.stages > 1 else kept == own.slices
        if width == 1 or (own.joinable and not (reader.parts == width and is_alike)):
            return resplit(parts(), reader.slices)
    elif own.joinable and reader.parts in (None, 1):
        whole = resplit(parts(), {})
        whole.parts = reader.parts or width
        return whole
    elif own.joinable:
        raise CheckpointError(f"AutoTP split {own.path.parent}, and cannot tell how this model's own layers are split")
    if reader.parts is None:
        return own
    if own.patterns and not own.has_clients_form and (reader.parts != width or needs_padding(own, reader)):
        return resplit_by_patterns(parts(), reader)
    if reader.parts != width:
        raise CheckpointError(
            f"{own.path.parent} was saved at model-parallel size {width} and cannot be read at size {reader.parts}: "
            "only the client knows how it split its tensors"
        )
    return own


def _all_stages(source: Source, reader: Reader, index: int) -> SavedState:
    stages = [source.open(reader, stage * source.width + index) for stage in range(source.stages)]
    stages = [under_keys(stage, reader.keys_by_path) for stage in stages]
    own = reader.stage if reader.stages == len(stages) else None
    return join_stages(stages, own, reader.groups) if len(stages) > 1 else stages[0]


def _holds_upstreams_files(folder: Path, record: Manifest) -> bool:
    names = list(filter(UPSTREAM_FILE.fullmatch, names_in(folder)))
    if any(name not in record.model_files for name in names):
        return True
    # At stage 0 upstream writes only a file whose name we use too.
    return any((folder / name).stat().st_size != record.model_files[name] for name in names[:1])
