"""Upstream's path for `deepspeed._monitor.monitor`."""

from deepspeed._monitor.monitor import MonitorMaster
from deepspeed._paths import alias

__all__ = ["MonitorMaster"]

alias(__name__, "deepspeed._monitor.monitor")
