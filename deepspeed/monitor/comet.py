"""Upstream's path for `deepspeed._monitor.comet`."""

from deepspeed._monitor.comet import CometMonitor
from deepspeed._paths import alias

__all__ = ["CometMonitor"]

alias(__name__, "deepspeed._monitor.comet")
