"""`deepspeed.comm` in place of torch.distributed, and `init_distributed`."""

import datetime
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from oracle import Recipe, device
from ranks import free_port, run_ranks

import deepspeed
from deepspeed import comm
from deepspeed._utils.torch_internals import group_timeout


def test_collectives_and_groups():
    def main():
        warnings.simplefilter("error", FutureWarning)
        rank, pair = comm.get_rank(), comm.new_group([1, 2])
        assert comm.is_initialized() and (comm.get_world_size(), comm.get_local_rank()) == (3, rank)
        mine, everyone = torch.tensor([rank + 1.0], device=device()), torch.empty(3, device=device())
        comm.all_gather_into_tensor(everyone, mine)
        assert everyone.tolist() == [1, 2, 3]
        comm.reduce_scatter_tensor(mine, everyone)
        assert mine.item() == 3 * (rank + 1)
        comm.all_reduce(mine, op=comm.ReduceOp.MAX)
        assert mine.item() == 9
        comm.barrier()
        assert comm.get_all_ranks_from_group() == [0, 1, 2]
        if rank:
            assert (comm.get_all_ranks_from_group(pair), comm.get_global_rank(pair, 1)) == ([1, 2], 2)

    run_ranks(main, world=3)


@pytest.mark.parametrize("logging", [False, True])
def test_upstreams_keywords_and_helpers(logging):
    def main():
        comm.configure(enabled=logging)
        rank, (part, whole, other) = comm.get_rank(), (torch.empty(size, device=device()) for size in (1, 2, 2))
        comm.all_gather_into_tensor(output_tensor=whole, tensor=part.fill_(rank + 1), debug="main")
        comm.allgather_fn(output_tensor=other, input_tensor=part, async_op=True).wait()
        assert whole.tolist() == other.tolist() == [1, 2]
        comm.reduce_scatter_fn(output_tensor=part, tensor=whole)
        assert part.item() == 2 * (rank + 1)
        comm.reduce_scatter_tensor(output=part, input=other, op=comm.ReduceOp.MAX)
        comm.inference_all_reduce(part, debug="main")
        assert part.item() == 3
        comm.all_to_all_single(output=whole, tensor=other + 10 * rank)
        assert whole.tolist() == [rank + 1, rank + 11]
        with pytest.raises(TypeError, match="multiple values.*input"):
            comm.all_to_all_single(whole, tensor=other, input=other)
        assert comm.has_all_gather_into_tensor() and comm.has_reduce_scatter_tensor() and comm.comm is comm
        assert (comm.isend is dist.isend) == (comm.irecv is dist.irecv) == (not logging)
        assert comm.get_comm_operation_count() == 6 * logging

    run_ranks(main)


def test_before_there_is_a_group():
    assert not comm.is_initialized()
    with pytest.raises(RuntimeError, match="init_distributed"):
        comm.get_world_group()
    with pytest.raises(RuntimeError, match="dist_init_required is False"):
        comm.init_distributed(dist_init_required=False)
    with pytest.raises(AttributeError, match="deepspeed.comm.* 'telepathy'"):
        comm.telepathy  # noqa: B018


def test_init_distributed_makes_torchs_default_group_once():
    def main():
        deepspeed.init_distributed(None, timeout=datetime.timedelta(seconds=77))
        group = dist.group.WORLD
        deepspeed.init_distributed("gloo")
        assert dist.group.WORLD is group and group_timeout(group).total_seconds() == 77
        return dist.get_rank(), dist.get_world_size()

    assert run_ranks(main, start=False) == [(0, 2), (1, 2)]


def test_a_process_that_no_launcher_started_is_a_group_of_one():
    def main():
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]
        Recipe().check("3")
        return dist.get_world_size(), os.environ["LOCAL_RANK"]

    assert run_ranks(main, world=1, start=False) == [(1, "0")]


def test_a_world_size_without_a_rank_is_an_error():
    def main():
        del os.environ["RANK"]
        os.environ["WORLD_SIZE"] = "2"
        with pytest.raises(RuntimeError, match="RANK is not set"):
            deepspeed.init_distributed(auto_mpi_discovery=False)

    run_ranks(main, world=1, start=False)


def test_a_new_group_can_follow_a_destroyed_one(transport):
    def main(ports):
        for port in ports:
            os.environ["MASTER_PORT"] = str(port)
            Recipe().check("3 mixed")
            comm.barrier()
            comm.destroy_process_group()

    run_ranks(main, [free_port(), free_port()], start=False)
