"""Turns written files into a checkpoint, so that a crash at any point leaves the old state or the new one.

The names of a save's data files hold its generation, so they disturb no other save's, and the manifest says which
count. Replacing the manifest is therefore the commit, and the ranks can write straight into the tag's folder, on
whichever disk that is. Only a new tag is written in the claim's folder and renamed, where the file system can do that,
so that scripts never find an unfinished one. The claim goes last: from it the next save learns what to tidy.
"""

import contextlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from deepspeed.checkpoint import manifest
from deepspeed.checkpoint.claims import Claim, claim_folder
from deepspeed.checkpoint.errors import CheckpointError
from deepspeed.checkpoint.filesystem import (
    CANNOT_RENAME,
    appears,
    current_bytes,
    make_folder,
    move,
    names_in,
    recover,
    remove,
    replace_bytes,
    sync_folder,
    write_bytes,
)
from deepspeed.checkpoint.folder import LATEST, SCRIPT, UPSTREAM_FILE
from deepspeed.checkpoint.manifest import DATA_FILE, MANIFEST, Manifest, staged_file

_SCRIPT_TEXT = b'''#!/usr/bin/env python
"""Writes this checkpoint's weights as an ordinary fp32 state dict: python zero_to_fp32.py . OUTPUT_DIR"""

from deepspeed.utils.zero_to_fp32 import main

if __name__ == "__main__":
    main()
'''


