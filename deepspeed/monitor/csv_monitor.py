"""Upstream's path for `deepspeed._monitor.csv_monitor`."""

from deepspeed._monitor.csv_monitor import csvMonitor
from deepspeed._paths import alias

__all__ = ["csvMonitor"]

alias(__name__, "deepspeed._monitor.csv_monitor")
