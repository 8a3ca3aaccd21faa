"""Tells a signal that is meant for the launcher from one that Slurm has sent to every process of a job.

A guard passes the first kind on. It must not pass on the second, since a rank would then start its handler again in
the middle of a save. Slurm's signal is recognised by its reaching both halves of the launcher.
"""

import os
import time
from typing import NamedTuple

_PATIENCE = 0.5  # Seconds that a signal to one half waits, under Slurm, for the same signal to the other half.


class Received(NamedTuple):
    number: int
    by_everyone: bool


class Inbox:
    def __init__(self) -> None:
        self._patience = _PATIENCE if "SLURM_JOB_ID" in os.environ else 0.0
        self._waiting: dict[tuple[int, bool], float] = {}  # When each is due, by its number and the half that got it.
        self._ready: list[Received] = []

    def is_undecided(self) -> bool:
        return bool(self._waiting)

    def add(self, number: int, *, by_front: bool) -> None:
        if not self._patience:
            self._ready.append(Received(number, by_everyone=False))
        elif self._waiting.pop((number, not by_front), None):
            self._ready.append(Received(number, by_everyone=True))
        else:
            self._waiting.setdefault((number, by_front), time.monotonic() + self._patience)

    def take(self) -> list[Received]:
        """The signals whose kind is now known."""
        ready = self._ready
        self._ready = []
        for key, due in list(self._waiting.items()):
            if due <= time.monotonic():
                del self._waiting[key]
                ready.append(Received(key[0], by_everyone=False))
        return ready
