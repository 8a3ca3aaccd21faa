"""What a checkpoint needs to know of a live engine."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from deepspeed._comm.grid import Grid
from deepspeed._config.training import DeepSpeedConfig
from deepspeed._sharding import ShardedParameter, Sharding, Updater
from deepspeed.checkpoint.errors import CheckpointError
from deepspeed.checkpoint.manifest import LoaderPosition


@dataclass
class TrainingState:
    """The engine makes one for each save or load. A load writes to the objects in it, to `counters` and to `loader`."""

    module: nn.Module
    sharding: Sharding
    scheduler: Any
    counters: dict[str, int]
    config: DeepSpeedConfig
    client_config: Any  # The config as the program sees it, which is saved for the program to read.
    grid: Grid
    # This is None unless the model is divided among the ranks in some other way than by ZeRO.
    model_parallel_rank: int | None
    is_tensor_parallel: bool  # AutoTP has split the model.
    owner: object  # An asynchronous save's thread and host copy last for as long as this object does.
    loader: LoaderPosition | None = None
    window_was_resized: bool = False  # A load sets this if the saved run had other accumulation steps.

    @property
    def updater(self) -> Updater | None:
        return self.sharding.updater

    def check_whole(self) -> None:
        """A mixture of two steps must not replace a good checkpoint."""
        if self.updater and self.updater.is_torn:
            raise CheckpointError("An exception left the last update or load half done, so nothing was saved")

    @property
    def masters(self) -> dict[ShardedParameter, Tensor]:
        return self.updater.masters if self.updater else {}
