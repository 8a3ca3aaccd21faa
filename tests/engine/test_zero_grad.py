"""A batch that the program gives up must not reach the weights."""

import pytest
import torch
from oracle import STAGES, Recipe, each_mode, loss_of, on_ranks, one_pass, sgd

from deepspeed._comm.host import RanksOutOfStep


class FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        raise torch.OutOfMemoryError


def junk_loss(recipe, engine):
    return 100 * loss_of(engine(recipe.turn(engine, 9).x))


@pytest.mark.parametrize("owner", ["engine", "returned optimizer", "module", "given optimizer"])
@each_mode(STAGES)
def test_zero_grad_drops_the_gradients_so_far(mode, owner):
    def check():
        recipe = Recipe()
        module = recipe.model()
        given = sgd(module.parameters())
        engine = recipe.train(recipe.engine(mode, module, optimizer=given), [0])
        engine.backward(junk_loss(recipe, engine))
        owners = {"engine": engine, "returned optimizer": engine.optimizer, "module": module, "given optimizer": given}
        owners[owner].zero_grad()
        recipe.compare(recipe.train(engine, [1, 2]))

    on_ranks(check)


@pytest.mark.parametrize("owner", ["engine", "optimizer"])
@each_mode(STAGES)
def test_zero_grad_before_every_micro_batch_keeps_the_accumulation(mode, owner):
    def micro(engine, backward, turn):
        (engine if owner == "engine" else engine.optimizer).zero_grad()
        one_pass(engine, backward, turn)

    def check():
        # At stage 0 in fp32 the optimizer that comes back is torch's own, and so is its zero_grad.
        recipe = Recipe(gas=3, dtype=torch.float16 if (mode, owner) == ("0", "optimizer") else torch.float32)
        recipe.compare(recipe.but(micro=micro).train(recipe.engine(mode)))

    on_ranks(check)


@each_mode()
def test_dropping_a_batch_whose_backward_one_rank_skipped_is_an_error_that_loses_no_weights(mode, transport):
    def check():
        recipe = Recipe()
        engine = recipe.train(recipe.engine(mode), [0])
        loss = junk_loss(recipe, engine)
        if engine.global_rank == 0:
            engine.backward(loss)
        engine.zero_grad()
        with pytest.raises(RanksOutOfStep, match="dropped different gradients"):
            recipe.train(engine, [1])
        recipe.compare(recipe.train(engine, [1, 2]))

    on_ranks(check)


@pytest.mark.parametrize("failing", [(0, 1), (1,)], ids=["on every rank", "on one rank"])
@each_mode()
def test_training_goes_on_after_a_backward_that_raised(mode, failing, transport):
    def check():
        recipe = Recipe()
        engine = recipe.train(recipe.engine(mode), [0])
        if engine.global_rank in failing:
            with engine.module[2].register_forward_hook(lambda *call: FailsInBackward.apply(call[2])):
                loss = junk_loss(recipe, engine)
            with pytest.raises(torch.OutOfMemoryError):
                engine.backward(loss)
        else:
            engine.backward(junk_loss(recipe, engine))
        engine.zero_grad()
        recipe.compare(recipe.train(engine, [1, 2]))

    on_ranks(check)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@each_mode(["2", "3", "3 tight", "3 tight"], through_engine=[True, False])
def test_training_goes_on_after_a_forward_that_raised(mode, error, through_engine):
    def fail(*_):
        raise error

    def check():
        recipe = Recipe()
        engine = recipe.train(recipe.engine(mode), [0])
        with engine.module[2].register_forward_pre_hook(fail), pytest.raises(error):
            (engine if through_engine else engine.module)(recipe.turn(engine, 9).x)
        recipe.compare(recipe.train(engine, [1, 2]))

    on_ranks(check)
