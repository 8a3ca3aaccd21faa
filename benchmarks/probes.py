"""What a rank does for the measures that are counted or modelled. The machine's load changes none of their figures."""

import collections
import contextlib
import gc
import importlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import contenders
import torch
import torch.distributed as dist
from launches import Watcher, own_kernels
from shipped import Case
from torch.testing._internal.distributed.fake_pg import FakeStore
from virtual_clock import RANKS, VirtualClock
from workloads import batch, build, scaled_down

_CPU = torch.device("cpu")
_WARMUP = 2  # Engines learn the order of the modules and make their optimizer's state in these steps.
_FEW_TOKENS = 8  # The host's work does not depend on the number of tokens.


class LaunchCounter(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.launches = 0
        self.collectives = 0

    def on_launch(self, *details: Any) -> None:
        self.launches += 1

    def on_collective(self, *details: Any) -> None:
        self.collectives += 1


def python_calls(function: Callable[[], object]) -> int:
    """How many Python frames a function enters, its own included."""
    calls = 0

    def profile(frame: Any, event: str, argument: Any) -> None:
        nonlocal calls
        calls += event == "call"

    previous = sys.getprofile()
    gc.disable()  # A collection would run the finalizers of earlier steps.
    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(previous)
        gc.enable()
    return calls


def _watch_own_kernels(contender: str, report: Callable[[int], None]) -> contextlib.AbstractContextManager[None]:
    if contender.startswith("ours"):
        return own_kernels(report)
    return contextlib.nullcontext()


def host_work(contender: str, case: Case) -> dict[str, Any]:
    """The Python calls, launches and collectives of one step, on a rank of a real process group."""
    work = scaled_down(case, _FEW_TOKENS)
    step, _ = contenders.prepare(contender, work, build(work, _CPU), _CPU)
    ids = batch(work, dist.get_rank(), 0, _CPU)
    losses = [step(ids).item() for _ in range(_WARMUP)]
    calls = python_calls(lambda: losses.append(step(ids).item()))
    counter = LaunchCounter()
    with _watch_own_kernels(contender, counter.on_launch), counter:
        step(ids)
    return {"calls": calls, "launches": counter.launches, "collectives": counter.collectives, "losses": losses}


def take_the_path_of_nccl(contender: str) -> None:
    """Keep an engine from the shortcuts that it has for CPU ranks, such as shared memory."""
    os.environ["DS_TRANSPORT"] = "collectives"
    if contender.startswith("upstream"):
        # The attribute `deepspeed.comm.torch` is torch itself, so the module must be looked up by its name.
        backend = importlib.import_module("deepspeed.comm.torch")
        backend.build_shm_op = lambda: None


def join_fake_group(case: Case) -> None:
    """Become the first rank of the modelled nodes. The other ranks do not exist."""
    ranks = 2 * RANKS if case.hybrid else RANKS
    os.environ["WORLD_SIZE"] = str(ranks)
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())


def modelled_step(contender: str, case: Case) -> dict[str, Any]:
    """The time from the end of one step to the end of the next, on the virtual clock."""
    work = scaled_down(case, case.tokens // case.shrink)
    ids = batch(work, 0, 0, _CPU)
    clock = VirtualClock(case.shrink)
    with contextlib.ExitStack() as stack:
        stack.enter_context(clock.installed())
        if contender.startswith("upstream"):
            stack.enter_context(_upstream_as_on_a_gpu(clock))
        step, _ = contenders.prepare(contender, work, build(work, _CPU), _CPU)
        for _ in range(_WARMUP):
            step(ids[:, :3])
        with _watch_own_kernels(contender, clock.on_own_kernel), clock:
            step(ids).item()  # Whatever this step leaves in flight delays the next, as it would in a long run.
            before = _totals(clock)
            loss = step(ids).item()
    result = {key: total - before[key] for key, total in _totals(clock).items()}
    if not math.isfinite(loss):
        raise RuntimeError(f"the loss is {loss}, so the update may have been skipped")
    if result["ms"] < 0.999 * result["link_ms"]:
        raise RuntimeError("the step is shorter than its collectives, so it waits in a way that the clock does not see")
    return result


def _totals(clock: VirtualClock) -> dict[str, float]:
    return {
        "ms": 1000 * clock.now(),
        "link_ms": 1000 * clock.link_seconds,
        "own_kernels_ms": 1000 * clock.own_kernel_seconds,
        "collectives": clock.collectives,
    }


@contextlib.contextmanager
def _upstream_as_on_a_gpu(clock: VirtualClock) -> Iterator[None]:
    """Upstream overlaps nothing if its accelerator has no streams, so its CPU accelerator is given the clock's."""
    import deepspeed

    streams = {
        "Stream": torch.cpu.Stream,
        "Event": torch.cpu.Event,
        "stream": staticmethod(torch.cpu.stream),
        "current_stream": staticmethod(torch.cpu.current_stream),
        "synchronize": staticmethod(torch.cpu.synchronize),
        "default_stream": lambda *args: clock.default_stream,
        "is_synchronized_device": lambda self: False,
        "use_host_timers": lambda self: True,
    }
    with (
        mock.patch.multiple(type(deepspeed.get_accelerator()), **streams),
        mock.patch.object(torch.Tensor, "record_stream", lambda tensor, stream: None),
    ):
        yield


def compiled_graphs(contender: str, case: Case) -> dict[str, Any]:
    """With every block compiled: the graphs that a block's forward runs, and those that were compiled for all."""
    counts: collections.Counter[str] = collections.Counter()
    compiler = torch._dynamo.lookup_backend(case.compiler)

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        counts["compiled"] += 1
        compiled = compiler(graph, inputs)

        def run(*args: Any) -> Any:
            counts["run"] += 1
            return compiled(*args)

        return run

    work = scaled_down(case, _FEW_TOKENS)
    model = build(work, _CPU)
    for block in model.layers:
        block.compile(backend=backend, fullgraph=case.fullgraph)
    step, _ = contenders.prepare(contender, work, model, _CPU)
    ids = batch(work, dist.get_rank(), 0, _CPU)
    losses = []
    for _ in range(_WARMUP + 1):
        counts["run"] = 0
        losses.append(step(ids).item())
    if not counts["run"]:
        raise RuntimeError("no block ran as a graph, so there is nothing to count")
    return {"graphs": counts["run"] / case.depth, "compiled": counts["compiled"], "losses": losses}


PROBES = {"host": host_work, "clock": modelled_step, "graphs": compiled_graphs}
