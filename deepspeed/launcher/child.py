"""One process that a guard starts: a rank, or a starter."""

import contextlib
import ctypes
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable

from .reports import Contact

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


@dataclasses.dataclass
class Child:
    name: str
    command: list[str]
    env: dict[str, str]
    cpus: list[int] | None = None
    log: str | None = None
    # A starter's standard error carries reports, and it reads `feed` in place of the launcher's input.
    is_starter: bool = False
    feed: bytes = b""
    # No starter passes every signal on unchanged. So a second run of it, the messenger, runs `kill` on the nodes.
    # This makes one, for a signal's number and the tasks that are to get it.
    messenger: "Callable[[int, list[Contact]], Child] | None" = None
    tasks: int = 0
    # MPI and Slurm end their tasks when they get SIGTERM themselves. ssh only hangs up.
    ends_its_tasks: bool = False

    def start(self) -> "subprocess.Popen[bytes]":
        with contextlib.ExitStack() as files:
            stdin = stdout = None
            if self.log:
                os.makedirs(os.path.dirname(self.log), exist_ok=True)
                stdout = files.enter_context(open(self.log, "ab"))
            if self.is_starter:
                stdin = files.enter_context(tempfile.TemporaryFile())
                stdin.write(self.feed)
                stdin.seek(0)
            return subprocess.Popen(
                self.command,
                env=self.env,
                stdin=stdin,
                stdout=stdout,
                stderr=subprocess.PIPE if self.is_starter and not self.log else stdout,
                close_fds=False,  # MPI hands a rank its connection as an inherited descriptor.
                preexec_fn=self._prepare,
            )

    def _prepare(self) -> None:
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # For when the launcher and its guard are killed together.
        if self.cpus:
            os.sched_setaffinity(0, self.cpus)
