"""The program's own collectives, beside ranks that differ."""

import datetime
import itertools
import time

import pytest
import torch
import torch.distributed as dist
from oracle import WIDTH, Net, Recipe, device, each_mode, labelled, linear, loss_of, on_ranks, pass_with_turn, unwrap
from ranks import free_port, run_ranks
from torch import nn
from torch.distributed import _functional_collectives as functional_collectives
from torch.distributed import all_reduce
from torch.distributed.tensor import DeviceMesh, DTensor, Shard
from torch.utils.checkpoint import checkpoint

import deepspeed
from deepspeed._comm.host import RanksOutOfStep
from deepspeed._sharding.fences import Fence, complete

pytestmark = pytest.mark.usefixtures("transport")


def meet(tag, group=None):
    """A collective whose result shows whether it was matched with the right one."""
    token = torch.full((WIDTH,), float(tag), device=device())
    all_reduce(token, group=group)
    assert token.tolist() == [tag * dist.get_world_size(group)] * WIDTH


class Synced(torch.autograd.Function):
    """Like SyncBatchNorm it has a collective each way. The values pass unchanged, so one process is the oracle."""

    @staticmethod
    def forward(ctx, x, tag, group):
        ctx.meeting = -tag, group
        meet(tag, group)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        meet(*ctx.meeting)
        return grad, None, None


def routed(path, call=lambda layer, x: layer(x), group=None):
    """In a path a number is a layer, and a letter is a collective."""

    def forward(self, x, turn):
        x = self.first(x)
        for place in path(turn):
            if place.isdigit():
                x = x + call(self.layers[int(place)], x).tanh()
            elif self.is_distributed:
                x = Synced.apply(x, ord(place), group)
        return x

    def micro(net, backward, turn):
        unwrap(net).is_distributed = net is not unwrap(net)
        pass_with_turn(net, backward, turn)

    return Recipe(
        lambda: Net(forward, first=linear(), layers=nn.ModuleList(linear() for _ in range(4))), micro, steps=5
    )


PATHS = {
    "a branch before": lambda turn: "01a2" if turn.rank else "a2",
    "a branch after": lambda turn: "0a" if turn.rank else "0a123",
    "the same layers on other sides": lambda turn: "0a1b2" if (turn.rank + turn.step) % 2 else "2a0b1",
    "collectives that come and go": lambda turn: ["0a1", "01", "0ab1c", "01", "a0"][turn.step] + "3" * turn.rank,
}


@each_mode()
def test_collectives_beside_branches(mode):
    def check():
        for name, path in PATHS.items():
            with labelled(name):
                routed(path).check(mode)
        with labelled("recomputed, with accumulation"):
            recompute = lambda layer, x: checkpoint(layer, x, use_reentrant=False)
            routed(PATHS["a branch before"], recompute).but(gas=2, steps=2).check(mode)

    on_ranks(check)


@each_mode(["0", "2", "3 tight"])
def test_a_plain_backward_that_begins_with_a_collective_on_one_rank(mode):
    def check():
        recipe = routed(lambda turn: "0a1b" if turn.rank else "0a1b23")
        engine = recipe.engine(mode)
        for step in range(recipe.steps):
            recipe.micro(engine, torch.Tensor.backward, recipe.turn(engine, step))
            engine.step()
        recipe.compare(engine)

    on_ranks(check)


@each_mode(["2", "3 tight"])
def test_subgroups_have_different_collectives(mode):
    def check():
        groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
        paths = ["0a1b2", "1a", "ab3", "2a01"]
        routed(lambda turn: paths[turn.rank], group=groups[dist.get_rank() % 2]).but(steps=3).check(mode)

    on_ranks(check, world=4)


@each_mode(["2", "3 tight"])
def test_a_barrier_serves_the_ranks_that_still_have_work(mode):
    def micro(net, backward, turn):
        for _ in range(1 + (turn.rank + turn.step) % 2):
            backward(loss_of(net(turn.x)))
        with torch.no_grad():
            for _ in range(2 * turn.rank):
                net(turn.x)
        if net is not unwrap(net):
            dist.barrier()
            meet(7)

    on_ranks(Recipe(micro=micro).check, mode)


