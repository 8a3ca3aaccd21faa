"""Passes events to every monitor that the config switches on."""

from collections.abc import Iterable
from typing import Any

from .base import Event, Monitor
from .comet import CometMonitor
from .csv_monitor import csvMonitor
from .tensorboard import TensorBoardMonitor
from .wandb import WandbMonitor


class MonitorMaster(Monitor):
    """Sends events to every monitor that is on. The engine's `monitor` is one.

    Each of `tb_monitor`, `wandb_monitor`, `csv_monitor` and `comet_monitor` is None if it is off, and on all ranks but
    0.

    Args:
        monitor_config: The config's `monitor_config`.
    """

    def __init__(self, monitor_config: Any) -> None:
        super().__init__(monitor_config)

        def start(kind: Any, section: Any) -> Any:
            return kind(section) if self.writes and section.enabled else None

        self.tb_monitor = start(TensorBoardMonitor, monitor_config.tensorboard)
        self.wandb_monitor = start(WandbMonitor, monitor_config.wandb)
        self.csv_monitor = start(csvMonitor, monitor_config.csv_monitor)
        self.comet_monitor = start(CometMonitor, monitor_config.comet)

    def write_events(self, event_list: Iterable[Event]) -> None:
        events = list(event_list)
        for monitor in filter(None, (self.tb_monitor, self.wandb_monitor, self.csv_monitor, self.comet_monitor)):
            monitor.write_events(events)
