"""Plays a trace through the core's own grouping and prefetcher, to find the peak of memory and the time of a step.

Compute and each link have a clock. A collective starts once its link is free and compute has reached it, and holds up
compute only where the engine waits for it. All ranks are taken to be in step, and the host to be ahead of its GPU.
"""

import collections
import itertools
import sys
import types
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import MISSING, fields, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from deepspeed._config.zero import DeepSpeedZeroConfig
from deepspeed._sharding.bucket import MOST_UNMOVED
from deepspeed._sharding.group import Policy
from deepspeed._sharding.layout import runs
from deepspeed._sharding.packing import find_blocks, group_by_module
from deepspeed._sharding.plan import Plan
from deepspeed._sharding.prefetch import Prefetcher

from .estimates import Choice
from .job import DISK_RATE, GPU_MEMORY_RATE, HOST_LINK_RATE, Job
from .trace import Event, Trace


class Sizes(NamedTuple):
    """Those of the config, in elements. `bucket` is the prefetch's too, and `live` the reuse distance."""

    bucket: int
    live: int
    block: int | None


class Part:
    """Parameters that travel in one collective."""

    def __init__(self, params: Sequence[Tensor], is_expert: bool) -> None:
        self.params = params
        self.is_expert = is_expert
        self.numel = sum(param.numel() for param in params)
        self.nbytes = sum(param.nbytes for param in params)


class Packing:
    """How the core would pack a model: what is gathered together, what stays whole, and what is reduced together."""

    def __init__(self, model: nn.Module, experts: Collection[Tensor], job: Job, sizes: Sizes, choice: Choice) -> None:
        self._model = model
        self._experts = experts
        self.sizes = sizes
        params: list[Tensor] = list(model.parameters())
        self.groups: list[list[Part]] = []
        if choice.stage == 3:
            threshold = DeepSpeedZeroConfig().param_persistence_threshold
            # An expert that no other rank has needs no gather, unless it comes from the host.
            unshared = experts if job.expert == job.replicas and choice.params == "none" else ()
            whole = {param: None for param in params if param.numel() <= threshold or param in unshared}
            blocks = find_blocks(model, {param: param.numel() for param in params}, sizes.block or sys.maxsize)
            self.groups = self._pack([param for param in params if param not in whole], blocks)
            params = list(whole)
        self.persistent = [part for parts in self._pack(params) for part in parts]
        self.buckets = self._buckets(itertools.chain(*self.groups)) + self._buckets(self.persistent)

    def _pack(self, params: Sequence[Tensor], whole: Container[nn.Module] = ()) -> list[list[Part]]:
        sizes = {param: param.numel() for param in params}
        packed = []
        for group in group_by_module(self._model, sizes, self.sizes.bucket, whole.__contains__):
            parts = (Part([p for p in group if (p in self._experts) == kind], kind) for kind in (False, True))
            packed.append([part for part in parts if part.params])
        return packed

    def _buckets(self, parts: Iterable[Part]) -> list[Part]:
        trained = [Part([param for param in part.params if param.requires_grad], part.is_expert) for part in parts]
        buckets = []
        for kind in (False, True):
            sized = ((part, part.numel) for part in trained if part.params and part.is_expert == kind)
            for run in runs(sized, self.sizes.bucket):
                buckets.append(Part([param for part in run for param in part.params], kind))
        return buckets


