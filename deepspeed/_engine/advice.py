"""Names the setting that would help, from the breakdowns of a few updates. docs/slow.md explains each remedy.

Each cause has a list of remedies, the best first. The advice is the first that applies and fits in the spare memory.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from deepspeed._comm.logger import comms_logger
from deepspeed._comm.waits import Cause
from deepspeed._config.training import DeepSpeedConfig
from deepspeed._parallel.pipeline.module import PipelineModule
from deepspeed._sharding import numel_of

from .breakdown import COMPUTE, OUTSIDE, Breakdown

_WORTH_MENDING = 0.1  # A smaller share of an update gets no advice.
_USABLE_MEMORY = 0.85  # The rest is left for the allocator's fragments and for NCCL's buffers.
_OPTIMIZER_BYTES = 12  # Adam's master and two moments.
_GOOD_BUCKET = 25_000_000  # A bucket of this many elements fills a link, and one of a tenth of it does not.
_ENOUGH_BUCKETS = 8  # The last one cannot overlap the backward, so it should be a small part of the gradients.
_HOST_UPDATE = "the update on the host"
_LARGER_MICRO_BATCH = 'Raise "train_micro_batch_size_per_gpu", so that there is more compute for each byte that moves'
_MORE_ACCUMULATION = 'Raise "gradient_accumulation_steps", since this happens once an update. The batch grows with it'


class Advice(NamedTuple):
    """What takes the time, and what to do about it."""

    finding: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.finding}. {self.remedy}."


class _Remedy(NamedTuple):
    text: str
    nbytes: float = 0  # The memory that it takes on each rank.


def advise(updates: Sequence[Breakdown], config: DeepSpeedConfig, module: nn.Module) -> Advice:
    """The update of median length decides, so that neither a warm-up nor a save does."""
    update = sorted(updates, key=lambda each: each.total)[len(updates) // 2]
    losses = {name: time for name, time in update.times.items() if name != COMPUTE}
    if config.zero_config.stage and config.zero_config.offload_optimizer:
        # The host's update holds the device up as a wait does. The waits in it are counted already.
        losses[_HOST_UPDATE] = update.phases["step"] - update.typical.waits
    cause = max(losses, key=losses.__getitem__)
    if losses[cause] <= _WORTH_MENDING * update.total:
        return Advice("No wait takes more than a tenth of the time", "To see what compute does, use torch.profiler")

    finding = f"{losses[cause] / update.total:.0%} of the time goes to {cause}"
    if cause == Cause.RANKS.value:
        return Advice(finding.replace(cause, "waiting for the slowest rank"), _for_lateness(updates, update))
    if cause == OUTSIDE:
        return Advice(finding.replace("goes to", "passes"), _for_outside(update, module))
    if cause in (Cause.GATHER.value, Cause.REDUCTION.value) and comms_logger.enabled:
        return Advice(finding, 'Switch "comms_logger" off, since it keeps collectives from overlapping compute')

    job = _Job(update, config, module)
    remedies = {
        Cause.GATHER.value: job.for_gathers,
        Cause.REDUCTION.value: job.for_reductions,
        Cause.OFFLOAD.value: job.for_copies,
        _HOST_UPDATE: job.for_host_update,
    }
    spare = max(_USABLE_MEMORY * update.fullest.capacity - update.fullest.peak, 0)
    remedy = next(each for each in remedies[cause]() if each.nbytes <= spare)
    price = f". That takes about {remedy.nbytes / 2**20:,.0f} MiB more on each rank" if remedy.nbytes >= 2**20 else ""
    return Advice(finding, remedy.text + price)


def _for_lateness(updates: Sequence[Breakdown], update: Breakdown) -> str:
    slowest = update.slowest
    more_outside = slowest.outside - update.typical.outside
    more_compute = slowest.compute - update.typical.compute
    is_usual = sum(each.slowest.rank == slowest.rank for each in updates) >= len(updates) - 1
    if not is_usual or more_outside + more_compute < update.times[Cause.RANKS.value] / 2:
        if more_outside > max(more_compute, update.times[Cause.RANKS.value] / 2):
            return 'The ranks take turns to be late from outside the engine. Raise the data loader\'s "num_workers"'
        return "The ranks take turns to be slowest. Give them equal work, by packing sequences or grouping by length"
    if more_outside > more_compute:
        return f"It is {slowest.name}, which is late from outside the engine. Look at its data loader and its logging"
    return f"It is {slowest.name}, which computes for longer. Look at the size of its batches, and at its device"


def _for_outside(update: Breakdown, module: nn.Module) -> str:
    if not update.phases["bwd"]:
        return "That includes backward, which is timed only if you call engine.backward(loss)"
    if isinstance(module, PipelineModule):
        return 'That includes waiting for other stages. Raise "gradient_accumulation_steps", or balance the stages'
    return 'Raise the data loader\'s "num_workers", or log, evaluate and save less often'


class _Job:
    """The sizes of a job, and the remedies that follow from them. Each list ends with one that takes no memory."""

    def __init__(self, update: Breakdown, config: DeepSpeedConfig, module: nn.Module) -> None:
        self._config = config
        self._zero = config.zero_config
        params = list(module.parameters())
        trained = [param for param in params if param.requires_grad]
        self._numel = sum(map(numel_of, params))
        self._trained = sum(map(numel_of, trained))
        self._weight_bytes = sum(numel_of(param) * param.element_size() for param in params)
        self._gradient_bytes = sum(numel_of(param) * param.element_size() for param in trained)
        self._ranks = len(update.hosts)
        self._shards = self._zero.shard_size if 0 < self._zero.shard_size < self._ranks else self._ranks
        sizes = set(collections.Counter(update.hosts).values())
        # The ranks on each node, if the nodes are alike and the shards span several of them.
        self._node = min(sizes) if len(sizes) == 1 and 1 < min(sizes) < self._shards else 0

    def for_gathers(self) -> Iterator[_Remedy]:
        zero = self._zero
        once_an_update = zero.stage < 3
        if zero.stage < 3 and zero.overlap_comm is False:
            yield _Remedy('Remove "overlap_comm": false, so that the new weights travel during the next forward')
        if zero.stage == 3:
            once_an_update = self._numel <= min(zero.max_live_parameters, zero.max_reuse_distance // 2)
            if not zero.prefetch_bucket_size:
                yield _Remedy('Remove "stage3_prefetch_bucket_size": 0, so that the next block travels during this one')
            if not once_an_update:
                keys = f'"stage3_max_live_parameters": {self._numel}, "stage3_max_reuse_distance": {2 * self._numel}'
                yield _Remedy(f"Set {keys}, so that backward reuses what forward has gathered", self._weight_bytes)
        yield from self._hybrid()
        if self._node and not once_an_update and zero.zero_hpz_partition_size == 1:
            text = f'Set "zero_hpz_partition_size": {self._node}, so that backward gathers within a node'
            yield _Remedy(text, self._weight_bytes / self._node)
        if once_an_update and not zero.offload_param:
            yield _Remedy(_MORE_ACCUMULATION)
        yield self._last_resort(zero.stage == 3, "zero_quantized_weights")

    def for_reductions(self) -> Iterator[_Remedy]:
        zero = self._zero
        config = self._config
        buckets = self._trained / zero.reduce_bucket_size
        best = max(_GOOD_BUCKET, self._trained // (4 * _ENOUGH_BUCKETS))
        if buckets > _ENOUGH_BUCKETS and zero.reduce_bucket_size < _GOOD_BUCKET // 10:
            yield _Remedy(f'Set "reduce_bucket_size": {_GOOD_BUCKET}, so that there are fewer, larger collectives')
        if zero.stage == 2 and config.gradient_accumulation_steps > 1:
            text = 'Set "stage": 1, which reduces once an update and not in every backward'
            yield _Remedy(text, self._gradient_bytes)
        if buckets < _ENOUGH_BUCKETS and 2 * best <= min(self._trained, zero.reduce_bucket_size):
            yield _Remedy(f'Set "reduce_bucket_size": {best}, so that reductions start earlier in the backward')
        yield from self._hybrid()
        wire = config.communication_data_type or config.data_types.grad_accum_dtype
        if wire and config.dtype and wire.itemsize > config.dtype.itemsize:
            name = "bf16" if config.bf16.enabled else "fp16"
            yield _Remedy(f'Set "communication_data_type": "{name}", which halves the bytes and rounds the sums')
        if zero.stage < 2:
            yield _Remedy(_MORE_ACCUMULATION)
        yield self._last_resort(True, "zero_quantized_gradients")

    def for_copies(self) -> Iterator[_Remedy]:
        zero = self._zero
        sections = {"offload_param": zero.offload_param, "offload_optimizer": zero.offload_optimizer}
        for key, section in sections.items():
            if section and section.device == "cpu" and not section.pin_memory:
                yield _Remedy(f'Set "pin_memory": true in "{key}", so that its copies overlap compute')
        if zero.offload_param and zero.stage == 3:
            yield _Remedy('Remove "offload_param"', self._weight_bytes / self._shards)
        if zero.offload_optimizer and zero.stage:
            yield self._without_offloaded_optimizer()
        for key, section in sections.items():
            if section and section.device == "nvme":
                yield _Remedy(f'Set "device": "cpu" in "{key}" if the host has the memory, or use a faster disk')
        yield _Remedy(_LARGER_MICRO_BATCH)

    def for_host_update(self) -> Iterator[_Remedy]:
        yield self._without_offloaded_optimizer()
        yield _Remedy(_MORE_ACCUMULATION)

    def _without_offloaded_optimizer(self) -> _Remedy:
        state = self._gradient_bytes + _OPTIMIZER_BYTES * self._trained
        return _Remedy('Remove "offload_optimizer"', state / self._shards)

    def _hybrid(self) -> Iterator[_Remedy]:
        if self._node and self._zero.stage:
            by_stage = (_OPTIMIZER_BYTES * self._trained, self._gradient_bytes, self._weight_bytes)
            more = sum(by_stage[: self._zero.stage]) * (1 / self._node - 1 / self._shards)
            yield _Remedy(f'Set "shard_size": {self._node}, so that only a share of the gradients leaves a node', more)

    def _last_resort(self, can_quantize: bool, key: str) -> _Remedy:
        if can_quantize and not getattr(self._zero, key):
            return _Remedy(f'{_LARGER_MICRO_BATCH}. Or set "{key}": true, which sends rounded values')
        return _Remedy(_LARGER_MICRO_BATCH)
