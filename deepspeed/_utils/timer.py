"""Stopwatches for the phases of a step, and a count of samples per second."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from deepspeed.accelerator import get_accelerator

from .logging import logger, print_dist

FORWARD_GLOBAL_TIMER = "fwd"
FORWARD_MICRO_TIMER = "fwd_microstep"
BACKWARD_GLOBAL_TIMER = "bwd"
BACKWARD_MICRO_TIMER = "bwd_microstep"
BACKWARD_INNER_GLOBAL_TIMER = "bwd_inner"
BACKWARD_INNER_MICRO_TIMER = "bwd_inner_microstep"
BACKWARD_REDUCE_GLOBAL_TIMER = "bwd_allreduce"
BACKWARD_REDUCE_MICRO_TIMER = "bwd_allreduce_microstep"
STEP_GLOBAL_TIMER = "step"
STEP_MICRO_TIMER = "step_microstep"


class SynchronizedWallClockTimer:
    """Named stopwatches that read milliseconds. Each waits for the device when it starts and stops."""

    class Timer:
        def __init__(self, name: str) -> None:
            self.name_ = name
            self.reset()

        def reset(self) -> None:
            self.started_ = False
            self._start = self._latest = self._total = 0.0
            self._intervals = 0

        def start(self) -> None:
            if self.started_:
                raise RuntimeError(f"timer {self.name_!r} is already running")
            self.started_ = True
            self._start = milliseconds()

        def stop(self, reset: bool = False, record: bool = False) -> None:
            """`reset` forgets the earlier intervals. Every interval is recorded, whatever `record` says."""
            if not self.started_:
                raise RuntimeError(f"timer {self.name_!r} is not running")
            latest = milliseconds() - self._start
            if reset:
                self.reset()
            self.started_ = False
            self._latest = latest
            self._total += latest
            self._intervals += 1

        def elapsed(self, reset: bool = True) -> float:
            """The latest interval."""
            return self._read(reset)[0]

        def elapsed_total(self, reset: bool = True) -> float:
            """All intervals since the last reset."""
            return self._read(reset)[1]

        def mean(self) -> float:
            return self._total / max(self._intervals, 1)

        def _read(self, reset: bool) -> tuple[float, float]:
            if running := self.started_:
                self.stop()
            figures = self._latest, self._total
            if reset:
                self.reset()
            if running:
                self.start()
            return figures

    def __init__(self) -> None:
        self.timers: dict[str, SynchronizedWallClockTimer.Timer] = {}

    def __call__(self, name: str) -> "SynchronizedWallClockTimer.Timer":
        """The timer of a name, which has `start`, `stop` and `elapsed`.

        Args:
            name: A new name makes a new timer.
        """
        if name not in self.timers:
            self.timers[name] = self.Timer(name)
        return self.timers[name]

    def get_timers(self) -> "dict[str, SynchronizedWallClockTimer.Timer]":
        """All timers by name."""
        return self.timers

    @staticmethod
    def memory_usage() -> str:
        """A line with the device's memory: in use, at its peak, and reserved."""
        device = get_accelerator()
        figures = {"in use": device.memory_allocated(), "peak": device.max_memory_allocated()}
        figures["reserved"] = device.memory_reserved()
        return "memory (MiB) | " + " | ".join(f"{name}: {size / 2**20:.0f}" for name, size in figures.items())

    def log(
        self,
        names: Iterable[str],
        normalizer: float = 1.0,
        reset: bool = True,
        memory_breakdown: bool = False,
        ranks: Sequence[int] | None = None,
    ) -> None:
        """Print the total milliseconds of some timers.

        Args:
            names: The timers. Unknown ones are passed over.
            normalizer: Each time is divided by it.
            reset: Start those timers from zero afterwards.
            memory_breakdown: Add the device's memory.
            ranks: The ranks that print. By default rank 0 does.
        """
        parts = [f"{name}: {self(name).elapsed_total(reset) / normalizer:.2f}" for name in names if name in self.timers]
        if memory_breakdown:
            parts.append(self.memory_usage())
        print_dist(" | ".join(["time (ms)", *parts]), ranks or [0])

    def get_mean(self, names: Iterable[str], normalizer: float = 1.0, reset: bool = True) -> dict[str, float]:
        """The mean milliseconds of some timers, by name.

        Args:
            names: The timers. Unknown ones are passed over.
            normalizer: Each time is divided by it.
            reset: Start those timers from zero afterwards.
        """
        means = {name: self(name).mean() / normalizer for name in names if name in self.timers}
        if reset:
            for name in means:
                self(name).reset()
        return means


