"""How a save shows that it is running, so that another can tell its files from those of a save that was killed.

    <root>/.partial-<generation>/lock    locked for as long as the save runs
    <root>/.partial-<generation>/tag     the tag that it writes

A generation is the name of one save. It begins with a digest of the node and the mount, since a lock may hold only
there: under Lustre's `localflock`, or on FUSE. A save from anywhere else is dead only once it has long been silent.
"""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from deepspeed.checkpoint.errors import CheckpointError
from deepspeed.checkpoint.filesystem import checksum, make_folder, names_in, write_bytes
from deepspeed.checkpoint.folder import STAGING_PREFIX, checked_new_tag

SILENT_SECONDS = 3600  # Object stores show a file only when it is complete, so a running save can look silent for long.
_LOCK_WAIT_SECONDS = 0.5  # A save holds the root's lock only while it makes its claim or inspects the others.
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_MOUNT_DIGITS = 8


def new_generation(root: Path) -> str:
    make_folder(root)
    boot = _BOOT_ID.read_text() if _BOOT_ID.exists() else ""
    mount = checksum(f"{socket.gethostname()} {boot} {root.stat().st_dev}".encode())
    return mount[:_MOUNT_DIGITS] + secrets.token_hex(4)


def claim_folder(root: Path, generation: str) -> Path:
    return root / f"{STAGING_PREFIX}{generation}"


class Other(NamedTuple):
    """Another save's claim. If it is neither locked nor dead, nobody can tell yet."""

    path: Path
    tag: str | None
    is_locked: bool
    is_dead: bool

    def revoke(self) -> None:
        """Do this before removing its files. If the save was only slow, it then fails instead of committing."""
        with contextlib.suppress(OSError):
            (self.path / "lock").unlink()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


class Claim:
    """This save's claim, which one rank for each file system holds."""

    def __init__(self, root: Path, generation: str) -> None:
        self.root = root
        self.generation = generation
        self.path = claim_folder(root, generation)
        self._lock: BinaryIO | None = None

    def take(self, tag: str) -> None:
        """It lasts until `release`, or until this process dies."""
        make_folder(self.root)
        with _alone_in(self.root):
            make_folder(self.path)
            self._lock = open(self.path / "lock", "wb")  # noqa: SIM115
            _try_lock(self._lock, fcntl.LOCK_EX)
            write_bytes(self.path / "tag", tag.encode())

    def check_held(self) -> None:
        if not (self.path / "lock").exists():
            raise CheckpointError(f"{self.path} was removed during the save, so the files may be gone too")

    def others(self) -> list[Other]:
        with _alone_in(self.root) as is_alone:
            paths = [self.root / name for name in names_in(self.root) if name.startswith(STAGING_PREFIX)]
            found = [self._inspect(path) for path in paths if path != self.path]
        # A claim gets its tag after its lock, so one with a tag can be judged even without the root's lock.
        return [other for other in found if is_alone or other.tag]

    def release(self) -> None:
        if self._lock is not None:
            with contextlib.suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_UN)
            with contextlib.suppress(OSError):
                self._lock.close()
            self._lock = None

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            (self.path / "tag").unlink()  # From here on, another save that finds the folder leaves the tag alone.
        self.release()
        shutil.rmtree(self.path, ignore_errors=True)

    def _inspect(self, path: Path) -> Other:
        tag = None
        with contextlib.suppress(OSError, ValueError):
            tag = checked_new_tag((path / "tag").read_text("utf-8"))
        try:
            with open(path / "lock", "rb") as lock:
                is_free = _try_lock(lock, fcntl.LOCK_SH)
        except FileNotFoundError:
            is_free = True
        except OSError:  # An object store does not open a file that is being written.
            is_free = None
        generation = path.name.removeprefix(STAGING_PREFIX)
        names_its_mount = re.fullmatch(r"[0-9a-f]{16}", generation)  # The claims of format version 1 do not.
        is_near = not names_its_mount or generation[:_MOUNT_DIGITS] == self.generation[:_MOUNT_DIGITS]
        if is_free is False or (is_free and is_near):
            return Other(path, tag, is_locked=not is_free, is_dead=is_free)
        written = [*_paths_in(path), *_paths_in(path / "files")]
        if tag:
            written += [each for each in _paths_in(self.root / tag) if generation in each.name]
        # Both times are the storage's, so the clocks of the nodes need not agree.
        silence = _last_change([self.path / "tag"]) - _last_change(written or [path])
        return Other(path, tag, is_locked=False, is_dead=silence > SILENT_SECONDS)


def _paths_in(folder: Path) -> list[Path]:
    return [folder / name for name in names_in(folder)]


def _last_change(paths: list[Path]) -> float:
    """Infinite if one has just gone, which is a sign of life."""
    try:
        return max(path.stat().st_mtime for path in paths)
    except OSError:
        return float("inf")


def _try_lock(file: BinaryIO | int, mode: int) -> bool | None:
    """Whether the lock was free. None on a file system without locks."""
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[bool]:
    """Lock the root, so that no save takes another's new claim for dead before that one is locked.

    It yields whether it is alone. Someone else may hold the lock for good, as `flock FOLDER deepspeed ...` does.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while (is_free := _try_lock(descriptor, fcntl.LOCK_EX)) is False and time.monotonic() < deadline:
            time.sleep(0.01)
        yield is_free is not False
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would leave it locked if the process has forked.
        os.close(descriptor)
