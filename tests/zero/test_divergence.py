"""Ranks whose models do different things, and ranks that stop."""

import os

import pytest
import torch
import torch.distributed as dist
from oracle import (
    STAGE_3,
    WIDTH,
    Net,
    Recipe,
    assert_same,
    each_mode,
    linear,
    loss_of,
    mlp,
    noise,
    on_ranks,
    one_pass,
    pass_with_turn,
    whole_weights,
)
from ranks import run_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

from deepspeed._comm.host import RanksOutOfStep
from deepspeed.utils import set_z3_leaf_modules

pytestmark = pytest.mark.usefixtures("transport")
# Which of five layers a turn runs.
PATHS = {
    "experts": lambda turn: [0, 1 + (turn.rank + turn.step) % 3, 4],
    "a tower that is skipped once": lambda turn: [0, 1, 4] if (turn.step, turn.rank) != (1, 1) else [4],
    "call counts": lambda turn: [0, *[1] * (1 + (2 * turn.rank + turn.step) % 4), 2],
    "opposite orders": lambda turn: [0, 1, 2, 3, 4][:: -1 if turn.rank == 1 else 1],
    "a head in one micro-batch": lambda turn: [0, 1] + [3] * (turn[:3] == (2, 0, 1)),
    "a new path after a settled one": lambda turn: [0, 1, 2] if turn.step < 4 else [3, 1, 0, 4],
}


def routed(path, call=lambda layer, x: layer(x)):
    def forward(self, x, turn):
        for index in path(turn):
            x = x + call(self.layers[index], x).tanh()
        return x

    build = lambda: Net(forward, layers=nn.ModuleList(linear() for _ in range(5)))
    return Recipe(build, pass_with_turn, steps=5, gas=2)


@pytest.mark.parametrize("name", PATHS)
@each_mode()
def test_ranks_take_different_paths(mode, name):
    on_ranks(routed(PATHS[name]).check, mode, world=3 if name == "experts" else 2)


@pytest.mark.parametrize("reentrant", [True, False])
@each_mode(["2", *STAGE_3])
def test_different_paths_are_recomputed(mode, reentrant):
    recompute = lambda layer, x: checkpoint(layer, x.requires_grad_(), use_reentrant=reentrant)
    on_ranks(routed(PATHS["experts"], recompute).but(steps=3).check, mode)


@each_mode(["3 tight"])
def test_experts_may_still_be_marked_as_a_leaf(mode):
    def check():
        recipe = routed(PATHS["experts"]).but(steps=2)
        module = recipe.model()
        assert set_z3_leaf_modules(module, [Net]) == [module]
        engine, seen = recipe.engine(mode, module), set()
        module.layers[0].register_forward_pre_hook(
            lambda *_: seen.update(p.ds_status.name for p in module.parameters())
        )
        recipe.compare(recipe.train(engine))
        assert seen == {"AVAILABLE"}

    on_ranks(check)


@each_mode()
def test_ranks_call_the_model_and_its_parts_a_different_number_of_times(mode):
    def micro(net, backward, turn):
        with torch.no_grad():
            for _ in range((turn.rank + turn.step) % 3):
                net(turn.x)
        parts = getattr(net, "module", net)
        backward(loss_of(net(turn.x)) + (loss_of(parts[2](turn.x)) if turn.rank else 0))

    on_ranks(Recipe(micro=micro).check, mode)


@each_mode()
def test_a_rank_with_no_batch_only_steps(mode):
    on_ranks(
        Recipe(micro=lambda net, backward, turn: turn.rank == turn.step % 2 and one_pass(net, backward, turn)).check,
        mode,
    )


@each_mode(STAGE_3)
def test_ranks_generate_for_different_lengths(mode):
    def check():
        engine, plain = Recipe().engine(mode), Recipe().model()
        found = expected = noise(1, WIDTH, seed=dist.get_rank())
        with torch.inference_mode():
            for _ in range(2 + 4 * dist.get_rank()):
                found, expected = engine(found), plain(expected)
        assert_same(found, expected, atol=1e-6)
        Recipe().compare(Recipe().train(engine))

    on_ranks(check)


@each_mode(["0", "3"])
def test_ranks_in_different_calls_are_told_where_each_is(mode):
    def check():
        engine = Recipe().engine(mode)
        with pytest.raises(RanksOutOfStep, match=r"ranks 0, 1: at step\(\)\n +rank 2: at empty_partition_cache"):
            engine.step() if dist.get_rank() < 2 else engine.empty_partition_cache()

    on_ranks(check, world=3)


@pytest.mark.parametrize("difference", ["sizes", "shapes", "order"])
@each_mode(["0", "3"])
def test_initialize_refuses_ranks_that_built_different_models(mode, difference):
    def check():
        rank = dist.get_rank()
        module = {
            "sizes": nn.Linear(3, 4 + rank),
            "shapes": nn.Linear(3 + rank, 4 - rank, bias=False),
            "order": nn.ModuleDict([(name, linear()) for name in ("ab", "ba")[rank]]),
        }[difference]
        with pytest.raises(RanksOutOfStep, match="rank 1"):
            Recipe().engine(mode, module)

    on_ranks(check)


def train_until_rank_1_stops(mode, where, stop):
    recipe = Recipe(mlp)
    engine = recipe.train(recipe.engine(mode), [0])
    if dist.get_rank() == 1 and where == "inside forward":
        engine.module[2].register_forward_hook(lambda *_: stop())
    try:
        loss = loss_of(engine(recipe.turn(engine, 1).x))
        if dist.get_rank() == 1:
            return stop()
        engine.backward(loss)
        engine.step()
    except RanksOutOfStep as error:
        with pytest.raises(RanksOutOfStep):  # It does not go on as if nothing had happened.
            engine.step()
            whole_weights(engine)
        return str(error)


@pytest.mark.parametrize(("mode", "where"), [("2", "before backward"), ("3 tight", "inside forward")])
def test_a_dead_rank_is_named_without_waiting_for_the_timeout(mode, where):
    first, _, third = run_ranks(
        train_until_rank_1_stops, mode, where, lambda: os._exit(1), world=3, timeout=3000, may_die=True
    )
    assert "rank 0: waiting at" in first and "rank 2: waiting at" in third
    assert "rank 1: no answer" in first and "rank 1: no answer" in third


def test_a_rank_that_never_reaches_backward_is_named_at_the_timeout():
    message, _ = run_ranks(train_until_rank_1_stops, "3", "before backward", lambda: None, timeout=4)
    assert "within 4 s" in message and "rank 0: waiting at the start of backward" in message
    assert "rank 1: no answer" in message and "after the end of forward" in message
