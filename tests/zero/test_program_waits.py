"""The program's own messages, and its collectives among some of the ranks, beside ranks that differ."""

import datetime
import functools
import random
import threading
import time

import pytest
import torch
import torch.distributed as dist
from oracle import WIDTH, Recipe, assert_same, device, each_mode, labelled, loss_of, on_ranks, unwrap
from zero import test_fences
from zero.test_fences import PATHS, meet, routed

import deepspeed
from deepspeed._comm.transport import issuing
from deepspeed._sharding import distributed_patches
from deepspeed._utils.torch_internals import END_OF_COALESCING

needs_gloo = pytest.mark.skipif(device().type != "cpu", reason="only gloo has this operation")


def token(value):
    return torch.full((WIDTH,), float(value), device=device())


def blocking(tag, group=None):
    rank, received = dist.get_rank(), token(0)
    for turn in range(2):
        dist.send(token(tag), 1 - rank) if turn == rank else dist.recv(received, 1 - rank)
    assert received.tolist() == [tag] * WIDTH


def posted_early(tag, group=None):
    rank, received = dist.get_rank(), token(0)
    works = [dist.irecv(received, 1), dist.isend(token(tag), 1)] if rank == 0 else []
    works = works or [dist.isend(token(tag), 0), dist.irecv(received, 0)]
    for work in works:
        work.wait()
    assert received.tolist() == [tag] * WIDTH


def batched(tag, group=None):
    assert test_fences.sum_around_a_ring(token(tag)).tolist() == [2 * tag] * WIDTH


def objects(tag, group=None):
    box = [tag]
    if dist.get_rank():
        dist.send_object_list([("from", tag)], 0)
    else:
        dist.recv_object_list(box, 1)
        assert box == [("from", tag)]


def from_any_rank(tag, group=None):
    if dist.get_rank():
        dist.send(token(tag), 0)
    else:
        assert {dist.recv(token(0)) for _ in range(1, dist.get_world_size())} == set(range(1, dist.get_world_size()))


def monitored(tag, group=None):
    dist.monitored_barrier()


EXCHANGES = [blocking, posted_early, batched, objects] + [from_any_rank, monitored] * (device().type == "cpu")


def uneven(exchange):
    """Each rank has its own number of backwards and of evaluations before the exchange, and before the update."""

    def micro(net, backward, turn):
        for _ in range(1 + (turn.rank + turn.step) % 2):
            backward(loss_of(net(turn.x)))
        with torch.no_grad():
            for _ in range((turn.rank + turn.step) % 3):
                net(turn.x)
        if net is not unwrap(net):
            exchange(turn.step + 1)

    return Recipe(micro=micro)


@pytest.mark.usefixtures("transport")
@each_mode(["2", "3 tight"])
def test_messages_inside_a_pass_beside_branches(mode, monkeypatch):
    def check():
        for exchange in EXCHANGES:
            monkeypatch.setattr(test_fences, "meet", exchange)
            with labelled(exchange.__name__):
                routed(PATHS["the same layers on other sides"]).but(steps=3).check(mode)
        monkeypatch.setattr(test_fences, "meet", blocking)
        routed(PATHS["collectives that come and go"]).check(mode)

    on_ranks(check)


@each_mode(["0", "2", "3 tight"])
def test_messages_between_passes_serve_the_ranks_that_still_have_work(mode):
    def check():
        for exchange in EXCHANGES:
            with labelled(exchange.__name__):
                uneven(exchange).check(mode)

    on_ranks(check)


def summed_later(tag, group):
    total = token(tag)
    dist.all_reduce(total, group=group, async_op=True).wait()
    assert total.tolist() == [tag * group.size()] * WIDTH


@each_mode(["2", "3 tight"])
def test_collectives_of_some_ranks_between_passes_serve_too(mode):
    def check():
        rank = dist.get_rank()
        group = dist.new_group([0, 1, 3])
        mixed = summed_later if rank % 2 else meet
        for name, collective in {"blocking": meet, "asynchronous": summed_later, "mixed": mixed}.items():
            with labelled(name):
                uneven(functools.partial(collective, group=group) if rank != 2 else id).check(mode)

    on_ranks(check, world=4)


