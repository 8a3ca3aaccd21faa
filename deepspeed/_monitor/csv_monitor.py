"""One CSV file for each event name."""

import csv
import os
import re
from collections.abc import Iterable
from typing import Any

from .base import Event, Monitor, make_folder, plain


class csvMonitor(Monitor):
    def __init__(self, csv_config: Any) -> None:
        super().__init__(csv_config)
        self.log_dir = make_folder(csv_config) if self.writes else None

    def write_events(self, event_list: Iterable[Event]) -> None:
        if self.log_dir is None:
            return
        for name, value, step in event_list:
            with open(os.path.join(self.log_dir, re.sub("[/ ]", "_", name) + ".csv"), "a", newline="") as file:
                header = [] if file.tell() else [("step", name.rpartition("/")[2])]
                csv.writer(file).writerows([*header, (plain(step), plain(value))])
