"""The model as a pipeline with a stage for each rank, and the share of its time that the stages stand idle."""

import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from workloads import Model


class Stopwatch:
    """It times forward, loss and backward from outside, so alike for any engine."""

    def __init__(self) -> None:
        self._steps: list[list[float]] = []  # The start, the end of the last pass, and the seconds in passes.

    def start(self) -> None:
        self._steps.append([self._now(), 0, 0])

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start, result, step = self._now(), function(*args, **kwargs), self._steps[-1]
            step[1] = self._now()
            step[2] += step[1] - start
            return result

        return call

    def bubble(self, warmup: int) -> float:
        """Collective. The median step's idle share, from its start to the end of the last backward of any stage."""
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, self._steps[warmup:])
        return statistics.median(
            1 - statistics.fmean(busy for _, _, busy in ranks) / max(end - start for start, end, _ in ranks)
            for ranks in zip(*everyone, strict=True)
        )

    @staticmethod
    def _now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()


class PipelineStep:
    """Each row of a batch is a micro-batch."""

    def __init__(self, model: Model) -> None:
        from deepspeed.pipe import PipelineModule

        self.watch = Stopwatch()
        loss = self.watch.timed(lambda logits, ids: F.cross_entropy(logits.float().flatten(0, 1), ids.flatten()))
        layers = [model.tokens, *model.layers, nn.Sequential(model.last_norm, model.logits)]
        self.module = PipelineModule(layers, dist.get_world_size(), loss_fn=loss, partition_method="uniform")
        self.module.forward = self.watch.timed(self.module.forward)

    def __call__(self, engine: Any, ids: Tensor) -> Tensor:
        self.watch.start()
        with mock.patch("torch.autograd.backward", self.watch.timed(torch.autograd.backward)):
            return engine.train_batch((row[:, :-1], row[:, 1:]) for row in ids.split(1))