@needs_gloo
def test_a_receive_from_any_rank_serves_them_all():
    on_ranks(uneven(from_any_rank).check, "3 tight", world=3)


def test_a_message_from_inside_a_pass_reaches_a_rank_that_is_outside(monkeypatch):
    def check():
        monkeypatch.setattr(test_fences, "meet", blocking)
        recipe = routed(lambda turn: "0a1")
        engine = recipe.engine("3 tight")
        plain = recipe.model()
        plain.is_distributed, engine.module.is_distributed = False, True
        for step in range(4):
            turn = recipe.turn(engine, step)
            if dist.get_rank() == step % 2:
                with torch.no_grad():
                    torch.testing.assert_close(engine(turn.x, turn), plain(turn.x, turn))
            else:
                blocking(ord("a"))
        dist.barrier()

    on_ranks(check)


@pytest.mark.parametrize("seed", range(3))
def test_random_messages_and_collectives_among_random_passes(seed):
    """All ranks draw one list of events, and each takes part in its own. That order cannot deadlock by itself."""

    def check():
        rank = dist.get_rank()
        groups = {ranks: dist.new_group(ranks) for ranks in [(0, 1), (1, 2), (0, 1, 3), (0, 1, 2, 3)]}

        def micro(net, backward, turn):
            draw = random.Random(100 * seed + turn.step)
            backward(loss_of(net(turn.x)))
            for tag in range(12):
                one, other = draw.sample(range(4), 2)
                members = draw.choice(list(groups))
                event = draw.choice(["train", "evaluate", "message", "collective"])
                if event == "train" and turn.rank == one:
                    backward(loss_of(net(turn.x)))
                elif net is unwrap(net):
                    continue
                elif event == "evaluate" and rank in members:
                    with torch.no_grad():
                        net(turn.x)
                elif event == "message" and rank == one:
                    dist.send(token(tag), other)
                elif event == "message" and rank == other:
                    dist.recv(received := token(-1), one)
                    assert received.tolist() == [tag] * WIDTH
                elif event == "collective" and rank in members:
                    (summed_later if tag % 2 else meet)(tag, groups[members])

        Recipe(micro=micro).check("3 tight")

    on_ranks(check, world=4)


def test_a_wait_between_passes_needs_no_other_rank(tmp_path):
    """Rank 2 waits for a file, where no agreement can reach it, and rank 3 is already at the next pass."""

    def check():
        rank = dist.get_rank()
        pair = dist.new_group([0, 1])
        recipe = Recipe()
        engine = recipe.engine("3 tight")
        if rank < 2:
            for exchange in (blocking, meet):
                time.sleep(0.2 * rank)
                exchange(5, pair)
            (tmp_path / "done").touch()
        while rank == 2 and not (tmp_path / "done").exists():
            time.sleep(0.01)
        recipe.compare(recipe.train(engine))

    on_ranks(check, world=4)


def posted_before_the_engine(rank, early, group):
    early.wait() if rank == 0 else dist.send(token(1), 0, tag=7)


def overtaking_a_tag(rank, early, group):
    if rank == 0:
        stop = dist.irecv(token(0), 1, tag=64)
        dist.recv(token(0), 1)
        dist.barrier(group)
        stop.wait()
    else:
        dist.send(token(1), 0)
        dist.barrier(group)
        dist.send(token(1), 0, tag=64)


def from_any_rank_across_a_barrier(rank, early, group):
    work = dist.irecv(token(0)) if rank == 0 else dist.send(token(1), 0)
    dist.barrier(group)
    assert work is None or work.wait()


def from_another_thread(rank, early, group):
    if rank == 0:
        dist.recv(token(0), 1, tag=3)
    else:
        threading.Timer(0.6, dist.send, (token(1), 0), {"tag": 3}).start()
    dist.barrier(group)


