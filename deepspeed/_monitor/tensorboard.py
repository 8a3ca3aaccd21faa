"""TensorBoard's event files."""

import os
import weakref
from collections.abc import Iterable
from typing import Any

from .base import Event, Monitor, library, make_folder, plain


def _close(writer: Any, owner: int) -> None:
    if os.getpid() == owner:  # A forked child lacks the thread that closing waits for.
        writer.close()


class TensorBoardMonitor(Monitor):
    def __init__(self, tensorboard_config: Any) -> None:
        super().__init__(tensorboard_config)
        self.output_path = tensorboard_config.output_path
        self.job_name = tensorboard_config.job_name
        self.summary_writer: Any = None
        if self.writes:
            writer = library("torch.utils.tensorboard", "tensorboard", "tensorboard").SummaryWriter
            self.summary_writer = writer(make_folder(tensorboard_config))
            # The writer's thread and file would outlast the engine. If the program still uses it, it opens a new file.
            weakref.finalize(self, _close, self.summary_writer, os.getpid())

    def get_summary_writer(self, base: str | None = None) -> Any:
        """The writer, on rank 0. `base` has no effect: `output_path` and `job_name` have chosen its folder."""
        return self.summary_writer

    def write_events(self, event_list: Iterable[Event], flush: bool = True) -> None:
        if not self.writes:
            return
        for name, value, step in event_list:
            self.summary_writer.add_scalar(name, plain(value), step)
        if flush:
            self.flush()

    def flush(self) -> None:
        if self.writes:
            self.summary_writer.flush()
