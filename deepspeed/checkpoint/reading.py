"""Opens a checkpoint folder, ours or upstream's."""

from pathlib import Path

from deepspeed._utils.logging import warn_once
from deepspeed.checkpoint import manifest as schema
from deepspeed.checkpoint.errors import CheckpointError
from deepspeed.checkpoint.filesystem import current_bytes, names_in
from deepspeed.checkpoint.folder import UPSTREAM_FILE
from deepspeed.checkpoint.manifest import MANIFEST, Manifest
from deepspeed.checkpoint.ranges import Ranges
from deepspeed.checkpoint.resplit import resplit
from deepspeed.checkpoint.state import Reader, SavedState


def manifest_bytes(folder: Path) -> bytes | None:
    return current_bytes(folder / MANIFEST)


def open_checkpoint(folder: Path, reader: Reader) -> SavedState:
    return open_with(manifest_bytes(folder), folder, reader)


def open_with(manifest_data: bytes | None, folder: Path, reader: Reader) -> SavedState:
    """Open a checkpoint whose manifest has been read. One without a manifest is upstream's."""
    if manifest_data is None:
        from deepspeed.checkpoint.upstream.reading import open_upstream

        parts = [open_upstream(folder, reader)]
    else:
        record = schema.parse(manifest_data, folder / MANIFEST)
        if (reader.rank, reader.part, reader.stage) == (0, 0, 0) and _holds_upstreams_files(folder, record):
            warn_once(f"{folder} also holds files in upstream's format. They are ignored while {MANIFEST} is there")
        parts = Ranges(folder, record).parts_for(reader)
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


def _holds_upstreams_files(folder: Path, record: Manifest) -> bool:
    names = list(filter(UPSTREAM_FILE.fullmatch, names_in(folder)))
    if any(name not in record.model_files for name in names):
        return True
    # At stage 0 upstream writes only a file whose name we use too.
    return any((folder / name).stat().st_size != record.model_files[name] for name in names[:1])
