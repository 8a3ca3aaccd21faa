"""Turns staged files into a checkpoint, so that a crash at any point leaves the old state or the new one.

    <root>/.partial-<id>/          lock and tag; the next `latest`
    <root>/.partial-<id>/files/    the data files and the manifest

A new tag appears by one rename of `files`. An existing tag takes in the data files, whose names differ from those of
the save before, and then changes over by one rename of the manifest. Nothing else in it is touched, and nothing more
than `rename` is asked of the file system. The staging folder is removed last, so that the next save can tell
from it that a crashed save may have left files in the tag.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from deepspeed.checkpoint import manifest
from deepspeed.checkpoint.errors import CheckpointError
from deepspeed.checkpoint.folder import LATEST, SCRIPT, STAGING_PREFIX, UPSTREAM_FILE, checked_new_tag, names_in
from deepspeed.checkpoint.manifest import DATA_FILE, MANIFEST
from deepspeed.checkpoint.tensorfile import write_bytes

_LOCK_WAIT_SECONDS = 0.5  # A save holds the root's lock only while it makes or lists the staging folders.
_SCRIPT_TEXT = b'''#!/usr/bin/env python
"""Writes this checkpoint's weights as an ordinary fp32 state dict: python zero_to_fp32.py . OUTPUT_DIR"""

from deepspeed.utils.zero_to_fp32 import main

if __name__ == "__main__":
    main()
'''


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
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path, which takes the place of `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name}.partial")
    try:
        yield temporary
        os.replace(temporary, path)
        sync_folder(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def last_generation(folder: Path) -> int:
    return max((int(match[1]) for match in map(DATA_FILE.fullmatch, names_in(folder)) if match), default=0)


def _try_lock(file: BinaryIO | int, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # A file system without locks cannot tell a running save from a dead one.
    return True


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[bool]:
    """Lock the root, so that no save takes another's new staging folder for dead before that one is locked.

    It yields whether it got the lock. Someone else may hold that for good, as `flock FOLDER deepspeed ...` does.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while not (is_alone := _try_lock(descriptor, fcntl.LOCK_EX)) and time.monotonic() < deadline:
            time.sleep(0.01)
        yield is_alone
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would leave it locked if the process has forked.
        os.close(descriptor)


class Staging:
    """One save's staging folder. Every rank writes into it; one rank for each file system does the rest."""

    def __init__(self, root: Path, tag: str, token: str) -> None:
        self.root = root
        self.tag = tag
        self.target = root / tag
        self.path = root / f"{STAGING_PREFIX}{token}"
        self.files = self.path / "files"
        self._lock: BinaryIO | None = None

    def create(self) -> None:
        """Make the folder, and mark it as in use until `release`, or until this process dies."""
        make_folder(self.root)
        with _alone_in(self.root):
            self.files.mkdir(parents=True, exist_ok=True)
            self._lock = open(self.path / "lock", "a+b")  # noqa: SIM115
            _try_lock(self._lock, fcntl.LOCK_SH)

    def clear_leftovers(self, sweep_tags: bool) -> None:
        """Remove what dead saves left behind."""
        with _alone_in(self.root) as is_alone:
            write_bytes(self.path / "tag", self.tag.encode())
            others = [self.root / name for name in names_in(self.root) if name.startswith(STAGING_PREFIX)]
            if not is_alone:  # A folder gets its tag after its lock, so one with a tag can still be judged.
                others = [other for other in others if os.path.exists(other / "tag")]
            found = {other: _inspect_staging(other) for other in others if other != self.path}
        for other, (tag, running) in found.items():
            if running and tag == self.tag:
                raise CheckpointError(f"Another save to {self.target} is still running")
            if not running:
                if tag and sweep_tags:
                    _sweep_uncommitted(self.root / tag)
                shutil.rmtree(other, ignore_errors=True)

    def prepare(self, manifest_data: bytes, save_latest: bool) -> None:
        """Write all that remains to be written, so that a full disk shows before anything changes."""
        if (self.target / MANIFEST).exists() and not last_generation(self.target):
            try:
                manifest.parse((self.target / MANIFEST).read_bytes(), self.target / MANIFEST)
            except CheckpointError:
                raise CheckpointError(f"Saving would replace {self.target / MANIFEST}, which is not ours") from None
        write_bytes(self.files / MANIFEST, manifest_data)
        write_bytes(self.path / SCRIPT, _SCRIPT_TEXT)
        with contextlib.suppress(OSError):  # Not every file system has modes.
            (self.path / SCRIPT).chmod(0o755)
        if save_latest:
            write_bytes(self.path / LATEST, self.tag.encode())
        sync_folder(self.files)

    def commit(self) -> None:
        if not self.target.exists():
            make_folder(self.target.parent)
            os.rename(self.files, self.target)
            sync_folder(self.target.parent)
            return
        for name in filter(DATA_FILE.fullmatch, names_in(self.files)):
            os.rename(self.files / name, self.target / name)
        sync_folder(self.target)
        os.replace(self.files / MANIFEST, self.target / MANIFEST)
        sync_folder(self.target)

    def finish(self, keep: Collection[str]) -> None:
        """Point `latest` at the committed tag, and remove the save that it replaced, in either format."""
        for name in (SCRIPT, LATEST):
            if (self.path / name).exists():
                os.replace(self.path / name, self.root / name)
        sync_folder(self.root)
        _sweep(self.target, keep)
        self.discard()

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            (self.path / "tag").unlink()  # From here on, another save that finds the folder leaves the tag alone.
        self.release()
        shutil.rmtree(self.path, ignore_errors=True)

    def release(self) -> None:
        if self._lock is not None:
            with contextlib.suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_UN)
            self._lock.close()
            self._lock = None


def _inspect_staging(folder: Path) -> tuple[str | None, bool]:
    """The tag that a staging folder is for, and whether its save is running."""
    tag = None
    running = False
    with contextlib.suppress(OSError, ValueError), open(folder / "lock", "r+b") as lock:
        running = not _try_lock(lock, fcntl.LOCK_EX)
        tag = checked_new_tag((folder / "tag").read_text("utf-8"))
    return tag, running


def _sweep(folder: Path, keep: Collection[str]) -> None:
    """Delete the checkpoint files that are not in `keep`. Any other file is left alone."""
    for name in names_in(folder):
        if name not in keep and (DATA_FILE.fullmatch(name) or UPSTREAM_FILE.fullmatch(name)):
            (folder / name).unlink(missing_ok=True)


def _sweep_uncommitted(folder: Path) -> None:
    path = folder / MANIFEST
    if not path.exists():
        _sweep(folder, keep=[name for name in names_in(folder) if not DATA_FILE.fullmatch(name)])
        return
    with contextlib.suppress(CheckpointError):  # If the manifest cannot be read, nothing is removed.
        _sweep(folder, keep=manifest.parse(path.read_bytes(), path).files)
