"""What it costs one rank of many to keep in step with the others: the manifest, host exchanges and plans.

The real code runs here. What the other ranks would contribute is worked out from the layout, and is not timed.
"""

import concurrent.futures
import copy
import queue
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import simulation
import torch.distributed as dist
from contenders import engine_step
from workloads import Workload

from deepspeed._comm import host
from deepspeed._sharding import plan as plans
from deepspeed.checkpoint import manifest as schema
from deepspeed.checkpoint import merging, reading, runs, snapshot
from deepspeed.checkpoint.contents import Contents
from deepspeed.checkpoint.inventory import Inventory
from deepspeed.checkpoint.state import Reader

_GENERATION = "0" * 16


class Cost(NamedTuple):
    seconds: float  # Of processor time.
    peak: int  # The bytes that Python allocated.


def _cost(work: Callable[[], Any]) -> Cost:
    """It runs twice, since tracing allocations is slow."""
    start = time.process_time()
    work()
    seconds = time.process_time() - start
    tracemalloc.start()
    try:
        work()
        return Cost(seconds, tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


def _share_of(ranks: range, first: snapshot.Snapshot) -> merging.Share:
    """What these ranks would have merged, given the first rank's snapshot."""
    part = first.part.model_copy(deep=True)
    part.ranks = [schema.Rank(replica=0, client=schema.client_file(0, _GENERATION)) for _ in ranks]
    model = next(iter(part.optimizer.state.values()))
    for each in first.inventory.parameters:
        length = len(each.record.buffer.shard)
        own: list[runs.Run] = []
        for rank in ranks:
            start, stop = (min(max(edge * length - each.record.offset, 0), each.numel) for edge in (rank, rank + 1))
            runs.extend(own, [runs.single(start, stop, rank)] if start < stop else [])
        tensor = part.parameters[each.name].tensor
        tensor.runs = own
        moments = {key: tensor.model_copy(update={"key": f"optimizer/{key}/{each.name}"}) for key in model.elementwise}
        part.optimizer.state[each.name] = schema.ParameterState(elementwise=moments, values=model.values, holders=own)
    file = schema.File(size=2**30, head=2**14, checksum="0" * 16, index=(2**16, "0" * 16))
    files = {schema.tensor_file(rank, _GENERATION): file for rank in ranks}
    sizes = {f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt": 2**17 for rank in ranks}
    return merging.Share(parts={0: part}, files=files, model_files=sizes)


def manifest(work: Workload, ranks: int) -> tuple[Cost, Cost, int]:
    """The cost of the manifest in a save and in a load at stage 3, and its size.

    A save counts its longest path: rank 0's snapshot, the sender and the receiver at each level of the tree, and
    writing and checking the result. A load counts parsing it, and finding the file of each range that rank 0 owns.
    """
    with simulation.simulated(ranks), tempfile.TemporaryDirectory() as folder:
        engine, _ = simulation.make_engine(work)
        engine_step(engine, simulation.token_ids(work))
        training = engine._training_state()
        everyone = list(range(ranks))

        def take_snapshot() -> snapshot.Snapshot:
            contents = Contents(Inventory(training.module), unlisted=[], remade=[])
            return snapshot.Snapshot(training, contents, everyone, exclude_frozen=False)

        first = take_snapshot()
        levels = [range(2**level, min(2 ** (level + 1), ranks)) for level in range((ranks - 1).bit_length())]
        own, *others = (_share_of(level, first) for level in [range(1), *levels])
        own.files[schema.client_file(0, _GENERATION)] = schema.File(size=1, head=1, checksum="0" * 16)
        start = own.to_bytes()
        data = b""

        def save() -> None:
            nonlocal data
            take_snapshot()
            whole = merging.Share(parts={}, files={}, model_files={})
            whole.add(start)
            for other in others:
                whole.add(other.to_bytes())
            header = {"writer": "", "stage": 3, "node_local": False, "counters": {}, "config": {}}
            header |= {"generation": _GENERATION, "stage_file": schema.stage_file(_GENERATION)}
            record = schema.Manifest(
                **header, files=whole.files, model_files=whole.model_files, parts=whole.finished_parts()
            )
            data = schema.serialize(record)
            schema.parse(data, Path(folder))

        def load() -> None:
            state = reading.open_with(data, Path(folder), Reader(world=ranks))
            optimizer = state.optimizer()
            for each in first.inventory.parameters:
                for tensor in (state.parameters[each.name].tensor, *optimizer.state[each.name].elementwise.values()):
                    tensor.overlapping(*each.span)

        return _cost(save), _cost(load), len(data)


def exchange(ranks: int) -> tuple[int, int, int]:
    """For the busiest rank, the messages that it sends in an agreement and in an exchange of the ranks' numbers, and
    the bytes of the latter. Each rank is a thread, and queues stand for the sockets."""
    with (
        simulation.simulated(ranks),
        mock.patch.object(dist, "get_backend", lambda group: "gloo"),
        mock.patch.object(host, "Endpoint"),
        mock.patch.object(host.HostGroup, "_introduce"),
    ):
        first = host.HostGroup()
    wires: dict[tuple[int, int], queue.SimpleQueue] = {}

    def run(rank: int) -> tuple[int, int, int]:
        sizes: list[int] = []

        def send(message: bytes, to: int) -> None:
            sizes.append(len(message))
            wires.setdefault((rank, to), queue.SimpleQueue()).put(message)

        group = copy.copy(first)
        group.rank = rank
        group._send = send
        group._receive = lambda source: wires.setdefault((source, rank), queue.SimpleQueue()).get(timeout=600)
        assert group.unanimous(7)
        agreement = len(sizes)
        assert group.exchange(rank) == list(range(ranks))
        return agreement, len(sizes) - agreement, sum(sizes[agreement:])

    with concurrent.futures.ThreadPoolExecutor(ranks) as threads:
        agreements, messages, sent = zip(*threads.map(run, range(ranks)), strict=True)
    return max(agreements), max(messages), max(sent)


class _Gather:
    gathers = True
    numel = 1

    def __init__(self, key: int) -> None:
        self.key = key


def closing(ranks: int, length: int) -> tuple[int, float, float]:
    """What closing a pass costs, whose plan of `length` collectives has served every rank.

    Returns the merges of traces, the seconds if the ranks behaved alike, and those if each skipped another collective.
    """
    tasks = [_Gather(key) for key in range(length)]
    plan = plans.Plan()
    plan.learn([tasks], missed=True)
    different = [tasks[:rank] + tasks[rank + 1 :] for rank in range(min(ranks, length))]
    seconds = []
    with mock.patch.object(plans, "merge", wraps=plans.merge) as merge:
        for traces in [tasks], different:  # The coordinator passes equal traces once.
            start = time.process_time()
            plan.learn(traces, missed=False)
            seconds.append(time.process_time() - start)
    return merge.call_count, *seconds