@needs_gloo
def test_counts_that_mislead_hold_nothing_up_and_spoil_no_later_wait():
    def check():
        rank = dist.get_rank()
        early = dist.irecv(token(0), 1, tag=7) if rank == 0 else None
        other = dist.new_group()
        Recipe().engine("2")
        posted_before_the_engine(rank, early, None)
        for program in (overtaking_a_tag, from_another_thread):
            for group in (None, other):
                program(rank, early, group)
        uneven(blocking).check("3 tight")
        from_any_rank_across_a_barrier(rank, early, None)

    on_ranks(check)


@needs_gloo
def test_a_master_serves_one_worker_while_another_waits_for_its_reply():
    def exchange(tag):
        if dist.get_rank():
            dist.send(token(tag), 0)
            dist.recv(reply := token(0), 0)
            assert reply.tolist() == [-tag] * WIDTH
        else:
            for worker in [dist.recv(token(0)) for _ in range(2)]:
                dist.send(token(-tag), worker)

    on_ranks(uneven(exchange).check, "3 tight", world=3)


def test_a_message_serves_the_engines_of_two_process_groups():
    def check():
        first = Recipe().engine("2")
        with deepspeed.zero.Init(data_parallel_group=(group := dist.new_group())):
            module = Recipe().model()
        if dist.get_rank():
            with deepspeed.zero.GatheredParameters(module[0].weight, modifier_rank=None):
                assert_same(module[0].weight.detach(), Recipe().model()[0].weight.detach())
        blocking(1)
        Recipe().compare(Recipe().train(first))
        dist.barrier(group)

    on_ranks(check)


@needs_gloo
def test_an_engine_of_a_world_that_has_ended_leaves_the_new_one_alone(tmp_path):
    def check():
        engine = Recipe().engine("2")
        rank = dist.get_rank()
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=2 - rank, world_size=3)
        pair = dist.new_group([0, 1])
        if rank:
            blocking(1)
            meet(2, pair)
        assert engine.global_steps == 0

    on_ranks(check, world=3)


@needs_gloo
def test_a_wait_with_a_timeout_names_the_late_rank(tmp_path):
    def check():
        rank = dist.get_rank()
        Recipe().engine("2")
        soon = datetime.timedelta(seconds=0.2)
        if rank == 0:
            work = dist.irecv(received := token(0), 2)
            with pytest.raises(RuntimeError, match=r"timed out after 0.2 s at a send or a receive.*rank\(s\) \[2\]"):
                work.wait(soon)
        if rank < 2:
            with pytest.raises(RuntimeError, match=r"at monitored_barrier, which rank\(s\) \[(1, )?2\] had not"):
                dist.monitored_barrier(timeout=soon)
            (tmp_path / str(rank)).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
        if rank == 2:
            dist.send(token(4), 0)
        if rank == 0:
            work.wait()
            assert received.tolist() == [4] * WIDTH

    on_ranks(check, world=3)


@needs_gloo
def test_a_batch_that_has_one_work_for_all_its_messages(monkeypatch):
    """NCCL returns no work for a message in a batch. Here gloo's are held back, and one stands for them all."""
    held = []

    def hold(original):
        return lambda *args: original(*args) if issuing.now else held.append(original(*args))

    def exchange(tag, group=None):
        rank, received = dist.get_rank(), token(0)
        distributed_patches._before_batch(dist.group.WORLD, torch.empty(0, device="meta"))
        dist.isend(sent := token(tag), 1 - rank)
        dist.irecv(received, 1 - rank)
        getattr(dist.group.WORLD, END_OF_COALESCING)(sent.device).wait()
        held.pop().wait()
        assert received.tolist() == [tag] * WIDTH

    def check():
        for name in ("send", "recv"):
            monkeypatch.setattr(dist.ProcessGroup, name, hold(getattr(dist.ProcessGroup, name)))
        monkeypatch.setattr(dist.ProcessGroup, END_OF_COALESCING, lambda group, device: held.pop())
        uneven(exchange).check("3 tight")
        monkeypatch.setattr(test_fences, "meet", exchange)
        routed(PATHS["the same layers on other sides"]).check("3 tight")

    on_ranks(check)
