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
    """Writes events as TensorBoard's scalars.

    Args:
        tensorboard_config: The config's `tensorboard` section.
    """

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
        """torch's `SummaryWriter` on rank 0, and None elsewhere.

        Args:
            base: It has no effect: `output_path` and `job_name` have chosen the folder.
        """
        return self.summary_writer

    def write_events(self, event_list: Iterable[Event], flush: bool = True) -> None:
        """Record values, on rank 0.

        Args:
            event_list: Tuples of a name, a value and the step to which it belongs.
            flush: Write them to the file at once.
        """
        if not self.writes:
            return
        for name, value, step in event_list:
            self.summary_writer.add_scalar(name, plain(value), step)
        if flush:
            self.flush()

    def flush(self) -> None:
        """Write all events so far to the file."""
        if self.writes:
            self.summary_writer.flush()
