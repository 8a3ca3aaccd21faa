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
from deepspeed._planning.estimates import Choice, Counts, model_states
from deepspeed._sharding.bucket import MOST_UNMOVED
from deepspeed._sharding.layout import runs
from deepspeed._sharding.packing import block_limit, find_blocks, group_by_module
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
_FEWEST_BUCKETS = 16
_SMALLEST_BUCKET = 500_000
_LARGEST_BUCKET = 100_000_000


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
    gpu_memory: int | None = None  # In bytes. If it is known, blocks that are too large for it are gathered in parts.


def _trained(sets: list[list[Tensor]]) -> list[list[Tensor]]:
    trained = ([param for param in params if param.requires_grad] for params in sets)
    return [params for params in trained if params]


class Planner:
    def __init__(self, model: nn.Module, arrivals: Sequence[Arrival], job: Job) -> None:
        self.model = model
        self.arrivals = arrivals
        self.job = job
        self.counts = Counts.of(model)
        self._itemsize = DTYPES[job.precision].itemsize
        self._ranks = job.gpus_per_node * job.nodes
        self._block_limit = block_limit(job.gpu_memory, DTYPES[job.precision]) if job.gpu_memory else None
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
            if self._block_limit is not None:
                zero["stage3_max_block_parameters"] = self._block_limit
        for key, device in (("offload_optimizer", choice.optimizer), ("offload_param", choice.params)):
            if device != "none":
                zero[key] = {"device": device, **({"nvme_path": nvme_path} if device == "nvme" else {})}
        return {
            "train_micro_batch_size_per_gpu": self.job.micro_batch,
            "gradient_accumulation_steps": self.job.accumulation,
            **{name: {"enabled": name == self.job.precision} for name in ("bf16", "fp16")},
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
            "zero_optimization": zero,
        }

    def needs(self, choice: Choice) -> Needs:
        states, host, disk = model_states(self.counts, choice, self._ranks, self._itemsize)
        states += sum(buffer.nbytes for buffer in self.model.buffers())
        if choice.stage == 0:  # Its gradients are in the buckets, which last from their turn until the step.
            states -= self._itemsize * self.counts.trained
        peak = max(self._moments(choice))
        activations = max(arrival.peak for arrival in self.arrivals)
        # Below stage 3 every rank loads the whole model, and lets go of it before the masters are made.
        loading = self._itemsize * (self.counts.largest_layer if choice.stage == 3 else self.counts.total)
        host = host + loading if choice.stage == 3 else max(host, loading)
        return Needs(states, activations, peak - activations, *(self.job.gpus_per_node * n for n in (host, disk)))

    def _groups(self, params: Sequence[Tensor], whole: Container[nn.Module] = ()) -> list[list[Tensor]]:
        sizes = {param: param.numel() for param in params}
        return group_by_module(self.model, sizes, self._bucket, whole.__contains__)

    def _buckets(self, buffers: list[list[Tensor]]) -> list[list[Tensor]]:
        sized = ((buffer, sum(map(Tensor.numel, buffer))) for buffer in buffers)
        return [[param for buffer in run for param in buffer] for run in runs(sized, self._bucket)]

    def _layout(self, stage: int) -> tuple[list[list[Tensor]], list[list[Tensor]]]:
        """The parameters that are gathered together, and the persistent ones that lie in one buffer."""
        params: list[Tensor] = list(self.model.parameters())
        if stage < 3:
            return [], self._groups([param for param in params if param.requires_grad])
        threshold = DeepSpeedZeroConfig().param_persistence_threshold
        limit = sys.maxsize if self._block_limit is None else self._block_limit
        blocks = find_blocks(self.model, {param: param.numel() for param in params}, limit)
        groups = self._groups([param for param in params if param.numel() > threshold], blocks)
        return groups, self._groups([param for param in params if param.numel() <= threshold])

    def _last_arrivals(self, sets: list[list[Tensor]]) -> set[Tensor]:
        """Of each set of parameters, the one whose gradient comes last."""
        home = {param: index for index, params in enumerate(sets) for param in params}
        return set({home[param]: param for param, _, _ in self.arrivals if param in home}.values())

    def _moments(self, choice: Choice) -> Iterator[int]:
        """Bytes beyond the resident state, before each gradient arrives and whenever gradients move to a bucket."""
        groups, persistent = self._layout(choice.stage)
        buckets = self._buckets(_trained(groups)) + self._buckets(_trained(persistent))
        sizes = [sum(param.nbytes for param in bucket) for bucket in buckets]
        home = {param: index for index, bucket in enumerate(buckets) for param in bucket}
        sharded = {param for group in groups for param in group}
        ends_buffer = self._last_arrivals(groups + persistent)
        ends_bucket = self._last_arrivals(buckets)

        group_bytes = [sum(param.nbytes for param in group) for group in groups] or [0]
        with_the_next = map(sum, itertools.pairwise([0, *group_bytes]))
        most_gathered = max(self._itemsize * self._live, *with_the_next)
        to_gather = sum(group_bytes)
        # Inside a window, stages 0 and 1 leave whole gradients on the parameters.
        held_back = sum(sizes) if choice.stage < 2 and self.job.accumulation > 1 else 0
        yield max(arrival.peak for arrival in self.arrivals) + held_back
        if choice.stage == 0:  # At the step it has all its buckets, also those that this batch did not reach.
            yield sum(sizes)

        unmoved = dict.fromkeys(range(len(buckets)), 0)
        filling: dict[int, int] = {}
        sent = 0  # The bucket in flight, or at stage 0 all so far.
        for param, peak, live in self.arrivals:
            bucket = home[param]
            others = min(most_gathered, to_gather) + held_back + sent + sum(unmoved.values())
            yield peak + others + sum(filling.values())
            unmoved[bucket] += param.nbytes
            # The gradients of a group reach their parameters together, at the end of its backward.
            is_many = unmoved[bucket] >= MOST_UNMOVED * self._itemsize and param not in sharded
            if is_many or param in ends_buffer:
                filling[bucket] = sizes[bucket]
                unmoved[bucket] = 0
                yield live + others + sum(filling.values())
            if held_back:
                held_back -= param.nbytes
            if param in sharded:
                to_gather -= param.nbytes
            if param in ends_bucket:
                sent = filling.pop(bucket) + (sent if choice.stage == 0 else 0)
