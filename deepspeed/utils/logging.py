"""Upstream's path for `deepspeed._utils.logging`."""

from deepspeed._paths import alias
from deepspeed._utils.logging import (
    LoggerFactory,
    log_dist,
    log_dist_once,
    logger,
    print_dist,
    print_json_dist,
    set_log_level_from_string,
    should_log_le,
    warning_once,
)

__all__ = [
    "LoggerFactory",
    "log_dist",
    "log_dist_once",
    "logger",
    "print_dist",
    "print_json_dist",
    "set_log_level_from_string",
    "should_log_le",
    "warning_once",
]

alias(__name__, "deepspeed._utils.logging")
