"""What the config asks to be told while training: progress, timings, memory and the settings themselves."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from deepspeed.accelerator import get_accelerator
from deepspeed.utils.logging import log_dist, print_dist
from deepspeed.utils.timer import SynchronizedWallClockTimer, ThroughputTimer

from .config import DeepSpeedConfig
from .config_utils import Status

if TYPE_CHECKING:
    from .engine import DeepSpeedEngine

_PHASES = ("fwd", "bwd", "step")
_UNMEASURED = contextlib.nullcontext()


class Reports:
    """Rank 0 prints its own figures. Only progress goes through the logger, which clients turn down by default."""

    def __init__(self, config: DeepSpeedConfig, module: torch.nn.Module) -> None:
        self._config = config
        self._measuring = config.wall_clock_breakdown or config.memory_breakdown
        self._memory: dict[str, int] = {}
        self.timers, self.throughput = SynchronizedWallClockTimer(), ThroughputTimer(config.train_batch_size)
        self.last_times: dict[str, float] = {}  # Milliseconds in each phase of the last update.
        if config.dump_state:
            lines = [f"{name} = {value!r}" for name, value, _ in config.settings(Status.WORKS)]
            print_dist("\n  ".join(["DeepSpeed settings:", *lines]), [0])

    def note_loss(self, loss: torch.Tensor) -> None:
        """One micro-batch's share of the update's loss."""

    def phase(self, name: str) -> contextlib.AbstractContextManager:
        """Surrounds a forward, a backward or a step. Forward passes that evaluate or generate do not count."""
        if name == "fwd":
            if not torch.is_grad_enabled():
                return _UNMEASURED
            self.throughput.start()
        return self._measure(name) if self._measuring and not self.timers(name).started_ else _UNMEASURED

    @contextlib.contextmanager
    def _measure(self, name: str) -> Iterator[None]:
        self.timers(name).start()
        try:
            yield
        finally:
            self.timers(name).stop()
            if self._config.memory_breakdown:
                self._memory[f"after {name}"] = get_accelerator().memory_allocated()

    def end_step(self, engine: "DeepSpeedEngine", boundary: bool) -> None:
        config, step = self._config, engine.global_steps
        self.throughput.batch_size = config.train_batch_size
        self.throughput.stop(boundary)
        if not boundary:
            return
        if config.wall_clock_breakdown:
            self.last_times = {name: self.timers(name).elapsed_total() for name in _PHASES}
            _print_row(f"step {step} time (ms)", self.last_times)
        if config.memory_breakdown:
            sizes = {**self._memory, "peak": get_accelerator().max_memory_allocated()}
            _print_row(f"step {step} memory (MiB)", {name: size / 2**20 for name, size in sizes.items()})
        if config.steps_per_print and step % config.steps_per_print == 0:
            speed = f", {rate:.1f} samples/s" if (rate := self.throughput.avg_samples_per_sec()) else ""
            log_dist(f"step {step}: lr {engine.get_lr()}, {engine.skipped_steps} skipped{speed}", [0])


def _print_row(title: str, figures: dict[str, float]) -> None:
    print_dist(" | ".join([title, *(f"{name}: {value:.2f}" for name, value in figures.items())]), [0])
