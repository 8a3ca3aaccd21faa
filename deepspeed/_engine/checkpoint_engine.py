"""The objects through which a program saves and loads files of its own. `save_checkpoint` does not go through them."""

import abc
import dataclasses
import os
import uuid
from pathlib import Path
from typing import Any

import torch

from deepspeed.checkpoint.tensorfile import durable_file


@dataclasses.dataclass
class CheckpointCommitInfo:
    """Names the checkpoint to which some files belong."""

    tag: str
    save_dir: str
    save_latest: bool


class CheckpointEngine(abc.ABC):
    """The interface: `create` a checkpoint, `save` its files, and `commit` it."""

    def __init__(self, config_params: Any = None) -> None:
        self.name: str | None = None
        self._commit_info: CheckpointCommitInfo | None = None

    @abc.abstractmethod
    def create(self, info: CheckpointCommitInfo) -> None:
        """Announce a checkpoint whose files will follow."""

    @abc.abstractmethod
    def save(self, state_dict: Any, path: str | os.PathLike) -> None:
        """Write one file."""

    @abc.abstractmethod
    def load(self, path: str | os.PathLike, map_location: Any = None) -> Any:
        """Read one file."""

    @abc.abstractmethod
    def commit(self, info: CheckpointCommitInfo) -> bool:
        """Return true once all of the checkpoint's files are on the disk."""

    def makedirs(self, path: str | os.PathLike, exist_ok: bool = False) -> None:
        """Make a folder and those above it."""
        os.makedirs(path, exist_ok=exist_ok)

    def is_data_parallel_writer(self, dp_rank: int) -> bool:
        """Whether that rank writes what all data-parallel ranks have alike."""
        return dp_rank == 0

    def is_decoupled(self) -> bool:
        """Whether `save` may return before the file is written."""
        return False

    def preserves_storage_sharing(self) -> bool:
        """Whether tensors that share memory still do so after a load."""
        return True

    def set_commit_info(self, info: CheckpointCommitInfo) -> None:
        """Remember a checkpoint that is yet to be committed."""
        self._commit_info = info

    def get_commit_info(self) -> CheckpointCommitInfo | None:
        """What `set_commit_info` was given."""
        return self._commit_info

    def cleanup(self) -> None:
        """Forget a checkpoint that was never committed."""
        self._commit_info = None


class TorchCheckpointEngine(CheckpointEngine):
    """`torch.save` and `torch.load`. With `mmap`, a load maps the file in place of reading it."""

    def __init__(self, config_params: Any = None, mmap: bool = False) -> None:
        super().__init__(config_params)
        self.name = "TorchCheckpointEngine"
        self.mmap = mmap

    def create(self, info: CheckpointCommitInfo) -> None:
        """Nothing needs preparing, since each file stands alone."""

    def save(self, state_dict: Any, path: str | os.PathLike) -> None:
        """Write one file. An earlier file of that name stays until the new one is whole."""
        partial = Path(path).with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with durable_file(partial) as file:
                torch.save(state_dict, file)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def load(self, path: str | os.PathLike, map_location: Any = None) -> Any:
        """Read one file. It may hold any object, and so may run code: load only files that you trust."""
        return torch.load(path, map_location=map_location, weights_only=False, mmap=self.mmap)

    def commit(self, info: CheckpointCommitInfo) -> bool:
        """Every `save` has reached the disk by the time that it returns."""
        return True
