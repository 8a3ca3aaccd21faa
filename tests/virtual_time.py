"""Clocks that move only when told to, so that tests of timings give exact figures on a busy machine."""

import contextlib
import multiprocessing
import os
import types

import torch
import torch.distributed as dist

from deepspeed._comm import sockets, streams, transport
from deepspeed._utils import timer


class RankClocks:
    """A clock for each CPU rank. Make it before the ranks, and call `install` in each.

    Ranks that meet, which over shared memory they do at every agreement and collective, all move to the latest time.
    """

    def __init__(self, world):
        self._posted = multiprocessing.get_context("fork").RawArray("d", 2 * world)
        self._world = world
        self._meetings = 0
        self.now = 0.0
        self.transfer_ms = 0.0  # What each piece of a collective takes once all ranks are there.

    def perf_counter(self):
        return self.now

    def advance(self, milliseconds):
        self.now += milliseconds / 1000

    def install(self):
        swap = sockets.Sockets.swap

        def meet(links, message, files=()):
            # A rank may post its next time before another has read this one, so two rows take turns.
            self._meetings += 1
            row = self._meetings % 2 * self._world
            self._posted[row + int(os.environ["RANK"])] = self.now
            answers = swap(links, message, files)
            self.now = max(self._posted[row : row + self._world])
            if message == b"read":
                self.advance(self.transfer_ms)
            return answers

        sockets.Sockets.swap = meet
        timer.time = streams.time = self


class _Stream:
    def __init__(self):
        self.time = 0.0  # The millisecond at which its work so far is over.

    def record_event(self, event=None):
        event = event or _Event()
        event.time = self.time
        return event

    def wait_event(self, event):
        self.time = max(self.time, event.time)

    wait_stream = wait_event


class _Event:
    def __init__(self, enable_timing=False):
        self._tells_time = enable_timing

    def synchronize(self):
        """The host is taken to be so far ahead that it never holds the device up."""

    def elapsed_time(self, end):
        assert self._tells_time and end._tells_time
        return end.time - self.time


class Gpu:
    """Stands in for `torch.cuda` and NCCL in one rank. Collectives take turns on one link, and block only streams."""

    Event = _Event

    def __init__(self, gather_ms, reduction_ms):
        self.compute = self._current = _Stream()
        self.Stream = lambda device: _Stream()
        self._link = _Stream()
        cpu = torch.device("cpu")
        streams._by_device[cpu] = streams.DeviceStreams(cpu, self)
        os.environ["DS_TRANSPORT"] = "collectives"
        timer.time = types.SimpleNamespace(perf_counter=lambda: self.compute.time / 1000)
        streams.time = None  # The host's clock would miss every wait.
        times = {transport.ALL_GATHER: gather_ms, transport.REDUCE_SCATTER: reduction_ms, "all_reduce": 0}
        slowed = {name: self._taking(milliseconds, getattr(dist, name)) for name, milliseconds in times.items()}
        transport.dist = types.SimpleNamespace(**{**vars(dist), **slowed})

    def run(self, milliseconds):
        self._current.time += milliseconds

    def current_stream(self, device=None):
        return self._current

    @contextlib.contextmanager
    def stream(self, stream):
        self._current = stream
        yield
        self._current = self.compute

    def _taking(self, milliseconds, collective):
        def issue(*args, async_op, **kwargs):
            collective(*args, **kwargs)
            self._link.wait_stream(self._current)
            self._link.time += milliseconds
            done = self._link.record_event()
            return types.SimpleNamespace(wait=lambda: self._current.wait_event(done))

        return issue
