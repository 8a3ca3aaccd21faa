"""Engines without an optimizer, several engines in a process, and the end of an engine."""

from collections import OrderedDict

import pytest
import torch
from oracle import (
    STAGES,
    Recipe,
    Turn,
    assert_same,
    config_for,
    each_mode,
    labelled,
    linear,
    loss_of,
    mlp,
    on_ranks,
    one_pass,
    sgd,
    whole_weights,
)
from storages import live_bytes
from torch import nn

import deepspeed


def evaluator(mode, module, dtype=torch.float32, **arguments):
    return deepspeed.initialize(model=module, config=config_for(mode, dtype), **arguments)[0]


@each_mode()
def test_an_engine_without_an_optimizer_evaluates_the_first_ranks_weights(mode):
    def check():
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

    on_ranks(check)


@pytest.mark.parametrize("teacher_mode", ["0", "3 tight"])
@each_mode(["0", "2", "3 tight"])
def test_gradients_flow_through_an_engine_that_does_not_train(mode, teacher_mode):
    def check():
        def through(judge):
            return Recipe(micro=lambda net, backward, turn: backward(loss_of(judge(net(turn.x)))), gas=2)

        recipe = through(evaluator(teacher_mode, Recipe().model()))
        recipe.compare(recipe.train(recipe.engine(mode)), through(Recipe().model()).plain().train())

    on_ranks(check)


@pytest.mark.parametrize("critic_mode", ["0", "2", "3 tight"])
@each_mode(["1", "3 tight"])
def test_a_generator_and_a_critic_train_in_turn(mode, critic_mode):
    def check():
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

    on_ranks(check)


@each_mode()
def test_one_backward_trains_two_engines(mode, transport):
    def check():
        recipe = Recipe(gas=2)
        module = recipe.model()
        first, second = recipe.engine(mode, module[:2]), recipe.engine(mode, module[2:])
        for index in range(6):
            loss = loss_of(second(first(recipe.turn(first, *divmod(index, 2)).x)))
            second.backward(loss) if index % 3 else loss.backward()
            first.step()
            second.step()
        assert_same(whole_weights(module), whole_weights(recipe.plain().train().module), atol=1e-6)

    on_ranks(check)


@each_mode()
def test_two_engines_share_a_frozen_backbone(mode):
    def check():
        recipe = Recipe(lambda: nn.Sequential(mlp().requires_grad_(False), linear()))
        actor, critic = recipe.model(), recipe.model()
        critic[0] = actor[0]
        engines = [recipe.engine(mode, module) for module in (actor, critic)]
        for step in range(recipe.steps):
            for engine in engines:
                recipe.train(engine, [step])
        for engine in engines:
            recipe.compare(engine)

    on_ranks(check)


@each_mode()
def test_an_evaluation_engine_follows_the_model_that_another_trains(mode):
    def check():
        recipe = Recipe()
        engine = recipe.train(recipe.engine(mode), [0])
        watcher = evaluator(mode, engine.module)
        recipe.train(engine, [1, 2])
        x = recipe.turn(engine, 9).x
        assert_same(watcher(x), recipe.plain().train().module(x), atol=1e-6)

    on_ranks(check)


@each_mode(["3", "3 tight"])
def test_a_sharded_model_can_be_wrapped_again_after_its_hooks_were_emptied(mode):
    def check():
        recipe = Recipe()
        module = recipe.train(recipe.engine(mode)).module
        for part in module.modules():
            part._forward_hooks, part._forward_pre_hooks = OrderedDict(), OrderedDict()
        x = Turn(9, 0, 0).x
        assert_same(evaluator(mode, module, model_parameters=[])(x), recipe.plain().train().module(x), atol=1e-6)

    on_ranks(check)


@pytest.mark.parametrize("destroyed", [True, False])
@each_mode(STAGES)
def test_a_model_goes_on_training_under_a_new_engine_at_any_stage(mode, destroyed):
    def check():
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

    on_ranks(check)


@pytest.mark.parametrize("destroyed", [True, False])
@each_mode(STAGES)
def test_the_same_optimizer_can_be_given_again(mode, destroyed):
    def check():
        recipe = Recipe()
        module = recipe.model()
        optimizer = sgd(module.parameters())
        old = recipe.engine(mode, module, optimizer=optimizer)
        if destroyed:
            old.destroy()
        recipe.compare(recipe.train(recipe.engine(mode, module, optimizer=optimizer)))

    on_ranks(check)


@each_mode()
def test_the_model_still_computes_after_destroy(mode):
    def check():
        recipe = Recipe()
        engine = recipe.train(recipe.engine(mode))
        engine.destroy()
        engine.destroy()
        x = recipe.turn(engine, 9).x
        assert_same(engine.module(x), recipe.plain().train().module(x), atol=1e-6)

    on_ranks(check)


def large():
    return nn.Sequential(nn.Linear(6, 300), nn.Linear(300, 300), nn.Linear(300, 300))


LARGE_BYTES = 4 * 2 * 300 * 300


@each_mode(dtype=[torch.float32, torch.bfloat16])
def test_destroy_frees_all_but_the_weights_and_they_go_with_the_model(mode, dtype, transport):
    def check():
        recipe = Recipe(large, optimizer=torch.optim.AdamW, dtype=dtype, steps=2)
        before = live_bytes()
        engine = recipe.train(recipe.engine(mode))
        one_pass(engine, engine.backward, recipe.turn(engine, 0))
        engine.destroy()
        if mode != "0":  # Where the optimizer's state is whole, it stays the client's.
            assert live_bytes() - before < 1.1 * LARGE_BYTES
        del engine
        assert live_bytes() - before < 0.05 * LARGE_BYTES

    on_ranks(check)
