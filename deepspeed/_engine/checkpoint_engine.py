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
    """Names the checkpoint to which some files belong.

    Args:
        tag: The checkpoint's tag.
        save_dir: The folder that holds the tags.
        save_latest: Whether `latest` is to name it.
    """

    tag: str
    save_dir: str
    save_latest: bool


class CheckpointEngine(abc.ABC):
    """The interface: `create` a checkpoint, `save` its files, and `commit` it.

    Args:
        config_params: It is not used.
    """

    def __init__(self, config_params: Any = None) -> None:
        self.name: str | None = None
        self._commit_info: CheckpointCommitInfo | None = None

    @abc.abstractmethod
    def create(self, info: CheckpointCommitInfo) -> None:
        """Announce a checkpoint whose files will follow.

        Args:
            info: It names the checkpoint.
        """

    @abc.abstractmethod
    def save(self, state_dict: Any, path: str | os.PathLike) -> None:
        """Write one file.

        Args:
            state_dict: Any object that `torch.save` takes.
            path: The file.
        """

    @abc.abstractmethod
    def load(self, path: str | os.PathLike, map_location: Any = None) -> Any:
        """Read one file.

        Args:
            path: The file.
            map_location: As in `torch.load`.
        """

    @abc.abstractmethod
    def commit(self, info: CheckpointCommitInfo) -> bool:
        """Return true once all of the checkpoint's files are on the disk.

        Args:
            info: It names the checkpoint.
        """

    def makedirs(self, path: str | os.PathLike, exist_ok: bool = False) -> None:
        """Make a folder and those above it.

        Args:
            path: The folder.
            exist_ok: It may exist already.
        """
        os.makedirs(path, exist_ok=exist_ok)

    def is_data_parallel_writer(self, dp_rank: int) -> bool:
        """Whether a rank writes what all data-parallel ranks have alike.

        Args:
            dp_rank: Its place among them.
        """
        return dp_rank == 0

    def is_decoupled(self) -> bool:
        """Whether `save` may return before the file is written."""
        return False

    def preserves_storage_sharing(self) -> bool:
        """Whether tensors that share memory still do so after a load."""
        return True

    def set_commit_info(self, info: CheckpointCommitInfo) -> None:
        """Remember a checkpoint that is yet to be committed.

        Args:
            info: It names the checkpoint.
        """
        self._commit_info = info

    def get_commit_info(self) -> CheckpointCommitInfo | None:
        """What `set_commit_info` was given."""
        return self._commit_info

    def cleanup(self) -> None:
        """Forget a checkpoint that was never committed."""
        self._commit_info = None


class TorchCheckpointEngine(CheckpointEngine):
    """Writes files with `torch.save`, and reads them with `torch.load`.

    Args:
        config_params: It is not used.
        mmap: A load maps the file in place of reading it.
    """

    def __init__(self, config_params: Any = None, mmap: bool = False) -> None:
        super().__init__(config_params)
        self.name = "TorchCheckpointEngine"
        self.mmap = mmap

    def create(self, info: CheckpointCommitInfo) -> None:
        """Nothing needs preparing, since each file stands alone.

        Args:
            info: It names the checkpoint.
        """

    def save(self, state_dict: Any, path: str | os.PathLike) -> None:
        """Write one file. An earlier file of that name stays until the new one is whole.

        Args:
            state_dict: Any object that `torch.save` takes.
            path: The file.
        """
        partial = Path(path).with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with durable_file(partial) as file:
                torch.save(state_dict, file)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def load(self, path: str | os.PathLike, map_location: Any = None) -> Any:
        """Read one file. It may hold any object, and so may run code: load only files that you trust.

        Args:
            path: The file.
            map_location: As in `torch.load`.
        """
        return torch.load(path, map_location=map_location, weights_only=False, mmap=self.mmap)

    def commit(self, info: CheckpointCommitInfo) -> bool:
        """Every `save` has reached the disk by the time that it returns.

        Args:
            info: It names the checkpoint.
        """
        return True
