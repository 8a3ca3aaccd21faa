"""Each transport's operations, against the same arithmetic done locally."""

import os
import resource
import signal

import pytest
import torch
import torch.distributed as dist
from oracle import MODES, Recipe, assert_same, device, noise
from ranks import run_ranks

from deepspeed._comm.host import RanksOutOfStep, host_group
from deepspeed._comm.selection import open_transport

on_cpu = pytest.mark.skipif(os.environ["DS_ACCELERATOR"] != "cpu", reason="only CPU ranks have a choice")


@pytest.fixture(params=["auto", "torch", "collectives"])
def choice(request, monkeypatch):
    monkeypatch.setenv("DS_TRANSPORT", request.param)
    return request.param


def opened(group=None):
    return open_transport(group or dist.group.WORLD, device())


def values(rank, length, dtype):
    """Small whole numbers, whose sums are exact in any order."""
    return (8 * noise(length, seed=rank)).round().to(dtype)


def check_operations(transport, width, dtype, pooled):
    size, rank = transport.size, transport.rank
    everyone = [values(member, size * width, dtype) for member in range(size)]
    total, mine = sum(everyone), slice(rank * width, (rank + 1) * width)

    def buffer():
        return transport.empty(size * width, dtype).copy_(everyone[rank]) if pooled else everyone[rank].clone()

    def after(operation, *arguments):
        operation(result := buffer(), *arguments).wait()
        return result

    chunks = [everyone[member][member * width : (member + 1) * width] for member in range(size)]
    assert torch.equal(after(transport.all_gather), torch.cat(chunks))
    assert torch.equal(after(transport.all_reduce), total)
    assert torch.equal(after(transport.broadcast, size - 1), everyone[-1])
    assert torch.equal(after(transport.scatter, size - 1)[mine], everyone[-1][mine])
    for add, out_dtype in ((False, dtype), (True, dtype), (True, torch.float64)):
        out = torch.ones(width, dtype=out_dtype, device=device())
        after(transport.reduce_scatter, out, add)
        assert torch.equal(out, total[mine].to(out_dtype) + add)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_operations(choice, world):
    def main():
        transport = opened()
        for pooled in (False, True):
            for width, dtype in [(0, torch.float32), (1, torch.float16), (7, torch.float32), (20_000, torch.bfloat16)]:
                check_operations(transport, width, dtype, pooled)
            if world == 2:  # More than passes through shared memory at once.
                check_operations(transport, 1_100_003, torch.float32, pooled)

    run_ranks(main, world=world)


def test_a_subgroup_counts_ranks_within_itself(choice):
    def main():
        group = dist.new_group([1, 3])
        if dist.get_rank() % 2:
            check_operations(opened(group), 5, torch.float32, pooled=False)

    run_ranks(main, world=4)


def test_merge_keeps_every_bit_and_all_reduce_gives_every_rank_the_same(choice):
    def main():
        transport = opened()
        whole = torch.tensor([-0.0, torch.nan, 1e-45, -torch.inf, 0.1, 3e38], device=device())
        buffer = torch.zeros_like(whole)
        buffer[transport.rank :: 3] = whole[transport.rank :: 3]
        transport.merge(buffer).wait()
        assert_same(buffer.view(torch.int32), whole.view(torch.int32))
        transport.all_reduce(buffer := noise(1000, seed=dist.get_rank())).wait()
        return buffer.tolist()

    first, second, third = run_ranks(main, world=3)
    assert first == second == third


def test_a_vote_is_unanimous_only_if_no_rank_dissents(transport):
    world = 5

    def main():
        voter = opened()
        assert host_group().exchange("x" * voter.rank) == ["x" * rank for rank in range(world)]
        return [voter.unanimous(2**62 + (voter.rank == dissenter)) for dissenter in range(world + 1)]

    assert run_ranks(main, world=world) == [[False] * world + [True]] * world


# All other tests train on the default transport.
@pytest.mark.parametrize("choice", ["torch", "collectives"], indirect=True)
def test_training_in_every_mode(choice):
    def main():
        for mode in MODES:
            Recipe(gas=2, clip=0.1, under_init=True).check(mode)
            Recipe(dtype=torch.bfloat16, config={"data_types": {"grad_accum_dtype": "fp32"}}, gas=2).check(mode)

    run_ranks(main)


@on_cpu
def test_the_variable_chooses_the_transport(choice):
    expected = {"auto": "SharedMemoryTransport", "torch": "DirectTransport", "collectives": "Transport"}[choice]
    assert run_ranks(lambda: type(opened()).__name__) == [expected] * 2


def test_an_unknown_choice_is_refused(monkeypatch):
    def main():
        with pytest.raises(ValueError, match="DS_TRANSPORT=pigeon is not one of auto, torch"):
            opened()

    monkeypatch.setenv("DS_TRANSPORT", "pigeon")
    run_ranks(main, world=1)


@on_cpu
def test_a_dead_peer_ends_the_wait_at_once_and_is_named(choice):
    def main():
        transport = opened()
        dist.barrier()
        if transport.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RanksOutOfStep, match="rank 1: no answer"):
            transport.all_gather(torch.zeros(8)).wait()
        return "told"

    assert run_ranks(main, timeout=3000, may_die=True) == ["told", None]


@on_cpu
@pytest.mark.parametrize("when", ["from the start", "later"])
def test_a_rank_that_gets_no_shared_memory_still_communicates(monkeypatch, when):
    def limit():
        if dist.get_rank() == 1:  # Segments are files, so this limit applies to them.
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))

    def main():
        if when == "from the start":
            limit()
        transport = opened()
        limit()
        check_operations(transport, 50_000, torch.float32, pooled=True)

    monkeypatch.setenv("DS_TRANSPORT", "auto")
    run_ranks(main, timeout=20)


@on_cpu
def test_shared_segments_have_no_name_and_are_let_go(monkeypatch):
    def segments():
        with open("/proc/self/maps") as maps:
            lines = maps.readlines()
        assert not any("/dev/shm" in line and "deepspeed" in line for line in lines)
        return sum("memfd:deepspeed" in line for line in lines), len(os.listdir("/proc/self/fd"))

    def main():
        transport, counts = opened(), []
        for width in range(20_000, 32_000, 1_000):
            check_operations(transport, width, torch.float32, pooled=True)
            transport.pool.clear()
            check_operations(transport, 1, torch.float32, pooled=False)
            counts.append(segments())
        assert counts[0][0] > 0 and len(set(counts)) == 1

    monkeypatch.setenv("DS_TRANSPORT", "auto")
    run_ranks(main)
