"""Tags, and finding the checkpoint that a path and a tag stand for."""

import os
import re
from pathlib import Path, PurePath

from deepspeed.checkpoint.errors import CheckpointError, damaged, missing
from deepspeed.checkpoint.filesystem import current_bytes, names_in
from deepspeed.checkpoint.manifest import DATA_FILE, FORMAT, MANIFEST

PathLike = str | os.PathLike[str]

LATEST = "latest"
LATEST_UNIVERSAL = "latest_universal"
SCRIPT = "zero_to_fp32.py"
STAGING_PREFIX = ".partial-"
UPSTREAM_FILE = re.compile(
    r"(bf16_)?(zero_pp_rank_\d+_?|expp_rank_\d+_|(layer_\d+_)?expert_\d+_)?mp_rank_\d+_?(model|optim)_states\.pt"
    r"|layer_\d+-([\w-]+-)?model_states\.pt"
)


def checked_tag(tag: object) -> str:
    text = str(tag)
    if PurePath(text).is_absolute() or ".." in PurePath(text).parts or "\0" in text:
        raise ValueError(f"The checkpoint tag {text!r} points outside the checkpoint folder")
    return text


def checked_new_tag(tag: object) -> str:
    text = checked_tag(tag)
    first = next(iter(PurePath(text).parts), "")
    if first in ("", LATEST, LATEST_UNIVERSAL, SCRIPT) or first.startswith(STAGING_PREFIX) or text != text.strip():
        raise ValueError(f"{text!r} cannot be a checkpoint tag: it is empty, reserved or has space at its ends")
    return text


def holds_checkpoint(root: Path, tag: str) -> bool:
    folder = root / tag
    data = current_bytes(folder / MANIFEST)
    names = names_in(folder)
    has_data = any(map(DATA_FILE.fullmatch, names))
    if data is not None and (has_data or FORMAT.encode() in data[:64]):
        return True
    if any(map(UPSTREAM_FILE.fullmatch, names)):
        return True
    # Without a manifest, data files are either a first save that never committed, or a checkpoint that lost it.
    beside = names_in(root) + names_in(folder.parent) if has_data else []
    if has_data and not any(name.startswith(STAGING_PREFIX) for name in beside):
        if current_bytes(folder / MANIFEST) is None:
            raise missing(folder / MANIFEST)
        return True  # Its save has just finished.
    return False


def find_tag(root: Path, tag: object = None, universal: bool = False) -> str | None:
    """The folder to load, relative to `root`; None if there is nothing to load."""
    if tag is not None:
        if holds_checkpoint(root, checked_tag(tag)):
            return str(tag)
        root_is_the_tag = root.name == str(tag) and holds_checkpoint(root, ".")
        return "." if root_is_the_tag else None
    pointers = (LATEST_UNIVERSAL, LATEST) if universal else (LATEST,)
    for pointer in pointers:
        if (named := tag_in(root / pointer)) is not None:
            if not holds_checkpoint(root, named):
                raise CheckpointError(f"{root / pointer} names the checkpoint {named!r}, which is missing from {root}")
            return named
    if holds_checkpoint(root, "."):
        return "."
    if universal:
        raise ValueError(f"checkpoint.load_universal is set, but {root} has neither {LATEST_UNIVERSAL} nor {LATEST}")
    return None


def tag_in(pointer: Path) -> str | None:
    """The tag that a file such as `latest` names, or None if there is no such file."""
    data = current_bytes(pointer)
    if data is None:
        return None
    tag = checked_tag(data.decode("utf-8-sig", errors="replace").strip())
    if not tag:
        raise damaged(pointer, "it is empty")
    return tag


def nothing_to_load(root: Path, tag: object) -> str:
    if root.is_file():
        return f"{root} is a file, and a checkpoint is a folder"
    tags = [name for name in names_in(root) if (root / name / MANIFEST).is_file()]
    wanted = f"no checkpoint tagged {str(tag)!r}" if tag is not None else f"no checkpoint and no {LATEST!r} file"
    return f"There is {wanted} in {root}" + (f"; it has the tags {tags}" if tags else "")


def find_folder(root: PathLike, tag: object = None) -> Path:
    """Like `find_tag`, but it returns a path, and raises if there is nothing to load."""
    found = find_tag(Path(root), tag)
    if found is None:
        raise FileNotFoundError(nothing_to_load(Path(root), tag))
    return Path(root) / found
