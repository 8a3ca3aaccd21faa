"""Upstream's path for `deepspeed._utils.logging`."""

from deepspeed._paths import alias
from deepspeed._utils.logging import log_dist, logger, print_dist, set_log_level_from_string, warning_once

__all__ = ["log_dist", "logger", "print_dist", "set_log_level_from_string", "warning_once"]

alias(__name__, "deepspeed._utils.logging")
