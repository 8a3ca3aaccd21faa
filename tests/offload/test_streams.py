"""Waits: none is missing, none is spare, and the host makes one a step."""

import collections
import contextlib
import logging
import warnings

import pytest
import torch
import torch.distributed as dist
from offload import delayed
from offload.kit import ON_GPU, Job, Model, Plain, build, needs_cpu
from ranks import run_ranks

import deepspeed
from deepspeed._comm.streams import streams_for
from deepspeed._comm.transport import Transport
from deepspeed.utils.logging import logger

BF16 = torch.bfloat16


def checkpoint_to_host():
    deepspeed.checkpointing.configure(None, checkpoint_in_cpu=True)
    Model.wrap = staticmethod(deepspeed.checkpointing.checkpoint)


def remove_each_wait(jobs, folder):
    """Returns the places of the waits that a step makes, and those that could be removed unnoticed."""
    logger.setLevel(logging.CRITICAL)
    device, plain, caught = delayed.install(), {job: Plain(job).train([0, 1]) for job in jobs}, {}
    checkpoint_to_host()

    def is_right(job, without):
        device.show(device.claims, device.compute, "host")
        device.reset()
        engine = job.engine(folder)
        device.reset(without)
        job.train(engine, [0, 1])
        sites, right = set(device.sites), False
        device.without = None
        with contextlib.suppress(AssertionError):
            plain[job].check(engine)
            right = not device.faults
        engine.destroy()
        found = [None] * dist.get_world_size()
        dist.all_gather_object(found, (right, sites))
        return all(right for right, _ in found), set.union(*(sites for _, sites in found))

    for job in jobs:
        right, sites = is_right(job, None)
        assert right, (job, device.faults)
        for site in sorted(sites):
            caught[site] = caught.get(site) or not is_right(job, site)[0]
    return caught


@needs_cpu
def test_removing_any_one_wait_is_caught(tmp_path):
    jobs = [Job(2, "cpu", dtype=BF16), Job(3, "nvme", "nvme", 0.5, BF16, accumulation=1), Job(0, accumulation=1)]
    jobs.append(Job(3, "none", "cpu", accumulation=1))
    caught = run_ranks(remove_each_wait, jobs, tmp_path)[0]
    assert {site.split(":")[0] for site in caught} >= {"streams.py", "transport.py", "bucket.py", "group.py"}
    assert [site for site, noticed in caught.items() if not noticed] == []


def sum_complex_numbers():
    delayed.install()
    out, buffer = torch.ones(2, dtype=torch.complex64), torch.full((4,), 1 + 1j * dist.get_rank())
    Transport(dist.group.WORLD, out.device).reduce_scatter(buffer, out, add=True).wait()
    return out.tolist()


@needs_cpu
def test_complex_gradients_reach_nccl_as_real_ones():
    assert run_ranks(sum_complex_numbers) == [[3 + 1j] * 2] * 2


def count_host_waits(folder):
    device = delayed.install()
    checkpoint_to_host()
    for job in (Job(1, "cpu"), Job(2, "cpu", ratio=0.5, dtype=BF16), Job(3, "cpu", "cpu", dtype=BF16)):
        engine = job.train(job.engine(folder), [0])
        device.host_waits = 0
        job.train(engine, [1, 2])
        assert device.host_waits == 2, job


@needs_cpu
def test_the_host_waits_once_a_step(tmp_path):
    run_ranks(count_host_waits, tmp_path)


def count_host_waits_on_gpu(folder):
    """torch reports its own synchronisations, but not those on events."""
    events, synchronize = [], torch.cuda.Event.synchronize
    torch.cuda.Event.synchronize = lambda event: (event.query() or events.append(event), synchronize(event))
    checkpoint_to_host()
    for job in (Job(0), Job(3), Job(1, "cpu"), Job(2, "cpu", ratio=0.5, dtype=BF16), Job(3, "cpu", "cpu", dtype=BF16)):
        engine = job.train(job.engine(folder), [0, 1])
        x = torch.randn(4, 72, dtype=job.dtype, device="cuda")
        events.clear()
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True) as reported:
            warnings.simplefilter("always")
            for _ in range(job.accumulation):
                engine.backward(engine(x, 1))
                engine.step()
        torch.cuda.set_sync_debug_mode("default")
        places = [f"{each.filename}:{each.lineno}" for each in reported if "synchronizing" in str(each.message)]
        assert len(places) + len(events) <= 1, (job, places, events)


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="needs a GPU, and DS_ACCELERATOR=cuda")
def test_the_host_waits_once_a_step_on_a_gpu(tmp_path):
    run_ranks(count_host_waits_on_gpu, tmp_path, world=1)


