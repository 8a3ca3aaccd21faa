"""Weights & Biases. A run that the program has already started is used as it is."""

from collections.abc import Iterable
from typing import Any

from .base import Event, Monitor, library


class WandbMonitor(Monitor):
    """Sends events to Weights & Biases. Making one starts a run there.

    Args:
        wandb_config: The config's `wandb` section.
    """

    def __init__(self, wandb_config: Any) -> None:
        super().__init__(wandb_config)
        if self.writes:
            self._wandb = library("wandb", "wandb", "wandb")
            self._wandb.init(project=wandb_config.project, group=wandb_config.group, entity=wandb_config.team)

    def log(self, data: dict[str, Any], step: int | None = None, commit: bool | None = None) -> None:
        """Call `wandb.log` on rank 0.

        Args:
            data: Values by name.
            step: The step to which they belong.
            commit: Whether that step is complete.
        """
        if self.writes:
            self._wandb.log(data, step=step, commit=commit)

    def write_events(self, event_list: Iterable[Event]) -> None:
        for name, value, step in event_list:
            self.log({name: value}, step)
