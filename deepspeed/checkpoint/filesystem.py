"""File operations that hold on the storage of real clusters.

The habit                        Seen in                      The answer
No rename                        Mountpoint for S3            `move` copies, and `replace_bytes` keeps a spare
"Not found" is remembered        NFS, for up to a minute      `appears` believes the folder's listing
Files are written once, in order Object stores                Nothing here appends to a file or seeks in it
"""

import contextlib
import errno
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

from deepspeed._utils.logging import warn_once

# How file systems say that they cannot rename this at all. gcsfuse gives EMFILE for a folder with too many files.
CANNOT_RENAME = frozenset(
    {errno.ENOSYS, errno.ENOTSUP, errno.EXDEV, errno.EPERM, errno.EINVAL, errno.EEXIST, errno.EMFILE}
)
_LOOKUP_SECONDS = 70.0  # NFS forgets a lookup after 60 s, unless it is mounted with another `acdirmax`.
_COPY_BYTES = 8 << 20
_SPARE = ".next"


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def appears(path: Path) -> bool:
    """Whether the path exists. If its folder lists it while a lookup fails, that failure is a cached one, so wait."""
    start = time.monotonic()
    while not os.path.lexists(path):
        waited = time.monotonic() - start
        if path.parent == path or not appears(path.parent) or not _is_listed(path) or waited > _LOOKUP_SECONDS:
            return False
        if waited > 1:
            warn_once(f"{path} is listed, but this node still remembers it as absent. Waiting for that to pass")
        time.sleep(min(0.01 + waited / 4, 1.0))
    return True


def _is_listed(path: Path) -> bool:
    try:
        return path.name in os.listdir(path.parent)
    except OSError:
        return False


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    if folder.is_dir():
        return
    make_folder(folder.parent)
    try:
        folder.mkdir()
    except FileExistsError:
        if not (appears(folder) and folder.is_dir()):
            raise
    sync_folder(folder.parent)


@contextlib.contextmanager
def durable_file(path: Path) -> Iterator[BinaryIO]:
    """A new file, which is on the disk when the block ends. Errors carry its name."""
    try:
        with open(path, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def write_bytes(path: Path, data: bytes) -> None:
    with durable_file(path) as file:
        file.write(data)


def remove(path: Path) -> None:
    """Delete a file that is no longer needed. Storage that forbids this gives a warning, and no error."""
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        warn_once("This storage does not allow deleting, so the files of replaced or failed saves stay on it")


def move(source: Path, target: Path) -> None:
    """Rename a file. Where that is impossible, copy it: the target is then cut short for a while, the source never."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in CANNOT_RENAME:
            raise
        with open(source, "rb") as file:
            try:
                _copy(file, target)
            except PermissionError:  # An object store may allow deleting a file, and not overwriting it.
                target.unlink(missing_ok=True)
                _copy(file, target)
        remove(source)


def _copy(source: BinaryIO, target: Path) -> None:
    source.seek(0)
    with durable_file(target) as file:
        shutil.copyfileobj(source, file, _COPY_BYTES)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path, which takes the place of `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name}.partial")
    try:
        yield temporary
        move(temporary, path)
        sync_folder(path.parent)
    finally:
        remove(temporary)


def replace_bytes(path: Path, data: bytes) -> None:
    """Replace a small file, so that `current_bytes` gives the old content or the new one after a crash at any point.

    The new content goes first into a spare, whose name has its checksum. Without rename, the file is then overwritten,
    and for as long as it is absent or only the beginning of a whole spare, the spare counts.
    """
    spare = path.with_name(f".{path.name}.{checksum(data)}{_SPARE}")
    recover(path)
    while True:
        write_bytes(spare, data)
        try:
            move(spare, path)
            break
        except FileNotFoundError:  # Another job's `recover` has taken the spare for a leftover.
            if spare.exists():
                raise
    sync_folder(path.parent)


def current_bytes(path: Path) -> bytes | None:
    """The content of a file that `replace_bytes` writes, or None if there is none."""
    data = _read(path)
    while True:
        spare = _whole_spare(path, data)
        if spare is not None:
            return spare[1]
        # A writer may have finished, and removed its spare, since the file was read.
        again = _read(path)
        if again == data:
            return data
        data = again


def recover(path: Path) -> None:
    """Finish or undo a `replace_bytes` that was cut off."""
    spares = _spares(path)
    needed = _whole_spare(path, _read(path)) if spares else None
    for spare in spares:
        if needed is None or spare != needed[0]:
            remove(spare)
    if needed is not None:
        with contextlib.suppress(FileNotFoundError):  # Its writer is alive, and was quicker.
            move(needed[0], path)


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes() if appears(path) else None
    except (FileNotFoundError, IsADirectoryError):
        return None


def _spares(path: Path) -> list[Path]:
    names = names_in(path.parent)
    return [path.with_name(name) for name in names if name.startswith(f".{path.name}.") and name.endswith(_SPARE)]


def _whole_spare(path: Path, data: bytes | None) -> tuple[Path, bytes] | None:
    """The spare that counts in place of `data`, and its content. Where nothing can be deleted, that is the newest."""
    found = []
    for spare in _spares(path):
        with contextlib.suppress(OSError):
            content = spare.read_bytes()
            if spare.name.endswith(checksum(content) + _SPARE):
                found.append((spare.stat().st_mtime_ns, spare, content))
    if not found:
        return None
    _, spare, content = max(found)
    is_cut_short = data is None or (content != data and content.startswith(data))
    return (spare, content) if is_cut_short else None
