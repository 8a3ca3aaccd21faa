"""How a node tells the runner what happened: marked lines on its standard error, which every starter carries."""

import contextlib
import dataclasses
import json
import os
import re
import signal
from typing import Any

_MARK = b"\x1edeepspeed "
_REPORT = re.compile(rb"(?:^\S+: )?" + _MARK + rb"(\{.*\})\r?\n", re.MULTILINE)  # pdsh puts "host: " in front.
_LONGEST = 8192


@dataclasses.dataclass(frozen=True)
class Failure:
    status: int  # The launcher's exit status.
    message: str
    requested: bool = False  # Someone asked the job to stop, so its ranks are sound and may want to save.
    delivered: bool = False  # Slurm sends the request to every rank itself, so no launcher passes it on.

    @classmethod
    def of_process(cls, name: str, returncode: int, log: str | None = None) -> "Failure":
        how = f"exit status {returncode}" if returncode > 0 else f"killed by {signal_name(-returncode)}"
        where = f"; its output is in {log}" if log else ""
        return cls(returncode if returncode > 0 else 128 - returncode, f"{name} failed first: {how}{where}")


@dataclasses.dataclass(frozen=True)
class Contact:
    """Where to send a signal for one of a starter's tasks."""

    task: int
    pid: int  # On the task's own node. It is 0 once the task has ended, as another process may then get the number.
    slurm_job: str = ""


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def write_stderr(data: bytes) -> None:
    """Losing the reader must not keep a guard from stopping its children."""
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(2, data) :]


def send_report(**fields: Any) -> None:
    write_stderr(_MARK + json.dumps(fields).encode() + b"\n")


class ReportFilter:
    """Takes the reports out of one stream. All else passes at once, so that progress bars stay live."""

    def __init__(self) -> None:
        self._held = b""

    def feed(self, chunk: bytes) -> tuple[bytes, list[dict[str, Any]]]:
        """Split the next chunk into output and reports. An empty chunk ends the stream."""
        data = self._held + chunk
        self._held = b""
        start = data.rfind(_MARK[:1])
        if chunk and start >= 0 and b"\n" not in data[start:] and len(data) - start < _LONGEST:
            self._held = data[start:]
            data = data[:start]
        reports = []
        for text in _REPORT.findall(data):
            with contextlib.suppress(ValueError):  # Other output cut into it; the exit status will still tell.
                reports.append(json.loads(text))
        return _REPORT.sub(b"", data), reports