def train_behind_slow_streams(folder):
    """Each job first spins on its stream, or the compute stream does: a missing wait then reads old values."""
    streams, slow = streams_for(), collections.deque(["side", "compute", "neither"])
    aside = streams.aside

    def slowly(lane, job, staged=False):
        slow.rotate()
        if slow[0] == "compute":
            torch.cuda._sleep(3_000_000)
        return aside(lane, lambda: (torch.cuda._sleep(3_000_000 * (slow[0] == "side")), job()), staged)

    jobs = [Job(2, "cpu", dtype=BF16), Job(3, "cpu", "cpu", 0.5), Job(3, "none", "cpu"), Job(3, "nvme", "nvme")]
    plain = {job: Plain(job).train(range(3)) for job in jobs}
    streams.aside = slowly
    checkpoint_to_host()
    for job in jobs:
        plain[job].check(job.train(job.engine(folder), range(3)))


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="needs a GPU, and DS_ACCELERATOR=cuda")
def test_results_do_not_depend_on_the_speed_of_a_stream(tmp_path):
    run_ranks(train_behind_slow_streams, tmp_path, world=1)


def most_in_flight(folder):
    device, found = delayed.install(), []
    checkpoint_to_host()
    for depth in (4, 12):
        job, model = Job(3, "cpu", "cpu", accumulation=1), build()
        model.layers = torch.nn.ModuleList(torch.nn.Linear(72, 72) for _ in range(depth))
        engine = job.train(job.engine(folder, model), [0, 1])
        device.most_bytes_claimed = 0
        job.train(engine, [3])
        found.append(device.most_bytes_claimed)
    return found


@needs_cpu
def test_memory_in_flight_does_not_grow_with_the_model(tmp_path):
    shallow, deep = run_ranks(most_in_flight, tmp_path)[0]
    assert 0 < deep <= 1.1 * shallow


def pin_and_release():
    tensor = streams_for().host_empty(3 << 20, torch.float32, pinned=True)
    assert tensor.is_pinned() and tensor[5:].is_pinned()
    del tensor
    for _ in range(3):  # The same addresses come back, and could not be registered twice.
        assert streams_for().host_empty(3 << 20, torch.float32, pinned=True).is_pinned()
    assert not streams_for().host_empty(3 << 20, torch.float32, pinned=False).is_pinned()


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="needs a GPU, and DS_ACCELERATOR=cuda")
def test_lasting_buffers_are_pinned_and_released():
    run_ranks(pin_and_release, world=1)


def watch_overlap(folder):
    """What is still in flight when the arithmetic starts."""
    device, job, seen = delayed.install(), Job(3, "cpu", "cpu", dtype=BF16), collections.defaultdict(list)
    engine = job.train(job.engine(folder), [0, 1])

    def note(name, on_host, writes=True):
        return lambda *_: seen[name].append(any((c.on_host, c.writes) == (on_host, writes) for c in device.claims))

    engine.module.layers[1].register_forward_hook(note("a gather, in forward", False))
    engine.module.layers[0].weight.register_post_accumulate_grad_hook(note("gradients, in backward", True))
    job.train(engine, [3])
    engine = Job(2, "cpu").engine(folder)
    engine.basic_optimizer.register_step_pre_hook(note("weights, in the update", True, writes=False))
    Job(2, "cpu").train(engine, [0])
    return {name: any(found) for name, found in seen.items()}


@needs_cpu
def test_copies_overlap_forward_backward_and_update(tmp_path):
    assert list(run_ranks(watch_overlap, tmp_path)[0].values()) == [True] * 3