class _Links:
    """The clocks. Each method queues a transfer, and returns the time at which that ends."""

    def __init__(self, job: Job, choice: Choice) -> None:
        self.now = 0.0  # Of compute.
        self._job = job
        self._choice = choice
        self._free_at: dict[str, float] = collections.defaultdict(float)
        self._per_node = job.cluster.gpus_per_node // job.tensor

    def wait(self, until: float) -> None:
        self.now = max(self.now, until)

    def _occupy(self, link: str, seconds: float, start: float) -> float:
        if seconds:
            start = self._free_at[link] = max(self._free_at[link], start) + seconds
        return start

    def ranks(self, part: Part) -> tuple[int, int]:
        """The number of ranks that shard the part, and how many of those a node has."""
        if part.is_expert:
            return self._job.replicas // self._job.expert, self._per_node // self._job.expert
        return self._choice.shard_size or self._job.replicas, self._per_node

    def gather(self, part: Part) -> float:
        cluster = self._job.cluster
        ranks, near = self.ranks(part)
        start = self.now
        if self._choice.params == "nvme":
            start = self._occupy("disk", part.nbytes / ranks * cluster.gpus_per_node / DISK_RATE, start)
        if self._choice.params != "none":
            start = self._occupy("to device", part.nbytes / ranks / HOST_LINK_RATE, start)
        return self._occupy(*cluster.send(part.nbytes, ranks, near), start)

    def reduce(self, part: Part) -> float:
        ranks, near = self.ranks(part)
        rounds = 1 if self._choice.stage else 2
        end = self._occupy(*self._job.cluster.send(rounds * part.nbytes, ranks, near), self.now)
        if self._choice.optimizer != "none":
            end = self._occupy("to host", part.nbytes / ranks / HOST_LINK_RATE, end)
        return end

    def sum_replicas(self, part: Part) -> float:
        ranks, near = self.ranks(part)
        replicas = 1 if part.is_expert else self._job.replicas // ranks
        sent = self._job.cluster.send(2 * part.nbytes / ranks, replicas, max(near // ranks, 1))
        return self._occupy(*sent, self.now)


class _Group:
    """What the prefetcher needs of a parameter group."""

    gathers = True
    gathered: dict[Any, Tensor] = {}

    def __init__(self, key: int, parts: list[Part], policy: Policy, links: _Links) -> None:
        self.key = key
        self.parts = parts
        self.policy = policy
        self.numel = sum(part.numel for part in parts)
        self.nbytes = sum(part.nbytes for part in parts)
        self.ready_at = 0.0
        self._links = links

    def start_gather(self, *_: object) -> None:
        self.ready_at = max(map(self._links.gather, self.parts))

    def drop(self) -> None:
        """The prefetcher itself knows what is held."""


class Replay:
    """The micro-batches of one update.

    Attributes:
        peak: The most bytes that a GPU holds beyond its resident state.
        seconds: Their time, without the optimizer's.
    """

    def __init__(self, trace: Trace, packing: Packing, job: Job, choice: Choice) -> None:
        self.peak = 0
        self._trace = trace
        self._packing = packing
        self._stage = choice.stage
        is_on_device = choice.stage and choice.optimizer == "none"
        self._reduces_once = is_on_device and (choice.stage == 1 or job.accumulation == 1)
        self._links = _Links(job, choice)
        self._set_up_gathers(choice)
        self._bucket_of = {param: bucket for bucket in packing.buckets for param in bucket.params}
        self._ends_bucket = self._last_arrivals(bucket.params for bucket in packing.buckets)
        buffers = [*itertools.chain(*packing.groups), *packing.persistent]
        self._ends_buffer = self._last_arrivals(part.params for part in buffers)
        self._held_back: set[Tensor] = set()  # Inside a window, stages 0 and 1 leave gradients on the parameters.
        self._extra = 0  # The bytes of those, and of gradients in buckets or on their way there.
        self._unmoved: collections.Counter[Part] = collections.Counter()
        self._filling: set[Part] = set()
        self._in_flight: list[tuple[Part, float]] = []
        self._summed_at = 0.0

        # The weights of the last update arrive while the first forward runs.
        published = packing.persistent if choice.stage else []
        self._ready_at = {
            param: end for part in published for end in [self._links.gather(part)] for param in part.params
        }
        times = [self._micro_batch(is_last=False) for _ in range(min(job.accumulation - 1, 2))]
        middles = job.accumulation - 1 - len(times)
        self.seconds = sum(times) + (middles * times[-1] if middles else 0) + self._micro_batch(is_last=True)
        if choice.stage == 0:  # At the step it has all its buckets, also those that this batch did not reach.
            self.peak = max(self.peak, sum(bucket.nbytes for bucket in packing.buckets))

    def _set_up_gathers(self, choice: Choice) -> None:
        bucket, live, _ = self._packing.sizes
        # The prefetcher calls none of the policy's callbacks, and offload is the business of `_Links`.
        unused: Any = {field.name: None for field in fields(Policy) if field.default is MISSING}
        policy = replace(Policy(**unused), live_limit=live, reuse_limit=live, prefetch_limit=bucket)
        groups = [_Group(key, parts, policy, self._links) for key, parts in enumerate(self._packing.groups)]
        policy.sharded_numel = sum(group.numel for group in groups)
        policy.stays_gathered = policy.sharded_numel <= live // 2
        self._group_of = {param: group for group in groups for part in group.parts for param in part.params}
        nobody: Any = types.SimpleNamespace(current=None, reshard=lambda group: None)
        self._prefetcher = Prefetcher(nobody, nobody)
        self._gathered = 0

    def _last_arrivals(self, sets: Iterable[Sequence[Tensor]]) -> set[Tensor]:
        """Of each set of parameters, the one whose gradient comes last."""
        home = {param: index for index, params in enumerate(sets) for param in params}
        arrivals = [event.param for event in self._trace.backward if event.is_arrival]
        return set({home[param]: param for param in arrivals if param in home}.values())

    def _micro_batch(self, is_last: bool) -> float:
        start = self._links.now
        self._pass(self._trace.forward, is_backward=False, is_last=False)
        self._pass(self._trace.backward, is_backward=True, is_last=is_last)
        self._finish_reduction(is_last)
        self._links.wait(self._summed_at)
        return self._links.now - start

    def _pass(self, events: list[Event], is_backward: bool, is_last: bool) -> None:
        used = [self._group_of[e.param] for e in events if not e.is_arrival and e.param in self._group_of]
        tasks = [group for group, _ in itertools.groupby(used)]
        plan = Plan(tasks, is_backward, backward_follows=not is_backward)
        self._prefetcher.begin(plan, is_last)
        done = 0
        for param, is_arrival, peak, live, seconds in events:
            self._links.now += seconds
            self._note(peak)
            if param is None:
                continue
            if is_arrival:
                self._arrive(param, live, is_last)
            elif param not in self._group_of:
                self._links.wait(self._ready_at.get(param, 0.0))
            elif not done or self._group_of[param] is not tasks[done - 1]:
                self._prefetcher.step(plan, done)
                self._count_gathered()
                self._links.wait(tasks[done].ready_at)
                done += 1
        self._prefetcher.end(plan)
        self._count_gathered()

    def _count_gathered(self) -> None:
        held: Any = self._prefetcher.held
        self._gathered = sum(group.nbytes for group in held)

    def _note(self, activations: int) -> None:
        self.peak = max(self.peak, activations + self._gathered + self._extra)

    def _arrive(self, param: Tensor, live: int, is_last: bool) -> None:
        """`live` includes the new gradient."""
        if param in self._held_back:
            self._links.now += 3 * param.nbytes / GPU_MEMORY_RATE
        else:
            self._extra += param.nbytes
            live -= param.nbytes
        if self._stage < 2 and not is_last:
            self._held_back.add(param)
            return
        self._links.now += 2 * param.nbytes / GPU_MEMORY_RATE
        bucket = self._bucket_of[param]
        self._unmoved[bucket] += param.nbytes
        # The gradients of a group reach their parameters together, at the end of its backward.
        is_many = self._unmoved[bucket] >= MOST_UNMOVED * param.itemsize and param not in self._group_of
        if is_many or param in self._ends_buffer:
            if bucket not in self._filling:
                self._filling.add(bucket)
                self._extra += self._buffer_bytes(bucket)
            self._note(live)
            self._extra -= self._unmoved.pop(bucket)
        if param in self._ends_bucket:
            self._filling.remove(bucket)
            end = self._links.reduce(bucket)
            self._finish_reduction(is_last)
            self._in_flight.append((bucket, end))

    def _buffer_bytes(self, bucket: Part) -> int:
        """A bucket that no other rank shares needs no buffer for its first gradients of an update."""
        return 0 if self._reduces_once and self._links.ranks(bucket)[0] == 1 else bucket.nbytes

    def _finish_reduction(self, is_last: bool) -> None:
        if self._in_flight:
            bucket, end = self._in_flight.pop()
            self._links.wait(end)
            if self._stage:  # At stage 0 the bucket is the gradient.
                self._extra -= self._buffer_bytes(bucket)
            if is_last:
                self._summed_at = self._links.sum_replicas(bucket)
