"""The comms logger, and the labels in a profiler's trace."""

import collections
import multiprocessing
import os
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from oracle import Recipe, device
from ranks import run_ranks
from torch import nn

import deepspeed
import deepspeed.runtime.engine
from benchmarks.counting import Counter
from deepspeed import comm
from deepspeed._utils import timer
from deepspeed.comm import all_reduce  # Bound before any logger is on.


def counts():
    summary = comm.log_summary(return_dict=True)["summary"]
    return {name: {size: row["count"] for size, row in rows.items()} for name, rows in summary.items()}


def stepper(**config):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3)))
    config |= {"train_batch_size": 2, "optimizer": {"type": "AdamW"}}
    config["zero_optimization"] = {"stage": 3, "stage3_param_persistence_threshold": 0}
    engine, *_ = deepspeed.initialize(model=model, config=config)

    def step():
        engine.backward(engine(torch.ones(1, 64, device=device())).sum())
        engine.step()

    step(), step()
    return step


def test_every_transport_logs_what_torchs_dispatcher_sees():
    def main(choice):
        os.environ["DS_TRANSPORT"] = choice
        step = stepper(comms_logger={"enabled": True})
        comm.reset_log()
        with Counter() as counter:
            step()
        logged = counts()
        Recipe().check("3")  # Results do not change, and an engine without the section leaves the logger on.
        assert counts() != logged
        return logged, counter.calls, counter.bytes

    logged, calls, sizes = run_ranks(main, "collectives")[0]
    names = {"all_gather_into_tensor": "all_gather", "reduce_scatter_tensor": "reduce_scatter"}
    assert {names.get(name, name): sum(rows.values()) for name, rows in logged.items()} == calls
    totals = {names.get(name, name): sum(size * n for size, n in rows.items()) for name, rows in logged.items()}
    assert {**totals, "all_gather": 2 * totals["all_gather"]} == sizes and sizes["reduce_scatter"] == 3 * 64 * 64 * 4
    for choice in ("auto", "torch"):
        assert run_ranks(main, choice)[0][0] == logged


def test_the_programs_own_calls(capfd):
    def main():
        rank = dist.get_rank()
        mine, theirs = (torch.full((4,), float(rank), device=device()) for _ in range(2))
        all_reduce(mine.clone(), prof=True, log_name="unheard")
        assert not comm.has_comm_data()
        comm.configure(enabled=True)
        all_reduce(mine.clone())
        comm.all_reduce(tensor=mine[:1].clone(), log_name="loss", async_op=True).wait()
        comm.all_to_all_single(theirs, mine, async_op=True).wait()
        assert theirs.tolist() == [0, 0, 1, 1]
        ring = [comm.P2POp(comm.irecv, theirs, 1 - rank), comm.P2POp(comm.isend, mine, 1 - rank)]
        for work in comm.batch_isend_irecv(ring):
            work.wait()
        assert theirs.tolist() == [1 - rank] * 4
        (comm.irecv(theirs[:2], 0) if rank else comm.isend(mine[:2], 1)).wait()
        comm.all_gather_into_tensor(mine.new_empty(8), mine)
        comm.barrier()
        wanted = {"all_reduce": 16, "loss": 4, "all_to_all_single": 16, "batch_isend_irecv": 32, "barrier": 0}
        wanted |= {"irecv" if rank else "isend": 8, "all_gather_into_tensor": 16}
        assert counts() == {name: {size: 1} for name, size in wanted.items()}
        assert comm.get_comm_operation_count() == 7 and set(comm.get_logged_comm_ops()) == set(wanted)
        row = comm.log_summary(return_dict=True)["summary"]["all_gather_into_tensor"][16]
        assert row["tput_avg_gbps"] == pytest.approx(32 * 8 / 1e9 / (row["total_latency_ms"] / 1000))
        assert row["busbw_avg_gbps"] == pytest.approx(row["tput_avg_gbps"] / 2)

        comm.reset_log()
        comm.configure(prof_all=False, prof_ops=["broadcast"], debug=True, verbose=True)
        comm.all_reduce(mine), comm.broadcast(mine, 0), comm.barrier(prof=True)
        assert counts() == {"broadcast | [Caller Func: main]": {16: 1}, "barrier | [Caller Func: main]": {0: 1}}

    run_ranks(main)
    lines = capfd.readouterr().out.splitlines()
    assert [line.split()[2] for line in lines if line.startswith("comm op:")] == ["broadcast", "barrier"]
    assert [line.split()[:4] for line in lines if line.startswith("loss")] == [["loss", "4.0", "B", "1"]] * 2


def test_a_late_rank_shows_as_the_others_wait():
    """The ranks share a clock that ticks once for each reading, and jumps while the early rank is in its call."""
    fork = multiprocessing.get_context("fork")
    seconds, early_rank_waits = fork.Value("d", 0.0), fork.Event()

    def advance(by=0.001):
        with seconds.get_lock():
            seconds.value += by
            return seconds.value

    def read_and_tell():
        now = advance()
        early_rank_waits.set()
        return now

    def main():
        pair, values = dist.new_group([0, 2]), torch.ones(1, device=device())
        comm.configure(enabled=True)
        timer.time = clock = types.SimpleNamespace(perf_counter=advance)
        if dist.get_rank() == 0:
            work = comm.all_reduce(values, group=pair, async_op=True)
            clock.perf_counter = read_and_tell
            work.wait()
        elif dist.get_rank() == 2:
            assert early_rank_waits.wait(100)
            advance(0.4)
            comm.all_reduce(values, group=pair, async_op=True).wait()
        return comm.log_summary(show_straggler=True, return_dict=True)

    early, apart, late = run_ranks(main, world=3)
    waited, least = (each["summary"]["all_reduce"][4]["total_latency_ms"] for each in (early, late))
    assert waited > 400 > least and apart["straggler_analysis"] == {}
    for result, excess in ((early, waited - least), (late, 0)):
        row = result["straggler_analysis"]["all_reduce"][4]
        assert (row["total_comm_lat_ms"], row["total_straggler_ms"]) == (least, excess)


def test_labels_appear_in_a_trace_and_nowhere_else(transport):
    def main():
        step = stepper()
        with mock.patch("torch.autograd.profiler.record_function") as recorder:
            step()
        assert not [call for call in recorder.call_args_list if call.args[0].startswith("deepspeed.")]
        with torch.profiler.profile() as trace:
            step()
        assert not comm.has_comm_data()
        ours = [event for event in trace.events() if event.name.startswith("deepspeed.")]
        forward = next(event for event in ours if event.name == "deepspeed.forward")
        assert {"deepspeed.gather", "aten::linear"} <= {event.name for event in forward.cpu_children}
        return collections.Counter(event.name.removeprefix("deepspeed.") for event in ours)

    for seen in run_ranks(main):
        assert (seen["forward"], seen["backward"], seen["step"]) == (1, 1, 1) and seen["gather"] and seen["reduce"]
