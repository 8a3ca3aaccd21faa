"""One CSV file for each event name."""

import contextlib
import csv
import os
import re
from collections.abc import Iterable
from typing import Any

from .base import Event, Monitor, make_folder, plain


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str) or not value.lstrip().startswith(("=", "+", "-", "@")):
        return value
    return f"'{value}"


def _number_cell(value: Any) -> Any:
    value = plain(value)
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            float(value)
            return value  # A formatted number, such as "-0.50", is no formula.
    return _cell(value)


class csvMonitor(Monitor):
    """Appends events to a CSV file for each name.

    Args:
        csv_config: The config's `csv_monitor` section.
    """

    def __init__(self, csv_config: Any) -> None:
        super().__init__(csv_config)
        self.output_path = csv_config.output_path
        self.job_name = csv_config.job_name
        self.log_dir = make_folder(csv_config) if self.writes else None

    def write_events(self, event_list: Iterable[Event]) -> None:
        if self.log_dir is None:
            return
        for name, value, step in event_list:
            with open(os.path.join(self.log_dir, re.sub("[/ ]", "_", name) + ".csv"), "a", newline="") as file:
                header = [] if file.tell() else [("step", _cell(name.rpartition("/")[2]))]
                csv.writer(file).writerows([*header, (_number_cell(step), _number_cell(value))])