@pytest.mark.parametrize("plain", [False, True])
@each_mode(["2", "3 tight"])
def test_a_rank_whose_backward_failed_can_tell_the_others(mode, plain):
    def fail(_):
        raise MemoryError

    def check():
        recipe = Recipe()
        engine = recipe.engine(mode)
        for step in range(recipe.steps):
            x = recipe.turn(engine, 9).x.requires_grad_()
            if dist.get_rank() == 1:
                x.register_hook(fail)
            failed = torch.zeros(1, device=device())
            try:
                (torch.Tensor.backward if plain else engine.backward)(loss_of(engine(x)))
            except MemoryError:
                failed += 1
            dist.all_reduce(failed)
            assert failed.item() == 1
            engine.zero_grad()
            recipe.train(engine, [step])
        recipe.compare(engine)

    on_ranks(check)


def test_a_collective_that_one_rank_lacks_is_named():
    def check():
        engine = Recipe().engine("2")
        with pytest.raises(RanksOutOfStep, match=r"rank 0: at a collective of the program's own\n +rank 1: at step"):
            engine.step() if dist.get_rank() else meet(1)
        with pytest.raises(RanksOutOfStep, match=r"allreduce of 6 element\(s\)\n +rank 1: .* with barrier"):
            dist.barrier() if dist.get_rank() else meet(1)

    on_ranks(check)


def test_other_groups_keep_their_freedom():
    """Their collectives may come between passes, in another order, later than ours may, or with another job."""
    port = free_port()

    def check():
        rank = dist.get_rank()
        pair = dist.new_group([0, 1])
        patient = dist.new_group(timeout=datetime.timedelta(minutes=5))
        engine = Recipe().engine("3 tight")
        token = torch.ones(1, device=device())
        if rank < 2:
            meet(3, pair)
        if rank != 1:
            dist.send(token, 2) if rank == 0 else dist.recv(token, 0)

        if rank == 0:
            work = dist.all_reduce(token, group=patient, async_op=True)
        engine.empty_partition_cache()
        if rank != 0:
            work = dist.all_reduce(token, group=patient, async_op=True)
        engine.empty_partition_cache()
        work.wait()
        assert token.item() == 3

        # This is how RL trainers join an inference server, which has rank 1 there.
        if rank != 1:
            store = dist.PrefixStore("sync", dist.TCPStore("127.0.0.1", port, 2, rank == 0))
            make = dist.distributed_c10d._new_process_group_helper
            foreign, _ = make(2, rank // 2, [], "gloo", store, "sync", timeout=datetime.timedelta(seconds=60))
            dist.distributed_c10d._world.pg_group_ranks[foreign] = {0: 0, 1: 1}
            assert Fence.of(foreign, [0, 1]) is None
        assert Fence.of(pair if rank < 2 else patient, [0, 1]) == Fence(2, 1)

        deepspeed._comm.host.host_group().timeout = datetime.timedelta(seconds=0.2)
        time.sleep(0.6 * (rank == 0))
        dist.barrier(patient)

    run_ranks(check, world=3)


@pytest.mark.default_transport_only
def test_a_fence_is_complete_exactly_when_its_group_has_come(monkeypatch):
    monkeypatch.setattr("deepspeed._sharding.fences.belongs_to_this_job", lambda group: True)
    monkeypatch.setattr(dist, "get_process_group_ranks", list)
    groups = [set(each) for size in (2, 3, 4) for each in itertools.combinations(range(5), size)]
    for one, other in itertools.product(groups, groups):
        chosen = [one if rank in one else other if rank in other else None for rank in range(5)]
        expected = one | (set() if one & other else other)
        assert complete([group and Fence.of(group, range(5)) for group in chosen]) == expected


def functional_sum(token):
    return functional_collectives.all_reduce(token, "sum", dist.group.WORLD) + 0


def sum_by_dtensor(token):
    mesh = DeviceMesh.from_group(dist.group.WORLD, token.device.type)
    return DTensor.from_local(token, mesh, [Shard(0)]).full_tensor().sum(0, keepdim=True)


def sum_around_a_ring(token):
    other = 1 - dist.get_rank()
    received = torch.empty_like(token)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, token, other), dist.P2POp(dist.irecv, received, other)]):
        work.wait()
    return token + received


@each_mode(["2", "3 tight"])
def test_functional_and_compiled_collectives_and_rings_beside_branches(mode, monkeypatch):
    def check():
        compiled = torch.compile(functional_sum, backend="aot_eager", fullgraph=True)
        for add in (functional_sum, sum_by_dtensor, sum_around_a_ring, compiled):

            def meet(tag, group, add=add):
                assert add(torch.full((1,), float(tag), device=device())).item() == 2 * tag

            monkeypatch.setitem(globals(), "meet", meet)
            with labelled(add.__name__):
                routed(PATHS["the same layers on other sides"]).but(steps=3).check(mode)

    on_ranks(check)
