"""One rank of a large job, simulated: the real engine, on meta tensors, in torch's fake process group.

Nothing is allocated, computed or sent. The engine takes its path for GPUs, but the ranks exchange no agreements.
"""

import contextlib
import gc
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from contenders import engine_step, zero_config
from counting import Counter
from torch.testing._internal.distributed.fake_pg import FakeStore
from workloads import Model, Workload

import deepspeed

_META = torch.device("meta")
_WARMUP = 2  # The first step learns the order of the collectives.


@contextlib.contextmanager
def simulated(ranks: int) -> Iterator[None]:
    gc.collect()
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    accelerator = deepspeed.get_accelerator()
    try:
        with (
            mock.patch.object(accelerator, "device_name", lambda index=None: "meta"),
            mock.patch.object(accelerator, "set_device", lambda index: None),
            mock.patch.object(torch.Tensor, "item", lambda _: 1.0),  # The gradient's norm.
        ):
            yield
    finally:
        dist.destroy_process_group()


def make_engine(work: Workload) -> tuple[Any, float]:
    config = zero_config(work, 3)
    with mock.patch.object(torch.Tensor, "is_meta", False):  # The engine refuses weights that have no values.
        start = time.process_time()
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = Model(work)
        engine = deepspeed.initialize(model=model, config=config)[0]
    return engine, time.process_time() - start


def token_ids(work: Workload) -> torch.Tensor:
    return torch.empty(work.rows, work.length + 1, dtype=torch.long, device=_META)


def counts(work: Workload, ranks: int) -> tuple[Counter, int]:
    """Those of one step in the steady state, and the bytes held after it."""
    with simulated(ranks), Counter() as counter:
        engine, _ = make_engine(work)
        for _ in range(_WARMUP + 1):
            counter.reset()
            engine_step(engine, token_ids(work))
        return counter, counter.held


def host_seconds(work: Workload, ranks: int, steps: int) -> tuple[float, float]:
    """Processor time for zero.Init and initialize, and for the quickest step."""
    with simulated(ranks):
        engine, setup = make_engine(work)
        seconds = []
        for _ in range(_WARMUP + steps):
            start = time.process_time()
            engine_step(engine, token_ids(work))
            seconds.append(time.process_time() - start)
    return setup, min(seconds[_WARMUP:])