def milliseconds() -> float:
    """Wait for the current stream, and return the time.

    Waiting for the whole device could last for ever, because another stream may hold a receive that is not yet matched.
    """
    if get_accelerator().device_name() == "cuda":
        torch.cuda.current_stream().synchronize()
    return 1000 * time.perf_counter()


class ThroughputTimer:
    """Samples per second over all ranks, between `start()` and `stop()`.

    Args:
        config: It has `enabled` and `synchronized`. The engine gives none, since an update waits for the device in any
            case.
        batch_size: The samples in one update, on all ranks together.
        start_step: So many updates are a warm-up, and do not count.
        steps_per_output: Log the speed after every so many updates.
        monitor_memory: Add the device's memory to that line.
        logging_fn: It takes that line, in place of the package's logger.
        sync_current_stream: A hint; no other stream is ever waited for.
    """

    def __init__(
        self,
        config: Any = None,
        batch_size: int | None = None,
        start_step: int = 2,
        steps_per_output: int | None = None,
        monitor_memory: bool = False,
        logging_fn: Callable[[str], Any] | None = None,
        sync_current_stream: bool = False,
    ) -> None:
        if isinstance(config, int):  # The older form, (batch_size, start_step).
            if batch_size is not None:
                start_step = batch_size
            batch_size = config
            config = None
        self.batch_size = batch_size or 1
        self.start_step = start_step
        self.steps_per_output = steps_per_output
        self.monitor_memory = monitor_memory
        self.logging = logging_fn or logger.info
        self._enabled = getattr(config, "enabled", True)
        self._synchronized = getattr(config, "synchronized", False)
        self.epoch_count = self.global_step_count = 0
        self._start: float | None = None
        self._seconds = 0.0
        self._window_seconds = 0.0
        self._samples = 0

    def update_epoch_count(self) -> None:
        """Add one to `epoch_count`."""
        self.epoch_count += 1

    def _now(self) -> float:
        return milliseconds() / 1000 if self._synchronized else time.perf_counter()

    def start(self) -> None:
        """Begin to time a micro-batch."""
        if self._start is None and self._enabled:
            self._start = self._now()

    def stop(self, global_step: bool = False, report_speed: bool = True) -> None:
        """End a micro-batch.

        Args:
            global_step: Whether it ends an update.
            report_speed: Log the speed, if that is due.
        """
        if self._start is not None:
            self._window_seconds += self._now() - self._start
            self._start = None
        if global_step:
            self.global_step_count += 1
            if self.global_step_count > self.start_step and self._window_seconds:
                self._seconds += self._window_seconds
                self._samples += self.batch_size
                if report_speed and self.steps_per_output and self.global_step_count % self.steps_per_output == 0:
                    memory = f", {SynchronizedWallClockTimer.memory_usage()}" if self.monitor_memory else ""
                    self.logging(f"step {self.global_step_count}: {self.avg_samples_per_sec():.1f} samples/s{memory}")
            self._window_seconds = 0.0

    def avg_samples_per_sec(self) -> float:
        """Zero until the warm-up is over."""
        return self._samples / self._seconds if self._samples else 0.0


class NoopTimer:
    """Takes the place of a `SynchronizedWallClockTimer` where timing is switched off. Every time is 0."""

    class Timer:
        """A timer that never runs."""

        def _ignore(self, **kwargs: Any) -> None:
            """Nothing is measured."""

        def _zero(self, **kwargs: Any) -> float:
            return 0

        start = stop = reset = _ignore
        elapsed = elapsed_total = mean = _zero

    def __call__(self, name: str) -> "NoopTimer.Timer":
        """A timer that measures nothing.

        Args:
            name: It is not used.
        """
        return self.Timer()

    def get_timers(self) -> dict[str, Any]:
        """There are none."""
        return {}

    def log(
        self, names: Any, normalizer: float = 1.0, reset: bool = True, memory_breakdown: bool = False, ranks: Any = None
    ) -> None:
        """There is nothing to log.

        Args:
            names, normalizer, reset, memory_breakdown, ranks: They are not used.
        """

    def get_mean(self, names: Any, normalizer: float = 1.0, reset: bool = True) -> None:
        """There are no means.

        Args:
            names, normalizer, reset: They are not used.
        """
