"""What the config asks to be told while training: progress, timings, memory, events, a profile and the settings."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist

from deepspeed._comm import collectives as comm
from deepspeed._comm.host import host_group
from deepspeed._config.tools import DeepSpeedMonitorConfig
from deepspeed._config.training import DeepSpeedConfig
from deepspeed._monitor.base import Event
from deepspeed._monitor.monitor import MonitorMaster
from deepspeed._profiling.counter import uncompiled
from deepspeed._profiling.profiler import FlopsProfiler
from deepspeed._utils.logging import log_dist, print_dist
from deepspeed._utils.nvtx import label
from deepspeed._utils.timer import SynchronizedWallClockTimer, ThroughputTimer
from deepspeed.accelerator import get_accelerator

from .advice import advise
from .breakdown import Accountant, Breakdown

_PHASES = {"fwd": "forward", "bwd": "backward", "step": "step"}
_LABELS = {name: f"deepspeed.{word}" for name, word in _PHASES.items()}
_UPDATES_FOR_ADVICE = 5


class Progress(Protocol):
    """What the reports read from the engine."""

    global_rank: int
    global_steps: int
    global_samples: int
    skipped_steps: int
    optimizer: Any

    def get_lr(self) -> list[float]: ...


class Reports:
    """Rank 0 reports its own figures. Only progress goes through the logger, which clients turn down by default."""

    def __init__(self, config: DeepSpeedConfig, module: torch.nn.Module) -> None:
        self._config = config
        self._module = module
        self._accountant: Accountant | None = None
        self._breakdowns: list[Breakdown] = []  # Those since the last time for advice.
        self._remedy = ""  # The last that was printed.
        self.breakdown: Breakdown | None = None  # That of the last update.
        self._measuring = config.wall_clock_breakdown or config.memory_breakdown
        self._memory: dict[str, int] = {}
        self._loss: torch.Tensor | None = None
        self._shows_loss = False  # Only a pipeline knows the loss of all ranks, and so prints it.
        # This counts the updates until the one that is profiled. It is -1 afterwards, or if there is none.
        self._countdown = config.flops_profiler.profile_step if config.flops_profiler.enabled else -1
        self.timers = SynchronizedWallClockTimer()
        self.throughput = ThroughputTimer(None, config.train_batch_size)
        self.last_times: dict[str, float] = {}  # Milliseconds in each phase of the last timed update.
        self.monitor = MonitorMaster(DeepSpeedMonitorConfig.of(config))
        self.flops_profiler = FlopsProfiler(module, None, config.flops_profiler.recompute_fwd_factor)
        comm.configure(config)
        if config.dump_state:
            print_dist(config.describe("DeepSpeed settings"), [0])

    def begin_training(self, group: dist.ProcessGroup, device: torch.device) -> None:
        """Collective. The ranks of `group` compare their waits, which they can only if all of them measure."""
        if all(host_group(group).exchange(self._config.wall_clock_breakdown)):
            self._accountant = Accountant(group, device)

    def note_loss(self, loss: torch.Tensor, in_progress_line: bool = False) -> None:
        """Add one micro-batch's share of the update's loss. The sum stays on the device until the update."""
        self._shows_loss = in_progress_line
        if self.monitor.enabled or in_progress_line:
            share = loss.detach().to(torch.float32, copy=True).mean()
            self._loss = share if self._loss is None else self._loss + share

    def phase(self, name: str) -> contextlib.AbstractContextManager:
        """Surrounds a forward, a backward or a step. Forward passes that evaluate or generate only get a label."""
        if name == "fwd":
            if not torch.is_grad_enabled():
                return label(_LABELS[name])
            self.throughput.start()
        if (self._measuring or self._countdown == 0) and not self.timers(name).started_:
            return self._measure(name)
        return label(_LABELS[name])

    @contextlib.contextmanager
    def _measure(self, name: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._countdown == 0 and name == "fwd":
                stack.callback(self.flops_profiler.stop_profile)
                self.flops_profiler.resume_profile()
            elif self._countdown == 0 and name == "bwd":
                stack.enter_context(uncompiled())  # A recomputation must save the tensors that the forward did.
            self.timers(name).start()
            stack.callback(self.timers(name).stop)
            if self._accountant:
                stack.enter_context(self._accountant.meter.run())
            with label(_LABELS[name]):
                yield
        if self._config.memory_breakdown:
            self._memory[f"after {name}"] = get_accelerator().memory_allocated()

    def end_step(self, engine: Progress, boundary: bool) -> None:
        config = self._config
        step = engine.global_steps
        self.throughput.batch_size = config.train_batch_size
        self.throughput.stop(boundary)
        if not boundary:
            return
        if self._measuring or self._countdown == 0:
            self.last_times = {name: self.timers(name).elapsed_total() for name in _PHASES}
        if config.wall_clock_breakdown:
            _print_row(f"step {step} time (ms)", self.last_times)
        if self._accountant:
            self.breakdown = self._accountant.close(self.last_times)
            if engine.global_rank == 0:
                self._print_breakdown(step, self.breakdown)
        if config.memory_breakdown:
            sizes = {**self._memory, "peak": get_accelerator().max_memory_allocated()}
            _print_row(f"step {step} memory (MiB)", {name: size / 2**20 for name, size in sizes.items()})
        if config.steps_per_print and step % config.steps_per_print == 0:
            speed = f", {rate:.1f} samples/s" if (rate := self.throughput.avg_samples_per_sec()) else ""
            loss = f"loss: {self._loss.item():.4f}, " if self._shows_loss and self._loss is not None else ""
            log_dist(f"step {step}: {loss}lr {engine.get_lr()}, {engine.skipped_steps} skipped{speed}", [0])
        if self.monitor.enabled and engine.global_rank == 0:
            self.monitor.write_events(list(self._events(engine)))
        if self._countdown == 0:
            self._print_profile(engine)
        self._loss = None
        self._countdown = max(self._countdown - 1, -1)

    def _print_breakdown(self, step: int, breakdown: Breakdown) -> None:
        fullest = breakdown.fullest
        _print_row(f"step {step} breakdown (ms)", breakdown.times)
        sizes = f"{fullest.peak / 2**20:,.0f} of {fullest.capacity / 2**20:,.0f}"
        print_dist(f"step {step} peak memory (MiB) | {sizes} for {fullest.name}", [0])
        self._breakdowns.append(breakdown)
        if len(self._breakdowns) == _UPDATES_FOR_ADVICE:
            advice = advise(self._breakdowns, self._config, self._module)
            self._breakdowns = []
            if advice.remedy != self._remedy:
                print_dist(f"step {step} advice | {advice}", [0])
            self._remedy = advice.remedy

    def _events(self, engine: Progress) -> Iterator[Event]:
        """The monitors' events. The loss is logged at the sample count before the update, and the rest after it."""
        samples = engine.global_samples
        if self._loss is not None:
            yield "Train/Samples/train_loss", self._loss.item(), samples - self._config.train_batch_size
        yield "Train/Samples/lr", float(engine.get_lr()[0]), samples
        if self._config.fp16.enabled:
            yield "Train/Samples/loss_scale", engine.optimizer.cur_scale, samples
        if self._config.wall_clock_breakdown:
            for name, word in _PHASES.items():
                yield f"Train/Samples/elapsed_time_ms_{word}", self.last_times[name], samples
        if self.breakdown:
            for name, time in self.breakdown.times.items():
                yield f"Train/Samples/breakdown_ms_{name.replace(' ', '_')}", time, samples
            yield "Train/Samples/peak_memory_mib", self.breakdown.fullest.peak / 2**20, samples

    def _print_profile(self, engine: Progress) -> None:
        asked = self._config.flops_profiler
        profiler = self.flops_profiler
        profiler.ds_engine = weakref.proxy(engine)  # A cycle would keep a dropped engine's memory.
        if engine.global_rank == 0:
            step = engine.global_steps - 1
            profiler.print_model_profile(step, asked.module_depth, asked.top_modules, asked.detailed, asked.output_file)


def _print_row(title: str, figures: dict[str, float]) -> None:
    print_dist(" | ".join([title, *(f"{name}: {value:.2f}" for name, value in figures.items())]), [0])