class Staging:
    """Where one save's files go. Every rank writes there; a leader on each file system does the rest.

    Only leaders look at the tag before it exists, since another node would remember that it was absent.
    """

    def __init__(self, root: Path, tag: str, generation: str) -> None:
        self.root = root
        self.tag = tag
        self.target = root / tag
        self.generation = generation
        self.claim = Claim(root, generation)
        self.in_place = True  # The files are written into the tag's own folder.
        self._makes_target = False
        self._replaced: list[str] = []

    @property
    def files(self) -> Path:
        return self.target if self.in_place else self.claim.path / "files"

    def model_file(self, name: str) -> Path:
        """Where to write a file that scripts know by a fixed name. In place, the old one must last until the commit."""
        return self.files / (staged_file(name, self.generation) if self.in_place else name)

    def publish(self, names: Iterable[str]) -> None:
        """After the commit, on each rank: give the model files that it wrote their names."""
        for name in names if self.in_place else ():
            move(self.model_file(name), self.target / name)

    # The leader's steps, in order.

    def clear_leftovers(self, sweep_tags: bool) -> None:
        """Remove what dead saves left behind."""
        others = self.claim.others()
        if any(other.is_locked and other.tag == self.tag for other in others):
            raise CheckpointError(f"Another save to {self.target} is still running")
        dead = [other for other in others if other.is_dead]
        gone = {other.path for other in dead}
        for other in dead:
            other.revoke()
            if other.tag and sweep_tags:
                recover(self.root / LATEST)
                _tidy(self.root / other.tag, self._unclaimed(self.root / other.tag, gone))
            other.remove()
        self._replaced = self._unclaimed(self.target, gone)

    def choose_folder(self) -> bool:
        """Make the folder to write into, and return whether it is the tag's own."""
        if not appears(self.target):
            make_folder(self.target.parent)
            self.in_place = not self._make_movable_folder()
            self._makes_target = self.in_place
        elif not self.target.is_dir():
            raise CheckpointError(f"{self.target} is a file or a broken link, so it cannot hold a checkpoint")
        elif not any(map(DATA_FILE.fullmatch, names_in(self.target))):
            try:
                _read_manifest(self.target)
            except CheckpointError:
                raise CheckpointError(f"Saving would replace {self.target / MANIFEST}, which is not ours") from None
        make_folder(self.files)
        return self.in_place

    def commit(self, data: bytes, record: Manifest) -> None:
        self.claim.check_held()
        if not self.in_place:
            write_bytes(self.files / MANIFEST, data)
            sync_folder(self.files)
            try:
                os.rename(self.files, self.target)
            except OSError as error:  # The trial proves nothing about a full folder, and another job may have made one.
                if error.errno not in CANNOT_RENAME and not self.target.is_dir():
                    raise
            else:
                sync_folder(self.target.parent)
                return
            make_folder(self.target)
            self._move_in(record.files)
        sync_folder(self.target)
        replace_bytes(self.target / MANIFEST, data)
        if not self.in_place:
            self._move_in(record.model_files)

    def finish(self, record: Manifest, save_latest: bool) -> None:
        """Point `latest` at the committed tag, and remove the save that it replaced, in either format."""
        script = self.root / SCRIPT
        if not script.is_file() or script.read_bytes() != _SCRIPT_TEXT:
            replace_bytes(script, _SCRIPT_TEXT)
            with contextlib.suppress(OSError):  # Not every file system has modes.
                script.chmod(0o755)
        if save_latest:
            replace_bytes(self.root / LATEST, self.tag.encode())
        _sweep(self.target, self._replaced, record)
        sync_folder(self.target)
        self.claim.remove()

    def abandon(self) -> None:
        """Remove this save's files, unless it has committed. Whatever stays is the next save's to tidy."""
        with contextlib.suppress(OSError):
            if self.generation.encode() not in (current_bytes(self.target / MANIFEST) or b""):
                recover(self.target / MANIFEST)
                for name in names_in(self.target):
                    if self.generation in name:
                        remove(self.target / name)
                if self._makes_target and self.target.is_dir() and not names_in(self.target):
                    self.target.rmdir()
                self.claim.remove()
        self.claim.release()

    def _make_movable_folder(self) -> bool:
        """Make the claim's folder for files by a rename, to learn whether it could later become the tag."""
        if self.claim.path.stat().st_dev != self.target.parent.stat().st_dev:
            return False
        trial = self.claim.path / "trial"
        trial.mkdir()
        write_bytes(trial / "trial", b"")  # gcsfuse renames an empty folder, and no other.
        try:
            os.rename(trial, self.claim.path / "files")
            (self.claim.path / "files/trial").unlink()
        except OSError:
            return False
        return True

    def _move_in(self, names: Iterable[str]) -> None:
        for name in names:
            if appears(self.files / name):  # Other nodes' files may be on their own disks.
                move(self.files / name, self.target / name)

    def _unclaimed(self, folder: Path, dead: Collection[Path]) -> list[str]:
        """The data files in a tag that belong to no save that may be running.

        A listing of the root may be cached, so each claim is looked up. It was made before any of its files.
        """
        claims = {
            name: claim_folder(self.root, match[1]) for name in names_in(folder) if (match := DATA_FILE.fullmatch(name))
        }
        running = {path for path in set(claims.values()) if path not in dead and (path / "tag").exists()}
        return [name for name, path in claims.items() if path not in running]


def _read_manifest(folder: Path) -> Manifest | None:
    data = current_bytes(folder / MANIFEST)
    return None if data is None else manifest.parse(data, folder / MANIFEST)


def _sweep(folder: Path, data_files: Iterable[str], keep: Manifest) -> None:
    """Delete those of these files, and of upstream's, that the manifest does not list. Others are left alone."""
    for name in [*data_files, *filter(UPSTREAM_FILE.fullmatch, names_in(folder))]:
        if name not in keep.files and name not in keep.model_files:
            remove(folder / name)


def _tidy(folder: Path, data_files: list[str]) -> None:
    """Finish what a killed save had committed in a tag, and remove the rest."""
    recover(folder / MANIFEST)
    try:
        record = _read_manifest(folder)
    except CheckpointError:  # Nobody can say which files count, so all stay.
        return
    if record is None:
        for name in data_files:
            remove(folder / name)
        if data_files and not names_in(folder):
            with contextlib.suppress(OSError):
                folder.rmdir()
        return
    present = set(data_files)
    for name in record.model_files:
        if (staged := staged_file(name, record.generation)) in present:
            move(folder / staged, folder / name)
    _sweep(folder, data_files, record)
