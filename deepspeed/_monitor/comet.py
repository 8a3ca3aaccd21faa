"""Comet, which gets each name at most once in `samples_log_interval` samples."""

import math
from collections.abc import Iterable
from typing import Any

from .base import Event, Monitor, library, plain

_ARGUMENTS = ("api_key", "workspace", "experiment_key", "mode", "online")


class CometMonitor(Monitor):
    """Sends events to Comet, at most one for each name in `samples_log_interval`.

    Args:
        comet_config: The config's `comet` section.
    """

    def __init__(self, comet_config: Any) -> None:
        super().__init__(comet_config)
        self.samples_log_interval: int = comet_config.samples_log_interval
        self.experiment: Any = None
        self._last_steps: dict[str, int] = {}
        if self.writes:
            start = library("comet_ml", "comet", "comet_ml").start
            self.experiment = start(project=comet_config.project, **{a: getattr(comet_config, a) for a in _ARGUMENTS})
            if comet_config.experiment_name is not None:
                self.experiment.set_name(comet_config.experiment_name)

    def write_events(self, event_list: Iterable[Event]) -> None:
        if not self.writes:
            return
        for name, value, step in event_list:
            # The step goes back when an earlier checkpoint is loaded.
            if not 0 <= step - self._last_steps.get(name, -math.inf) < self.samples_log_interval:
                self._last_steps[name] = step
                self.experiment.log_metric(name, plain(value), step=step)
