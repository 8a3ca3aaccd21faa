"""Engines without an optimizer, several engines in a process, and the end of an engine."""

from collections import OrderedDict

import pytest
import torch
from oracle import (
    MODES,
    STAGES,
    Recipe,
    Turn,
    assert_same,
    config_for,
    in_each_mode,
    labelled,
    linear,
    loss_of,
    mlp,
    one_pass,
    sgd,
    whole_weights,
)
from storages import live_bytes
from torch import nn

import deepspeed

pytestmark = pytest.mark.usefixtures("transport")


def evaluator(mode, module, dtype=torch.float32, **arguments):
    return deepspeed.initialize(model=module, config=config_for(mode, dtype), **arguments)[0]


def test_an_engine_without_an_optimizer_evaluates_the_first_ranks_weights():
    def check(mode):
        for dtype, arguments in ((torch.float32, {}), (torch.bfloat16, {"model_parameters": []})):
            rank = torch.distributed.get_rank()
            engine = evaluator(mode, mlp() if rank else Recipe().model(), dtype, **arguments)
            x = Turn(0, 0, rank, dtype).x
            for context in (torch.no_grad, torch.inference_mode, torch.enable_grad):
                with context():
                    assert_same(engine(x), Recipe().model().to(dtype)(x), atol=1e-6)
            for call in (engine.step, lambda engine=engine, x=x: engine.backward(engine(x).sum())):
                with pytest.raises(RuntimeError, match="needs an optimizer"):
                    call()

    in_each_mode(check)


@pytest.mark.parametrize("teacher_mode", ["0", "3 tight"])
def test_gradients_flow_through_an_engine_that_does_not_train(teacher_mode):
    def check(mode):
        def through(judge):
            return Recipe(micro=lambda net, backward, turn: backward(loss_of(judge(net(turn.x)))), gas=2)

        recipe = through(evaluator(teacher_mode, Recipe().model()))
        recipe.compare(recipe.train(recipe.engine(mode)), through(Recipe().model()).plain().train())

    in_each_mode(check, STAGES)


@pytest.mark.parametrize("critic_mode", ["0", "2", "3 tight"])
def test_a_generator_and_a_critic_train_in_turn(critic_mode):
    def check(mode):
        recipe = Recipe(gas=2)
        generator, critic = recipe.engine(mode), recipe.engine(critic_mode)
        plain_generator, plain_critic = recipe.plain(), recipe.plain()
        for step in range(recipe.steps):
            for engine, plain in ((critic, plain_critic), (generator, plain_generator)):
                cut = torch.Tensor.detach if engine is critic else torch.Tensor.clone
                engine.zero_grad()
                plain.module.zero_grad()
                for micro in range(2):
                    engine.backward(loss_of(critic(cut(generator(recipe.turn(engine, step, micro).x)))))
                    engine.step()
                    for rank in range(2):
                        plain.backward(
                            loss_of(plain_critic.module(cut(plain_generator.module(Turn(step, micro, rank).x))))
                        )
                plain.step()
        recipe.compare(generator, plain_generator)
        recipe.compare(critic, plain_critic)

    in_each_mode(check, STAGES)


def test_one_backward_trains_two_engines():
    def check(mode):
        recipe = Recipe(gas=2)
        module = recipe.model()
        first, second = recipe.engine(mode, module[:2]), recipe.engine(mode, module[2:])
        for index in range(6):
            loss = loss_of(second(first(recipe.turn(first, *divmod(index, 2)).x)))
            second.backward(loss) if index % 3 else loss.backward()
            first.step()
            second.step()
        assert_same(whole_weights(module), whole_weights(recipe.plain().train().module), atol=1e-6)

    in_each_mode(check)


def test_two_engines_share_a_frozen_backbone():
    def check(mode):
        recipe = Recipe(lambda: nn.Sequential(mlp().requires_grad_(False), linear()))
        actor, critic = recipe.model(), recipe.model()
        critic[0] = actor[0]
        engines = [recipe.engine(mode, module) for module in (actor, critic)]
        for step in range(recipe.steps):
            for engine in engines:
                recipe.train(engine, [step])
        for engine in engines:
            recipe.compare(engine)

    in_each_mode(check)


def test_an_evaluation_engine_follows_the_model_that_another_trains():
    def check(mode):
        recipe = Recipe()
        engine = recipe.train(recipe.engine(mode), [0])
        watcher = evaluator(mode, engine.module)
        recipe.train(engine, [1, 2])
        x = recipe.turn(engine, 9).x
        assert_same(watcher(x), recipe.plain().train().module(x), atol=1e-6)

    in_each_mode(check)


def test_a_sharded_model_can_be_wrapped_again_after_its_hooks_were_emptied():
    def check(mode):
        recipe = Recipe()
        module = recipe.train(recipe.engine(mode)).module
        for part in module.modules():
            part._forward_hooks, part._forward_pre_hooks = OrderedDict(), OrderedDict()
        x = Turn(9, 0, 0).x
        assert_same(evaluator(mode, module, model_parameters=[])(x), recipe.plain().train().module(x), atol=1e-6)

    in_each_mode(check, ["3", "3 tight"])


@pytest.mark.parametrize("destroyed", [True, False])
def test_a_model_goes_on_training_under_a_new_engine_at_any_stage(destroyed):
    def check(mode):
        for later in STAGES:
            with labelled(f"then {later}"):
                recipe = Recipe(optimizer=lambda params: torch.optim.SGD(params, 0.1))
                old = recipe.train(recipe.engine(mode), [0])
                if destroyed:
                    old.destroy()
                recipe.compare(recipe.train(recipe.engine(later, old.module), [1, 2]))
                assert all(hasattr(param, "ds_id") == (later == "3 tight") for param in old.module.parameters())
                with pytest.raises(RuntimeError, match="destroyed, or a later initialize"):
                    old.step()

    in_each_mode(check, STAGES)


@pytest.mark.parametrize("destroyed", [True, False])
def test_the_same_optimizer_can_be_given_again(destroyed):
    def check(mode):
        recipe = Recipe()
        module = recipe.model()
        optimizer = sgd(module.parameters())
        old = recipe.engine(mode, module, optimizer=optimizer)
        if destroyed:
            old.destroy()
        recipe.compare(recipe.train(recipe.engine(mode, module, optimizer=optimizer)))

    in_each_mode(check, STAGES)


def test_the_model_still_computes_after_destroy():
    def check(mode):
        recipe = Recipe()
        engine = recipe.train(recipe.engine(mode))
        engine.destroy()
        engine.destroy()
        x = recipe.turn(engine, 9).x
        assert_same(engine.module(x), recipe.plain().train().module(x), atol=1e-6)

    in_each_mode(check)


def large():
    return nn.Sequential(nn.Linear(6, 300), nn.Linear(300, 300), nn.Linear(300, 300))


LARGE_BYTES = 4 * 2 * 300 * 300


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_destroy_frees_all_but_the_weights_and_they_go_with_the_model(dtype):
    def check(mode):
        recipe = Recipe(large, optimizer=torch.optim.AdamW, dtype=dtype, steps=2)
        before = live_bytes()
        engine = recipe.train(recipe.engine(mode))
        one_pass(engine, engine.backward, recipe.turn(engine, 0))
        engine.destroy()
        if mode != "0":  # Where the optimizer's state is whole, it stays the client's.
            assert live_bytes() - before < 1.1 * LARGE_BYTES
        del engine
        assert live_bytes() - before < 0.05 * LARGE_BYTES

    in_each_mode(check, MODES)
