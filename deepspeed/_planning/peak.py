"""The config for one stage and offload, the most memory that it takes, and the time of its step.

The peak is the resident state plus the worst moment of a traced update (replay.py).
"""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor, nn

from deepspeed._sharding.packing import block_limit
from deepspeed._utils.dtypes import DTYPES

from .estimates import Choice, Counts, Form, Memory, model_states
from .job import DISK_RATE, GPU_MEMORY_RATE, HOST_LINK_RATE, HOST_MEMORY_RATE, Job
from .replay import Packing, Replay, Sizes
from .trace import Trace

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
        """All that a GPU holds at the peak."""
        return self.states + self.activations + self.buffers


class Planner:
    """For one job, whose model and trace are those of its first rank. `experts` are the parameters that it divides."""

    def __init__(self, model: nn.Module, trace: Trace, job: Job, experts: Collection[Tensor] = ()) -> None:
        self.trace = trace
        self.job = job
        self.counts = Counts.of(model)
        self._model = model
        self._experts = experts
        self._dense_counts = Counts.of_parameters(param for param in model.parameters() if param not in experts)
        self._expert_counts = Counts.of_parameters(experts)
        self._buffer_bytes = sum(buffer.nbytes for buffer in model.buffers())
        self._itemsize = DTYPES[job.precision].itemsize
        memory = job.cluster.gpu_memory
        # The default sizes cost gigabytes, whatever the model.
        bucket = min(max(self.counts.trained // _FEWEST_BUCKETS, _SMALLEST_BUCKET), _LARGEST_BUCKET)
        block = block_limit(memory, DTYPES[job.precision]) if memory else None
        self._sizes = Sizes(bucket, self.counts.largest_layer + 2 * bucket, block)
        self._packings: dict[tuple[bool, bool], Packing] = {}
        self._replays: dict[Choice, Replay] = {}

    def config(self, choice: Choice, nvme_path: str | None = None) -> dict[str, Any]:
        """The config for which the figures hold."""
        job = self.job
        config = {
            "train_micro_batch_size_per_gpu": job.micro_batch,
            "gradient_accumulation_steps": job.accumulation,
            **{name: {"enabled": name == job.precision} for name in ("bf16", "fp16")},
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
            "zero_optimization": self._zero_section(choice, nvme_path),
        }
        precision: Any = config.get(job.precision)
        if choice.form.narrow_masters and precision:
            precision[f"{job.precision}_master_weights_and_grads"] = True
        if choice.form.moment_bits == 16:
            precision["bf16_optimizer_states"] = True
        if choice.form.moment_bits == 8:
            config["data_types"] = {"quantized_optimizer_states": True}
        if job.tensor > 1:
            config["tensor_parallel"] = {"autotp_size": job.tensor}
        if job.expert > 1:
            config["expert_parallel"] = {"enabled": True, "autoep_size": job.expert}
        return config

    def _zero_section(self, choice: Choice, nvme_path: str | None) -> dict[str, Any]:
        bucket, live, block = self._sizes
        zero: dict[str, Any] = {"stage": choice.stage, "reduce_bucket_size": bucket}
        if choice.shard_size:
            zero["shard_size"] = choice.shard_size
        if choice.stage == 3:
            zero |= {
                "stage3_prefetch_bucket_size": bucket,
                "stage3_max_live_parameters": live,
                "stage3_max_reuse_distance": live,
                "stage3_gather_16bit_weights_on_model_save": True,
            }
            if block is not None:
                zero["stage3_max_block_parameters"] = block
        for key, device in (("offload_optimizer", choice.optimizer), ("offload_param", choice.params)):
            if device != "none":
                zero[key] = {"device": device, **({"nvme_path": nvme_path} if device == "nvme" else {})}
        return zero

    def states(self, choice: Choice) -> Memory:
        """What one rank holds from step to step."""
        job = self.job
        dense = model_states(self._dense_counts, choice, job.replicas, self._itemsize)
        among_holders = dataclasses.replace(choice, shard_size=0)
        experts = model_states(self._expert_counts, among_holders, job.replicas // job.expert, self._itemsize)
        device, host, disk = map(sum, zip(dense, experts, strict=True))
        if choice.stage == 0:  # Its gradients are in the buckets, which last from their turn until the step.
            device -= self._itemsize * self.counts.trained
        return Memory(device + self._buffer_bytes, host, disk)

    def needs(self, choice: Choice) -> Needs:
        """The peaks, from building the model through its updates."""
        states, host, disk = self.states(choice)
        host += self.trace.on_host
        # Below stage 3 every rank loads the whole model, and lets go of it before the masters are made.
        if choice.stage == 3:
            host += self._itemsize * self.counts.largest_layer * self.job.tensor * self.job.expert
        else:
            total = self.job.tensor * self._dense_counts.total + self.job.expert * self._expert_counts.total
            host = max(host, self._itemsize * total)
        activations = self.trace.peak
        buffers = max(self._replay(choice).peak - activations, 0)
        gpus = self.job.cluster.gpus_per_node
        return Needs(states, activations, buffers, gpus * host, gpus * disk)

    def seconds(self, choice: Choice) -> float:
        """The modelled time of one update, with all its micro-batches."""
        job = self.job
        owned: float = self.counts.trained
        if choice.stage:
            owned = self._dense_counts.trained / (choice.shard_size or job.replicas)
            owned += self._expert_counts.trained * job.expert / job.replicas
        # The state and the weights are read and written. The gradients are read for the norm and for the update.
        state = 2 * owned * choice.form.nbytes(self._itemsize)
        moved = state + 4 * owned * self._itemsize
        update = moved / GPU_MEMORY_RATE
        if choice.optimizer != "none":
            gpus = job.cluster.gpus_per_node
            update = max(gpus * moved / HOST_MEMORY_RATE, owned * self._itemsize / HOST_LINK_RATE)
            update = max(update, 2 * gpus * self.states(choice).disk / DISK_RATE)
        return self._replay(choice).seconds + update

    def _replay(self, choice: Choice) -> Replay:
        choice = dataclasses.replace(choice, form=Form())  # The form changes only the resident state.
        if choice not in self._replays:
            kind = choice.stage == 3, choice.params == "none"  # Nothing else changes the packing.
            if kind not in self._packings:
                self._packings[kind] = Packing(self._model, self._experts, self.job, self._sizes, choice)
            self._replays[choice] = Replay(self.trace, self._packings[kind], self.job, choice)
        return self._replays[choice]
