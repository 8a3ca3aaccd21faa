"""Chooses between `latest_universal` and `latest`. A job's config keeps `load_universal` long after it has moved on."""

from pathlib import Path

from deepspeed._utils.logging import logger
from deepspeed.checkpoint.errors import CheckpointError
from deepspeed.checkpoint.folder import LATEST, LATEST_UNIVERSAL, find_tag, tag_in
from deepspeed.checkpoint.manifest import MANIFEST
from deepspeed.checkpoint.reading import open_checkpoint
from deepspeed.checkpoint.state import Reader


def find_newest_tag(root: Path, tag: object, universal: bool) -> str | None:
    """Like `find_tag`, but it passes over a universal checkpoint that a later save has outdated."""
    if universal and tag is None and _universal_is_stale(root):
        tag = find_tag(root)
        logger.warning(
            f"Loading {tag!r}, which is newer than what {root / LATEST_UNIVERSAL} names. Pass `tag` to load another"
        )
    return find_tag(root, tag, universal)


def _universal_is_stale(root: Path) -> bool:
    if not ((root / LATEST).is_file() and (root / LATEST_UNIVERSAL).is_file()):
        return False
    saved = _target(root / LATEST)
    converted = _target(root / LATEST_UNIVERSAL)
    if saved is None:
        return False
    # A run may count its steps from zero again, so a later save can have fewer. Times are not trusted for a save in
    # upstream's format: it is most likely the conversion's source, and may be in a layout that cannot be read here.
    is_later = (root / LATEST).stat().st_mtime_ns > (root / LATEST_UNIVERSAL).stat().st_mtime_ns
    if (saved / MANIFEST).is_file() and (is_later or converted is None):
        return True
    # Copying a folder gives its files new times in any order, so the steps have the last word.
    saved_steps = _steps(saved)
    if saved_steps is None:
        return False
    if converted is None:
        return True
    converted_steps = _steps(converted)
    return converted_steps is not None and saved_steps > converted_steps


def _target(pointer: Path) -> Path | None:
    try:
        tag = tag_in(pointer)
    except (CheckpointError, ValueError):
        return None
    return pointer.parent / tag if tag and (pointer.parent / tag).is_dir() else None


def _steps(folder: Path) -> int | None:
    try:
        return open_checkpoint(folder, Reader(parts=None)).counters.get("global_steps")
    except CheckpointError:
        return None
