"""Where the time of an update goes, for `wall_clock_breakdown`: the ranks put their measured waits together.

A rank's wait for a collective has two parts: the transfer, and the lateness of other ranks. The rank that comes last
waits for nobody. So the shortest wait of any rank counts as the transfer, and the rest as waiting for the slowest rank.
"""

import socket
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from deepspeed._comm.host import HostGroup, digest
from deepspeed._comm.streams import streams_for
from deepspeed._comm.waits import Cause, Meter
from deepspeed._utils.timer import milliseconds
from deepspeed.accelerator import get_accelerator

COMPUTE = "compute"
OUTSIDE = "outside the engine"


class Account(NamedTuple):
    """One rank's update, in milliseconds and bytes."""

    rank: int
    host: str
    compute: float
    waits: float
    outside: float
    peak: int
    capacity: int

    @property
    def name(self) -> str:
        """The rank, as a message names it."""
        return f"rank {self.rank} on {self.host}"


class Breakdown(NamedTuple):
    """One update of all ranks."""

    times: dict[str, float]  # These are the typical rank's, and add up to the length of its update.
    phases: dict[str, float]  # This rank's forward, backward and step.
    typical: Account  # Half the ranks have waited less than this one.
    slowest: Account  # It has waited least.
    fullest: Account  # It has the least memory to spare.
    hosts: list[str]  # Each rank's.

    @property
    def total(self) -> float:
        """The milliseconds from the end of the update before to the end of this one."""
        return sum(self.times.values())


class Accountant:
    """Makes the breakdown of each update. All ranks of `group` must make one, and call `close` after each update."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.meter = Meter(streams_for(device))
        # The channel is this object's own, since a signal's handler may start a save in the middle of an exchange.
        self._host = HostGroup(group)
        accelerator = get_accelerator()
        self._capacity = accelerator.total_memory()
        if device.type == "cpu":  # The ranks of a node share its memory.
            self._capacity //= accelerator.device_count()
        self._start = milliseconds()

    def close(self, phases: dict[str, float]) -> Breakdown:
        """Collective. `phases` has the milliseconds that this rank has spent inside the engine since the last call."""
        inside = sum(phases.values())
        outside = max(milliseconds() - self._start - inside, 0.0)
        waits = self.meter.take()
        waited = sum(time for _, time in waits)
        peak = get_accelerator().max_memory_allocated()
        compute = max(inside - waited, 0.0)
        own = Account(dist.get_rank(), socket.gethostname(), compute, waited, outside, peak, self._capacity)

        transfers = self._transfers(waits)
        accounts = self._host.exchange(own)
        by_waits = sorted(accounts, key=lambda account: account.waits)
        typical = by_waits[len(accounts) // 2]
        lateness = max(typical.waits - sum(transfers.values()), 0.0)
        times = {COMPUTE: typical.compute, **transfers, Cause.RANKS.value: lateness, OUTSIDE: typical.outside}
        fullest = min(accounts, key=lambda account: account.capacity - account.peak)
        self._start = milliseconds()
        return Breakdown(times, phases, typical, by_waits[0], fullest, [account.host for account in accounts])

    def _transfers(self, waits: list[tuple[Cause, float]]) -> dict[str, float]:
        """For each cause but the ranks' lateness, the sum of the shortest waits."""
        if not self._host.unanimous(digest([cause.value for cause, _ in waits])):
            # Some rank has joined a collective outside the timed calls, so only the totals can be compared.
            waits = list(_totals(waits).items())
        shortest = self._host.least(np.array([time for _, time in waits])).tolist()
        totals = _totals([(cause, time) for (cause, _), time in zip(waits, shortest, strict=True)])
        return {cause.value: time for cause, time in totals.items() if cause is not Cause.RANKS}


def _totals(waits: list[tuple[Cause, float]]) -> dict[Cause, float]:
    totals = dict.fromkeys(Cause, 0.0)
    for cause, time in waits:
        totals[cause] += time
    return totals
