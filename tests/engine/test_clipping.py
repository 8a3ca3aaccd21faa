"""The global norm, clipping, and steps that are skipped because a gradient is not finite."""

import math

import pytest
import torch
from oracle import STAGES, Recipe, config_for, each_mode, logged, loss_of, on_ranks, one_pass, sgd

import deepspeed


def steep(net, backward, turn):
    backward(50 * loss_of(net(turn.x)))


@each_mode(STAGES, world=[2, 3])
def test_the_norm_is_that_of_the_whole_batch_before_clipping(mode, world, transport):
    def check():
        for clip in (0.0, 0.1, 1000.0):
            recipe = Recipe(clip=clip, gas=2)
            engine, plain = recipe.engine(mode), recipe.plain().train()
            assert engine.get_global_grad_norm() is None
            norms = [float(recipe.train(engine, [step]).get_global_grad_norm()) for step in range(3)]
            assert norms == pytest.approx(plain.norms, rel=1e-5)
            assert min(norms) > 0.1
            recipe.compare(engine, plain)

    on_ranks(check, world=world)


@each_mode(STAGES)
def test_the_norm_does_not_carry_the_loss_scale(mode):
    def check():
        recipe = Recipe(clip=0.1, dtype=torch.float16)
        engine, plain = recipe.train(recipe.engine(mode)), recipe.plain().train()
        assert engine.get_global_grad_norm() == pytest.approx(plain.norms[-1], rel=5e-3)
        recipe.compare(engine, plain)

    on_ranks(check)


@each_mode(STAGES)
def test_clipping_is_at_one_unless_the_config_says_otherwise(mode):
    def check():
        recipe, config = Recipe(micro=steep, clip=1.0), config_for(mode)
        del config["gradient_clipping"]
        module, plain = recipe.model(), recipe.plain().train()
        engine = deepspeed.initialize(model=module, optimizer=sgd(module.parameters()), config=config)[0]
        assert min(plain.norms) > 1
        recipe.compare(recipe.train(engine), plain)

    on_ranks(check)


@each_mode(STAGES)
def test_parameters_that_the_optimizer_lacks_do_not_count_in_the_norm(mode):
    on_ranks(Recipe(trained=lambda module: list(module[4].parameters()), clip=0.1).check, mode)


@each_mode(STAGES)
def test_a_gradient_whose_square_overflows_fp32_is_clipped_and_not_skipped(mode):
    def check():
        recipe = Recipe(clip=0.1)
        huge = recipe.but(micro=lambda net, backward, turn: backward(1e25 * loss_of(net(turn.x))))
        recipe.compare(huge.train(recipe.engine(mode)))

    on_ranks(check)


@each_mode(STAGES, dtype=[torch.float32, torch.bfloat16])
def test_one_bad_element_on_one_rank_skips_the_step_everywhere_and_is_named(mode, dtype, transport):
    def check():
        for value in (math.nan, math.inf):
            recipe = Recipe(dtype=dtype, gas=2)
            halving = lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 100)
            engine = recipe.train(recipe.engine(mode, lr_scheduler=halving), [0])

            def spoil(grad, value=value, rank=engine.global_rank):
                grad = grad.clone()
                grad[0, 0] = value if rank == 1 else grad[0, 0]
                return grad

            with engine.module[2].weight.register_hook(spoil):
                one_pass(engine, engine.backward, recipe.turn(engine, 1, 0))
            engine.step()
            one_pass(engine, engine.backward, recipe.turn(engine, 1, 1))
            with logged() as messages:
                engine.step()
            assert (engine.global_steps, engine.skipped_steps, engine.was_step_applied()) == (2, 1, False)
            assert engine.lr_scheduler.last_epoch == 1
            if engine.global_rank == 0:
                assert "2.weight" in messages[0] and "bias" not in messages[0]
            recipe.compare(recipe.train(engine, [2]), recipe.plain().train([0, 2]))

    on_ranks(check)
