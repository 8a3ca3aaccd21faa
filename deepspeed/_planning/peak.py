"""The config for one stage and offload, and the most memory that it takes.

The peak is the resident state plus the worst moment of a traced micro-step, replayed with the core's own grouping.
"""

import itertools
import sys
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from deepspeed._config.zero import DeepSpeedZeroConfig
from deepspeed._sharding.estimates import Choice, Counts, model_states
from deepspeed._sharding.layout import runs
from deepspeed._sharding.packing import find_blocks, group_by_module
from deepspeed._utils.dtypes import DTYPES

from .trace import Arrival

# Roughly by the bytes that a step moves, and the speed of the link that they cross.
CHOICES = (
    *(Choice(stage) for stage in range(4)),
    *(Choice(stage, "cpu") for stage in (1, 2, 3)),
    Choice(3, "cpu", "cpu"),
    Choice(3, "nvme", "cpu"),
    Choice(3, "nvme", "nvme"),
)
_FEWEST_BUCKETS, _SMALLEST_BUCKET, _LARGEST_BUCKET = 16, 500_000, 100_000_000


class Needs(NamedTuple):
    """In bytes. The first three are of a GPU, and the last two of a node."""

    states: int
    activations: int
    buffers: int
    host: int
    disk: int

    @property
    def gpu(self) -> int:
        return self.states + self.activations + self.buffers


@dataclass(frozen=True)
class Job:
    gpus_per_node: int = 1
    nodes: int = 1
    micro_batch: int = 1
    accumulation: int = 1
    precision: str = "bf16"


class Planner:
    def __init__(self, model: nn.Module, arrivals: Sequence[Arrival], job: Job) -> None:
        self.model, self.arrivals, self.job, self.counts = model, arrivals, job, Counts.of(model)
        self._itemsize, self._ranks = DTYPES[job.precision].itemsize, job.gpus_per_node * job.nodes
        # The default sizes cost gigabytes, whatever the model.
        self._bucket = min(max(self.counts.trained // _FEWEST_BUCKETS, _SMALLEST_BUCKET), _LARGEST_BUCKET)
        self._live = self.counts.largest_layer + 2 * self._bucket

    def config(self, choice: Choice, nvme_path: str | None = None) -> dict[str, Any]:
        zero: dict[str, Any] = {"stage": choice.stage, "reduce_bucket_size": self._bucket}
        if choice.stage == 3:
            zero |= {
                "stage3_prefetch_bucket_size": self._bucket,
                "stage3_max_live_parameters": self._live,
                "stage3_max_reuse_distance": self._live,
                "stage3_gather_16bit_weights_on_model_save": True,
            }
        for key, device in (("offload_optimizer", choice.optimizer), ("offload_param", choice.params)):
            if device != "none":
                zero[key] = {"device": device, **({"nvme_path": nvme_path} if device == "nvme" else {})}
        return {
            "train_micro_batch_size_per_gpu": self.job.micro_batch,
            "gradient_accumulation_steps": self.job.accumulation,
            **{name: {"enabled": name == self.job.precision} for name in ("bf16", "fp16")},
            # Ours reads 16-bit gradients as they are. Torch's would need an fp32 copy of them.
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
            "zero_optimization": zero,
        }

    def needs(self, choice: Choice) -> Needs:
        states, host, disk = model_states(self.counts, choice, self._ranks, self._itemsize)
        states += sum(buffer.nbytes for buffer in self.model.buffers())
        if choice.stage == 0:  # Its gradients are in the buckets, which last from their turn until the step.
            states -= self._itemsize * self.counts.trained
        peak, activations = max(self._moments(choice)), max(arrival.peak for arrival in self.arrivals)
        # Below stage 3 every rank loads the whole model, and lets go of it before the masters are made.
        loading = self._itemsize * (self.counts.largest_layer if choice.stage == 3 else self.counts.total)
        host = host + loading if choice.stage == 3 else max(host, loading)
        return Needs(states, activations, peak - activations, *(self.job.gpus_per_node * n for n in (host, disk)))

    def _groups(self, params: Sequence[Tensor], whole: Container[nn.Module] = ()) -> list[list[Tensor]]:
        sizes = {param: param.numel() for param in params}
        return group_by_module(self.model, sizes, self._bucket, whole.__contains__)

    def _buckets(self, groups: list[list[Tensor]]) -> list[list[Tensor]]:
        flats = ([param for param in group if param.requires_grad] for group in groups)
        sized = ((flat, sum(map(Tensor.numel, flat))) for flat in flats if flat)
        return [[param for flat in run for param in flat] for run in runs(sized, self._bucket)]

    def _moments(self, choice: Choice) -> Iterator[int]:
        """Bytes beyond the resident state, before and after each gradient moves into its bucket."""
        threshold = DeepSpeedZeroConfig().param_persistence_threshold if choice.stage == 3 else -1
        params: list[Tensor] = [param for param in self.model.parameters() if param.requires_grad or choice.stage == 3]
        blocks = find_blocks(self.model, {p: p.numel() for p in params}, sys.maxsize) if choice.stage == 3 else set()
        units = self._groups([param for param in params if param.numel() > threshold], blocks)
        buckets = self._buckets(units) + self._buckets(self._groups([p for p in params if p.numel() <= threshold]))
        sizes = [sum(param.nbytes for param in bucket) for bucket in buckets]
        home = {param: index for index, bucket in enumerate(buckets) for param in bucket}
        last = {home[arrival.param]: arrival.param for arrival in self.arrivals}

        unit_bytes = [sum(param.nbytes for param in unit) for unit in units if choice.stage == 3] or [0]
        with_the_next = map(sum, itertools.pairwise([0, *unit_bytes]))
        most_gathered, to_come = max(self._itemsize * self._live, *with_the_next), sum(unit_bytes)
        # Inside a window, stages 0 and 1 leave whole gradients on the parameters.
        waiting = sum(sizes) if choice.stage < 2 and self.job.accumulation > 1 else 0
        yield max(arrival.peak for arrival in self.arrivals) + waiting
        yield sum(sizes) if choice.stage == 0 else 0  # At the step, also those that this batch did not reach.

        filling: dict[int, int] = {}
        sent = 0  # The bucket in flight, or at stage 0 all so far.
        for param, peak, live in self.arrivals:
            others = min(most_gathered, to_come) + waiting + sent
            yield peak + others + sum(filling.values())
            filling[home[param]] = sizes[home[param]]
            yield live + others + sum(filling.values())
            waiting -= param.nbytes if waiting else 0
            to_come -= param.nbytes if choice.stage == 3 and param.numel() > threshold else 0
            if last[home[param]] is param:
                sent = filling.pop(home[param]) + (sent if choice.stage == 0 else 0)
