"""What all monitors share. Only rank 0 writes, and only there is a monitor's library imported."""

import abc
import importlib
import os
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

Event = tuple[str, Any, int]


class Monitor(abc.ABC):
    """A place to which rank 0 sends named values. A subclass gives `write_events`.

    Args:
        monitor_config: Its section of the config, which has `enabled`.
    """

    def __init__(self, monitor_config: Any) -> None:
        self.monitor_config = monitor_config
        self.enabled = monitor_config.enabled
        rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
        self.writes = self.enabled and rank == 0

    @abc.abstractmethod
    def write_events(self, event_list: Iterable[Event]) -> None:
        """Record values. It does nothing on the other ranks, or if the monitor is off.

        Args:
            event_list: Tuples of a name, a value and the step to which it belongs.
        """


def library(module: str, section: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{section}.enabled needs `pip install {package}`: {error}") from error


def make_folder(config: Any) -> str:
    folder = os.path.abspath(os.path.join(config.output_path, config.job_name))
    os.makedirs(folder, exist_ok=True)
    return folder


def plain(value: Any) -> Any:
    """A tensor or array of one element becomes a Python number."""
    return value.item() if hasattr(value, "item") else value
