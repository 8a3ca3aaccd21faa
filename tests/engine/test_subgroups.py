"""With an `mpu`, ZeRO works inside the data-parallel group, and the norm spans the model-parallel one."""

import math

import pytest
import torch.distributed as dist
from grid import Grid, split_model, whole_model
from oracle import STAGES, Recipe, assert_same, each_mode, loss_of, on_ranks, whole_weights

pytestmark = pytest.mark.usefixtures("transport")


@each_mode(STAGES)
def test_a_tensor_parallel_model_trains_and_clips_like_the_unsplit_one(mode):
    def check():
        grid, recipe = Grid.shared(), Recipe(whole_model, clip=0.05, gas=2)
        engine = recipe.engine(mode, split_model(recipe.model(), grid), mpu=grid)
        assert (engine.dp_world_size, engine.mp_world_size, engine.train_batch_size()) == (2, 2, 4 * 2 * 2)
        recipe.train(engine)
        plain = recipe.plain(world=2).train()
        assert engine.get_global_grad_norm() == pytest.approx(plain.norms[-1], rel=1e-5)
        assert_same(whole_weights(engine), whole_weights(split_model(plain.module, grid)), atol=1e-6)

    on_ranks(check, world=4)


@pytest.mark.parametrize("name", ["up.weight", "last.weight"], ids=["split", "replicated"])
@each_mode(["0", "3"])
def test_a_bad_gradient_in_one_slice_skips_the_step_in_all(mode, name):
    def check():
        grid, recipe = Grid.shared(), Recipe(whole_model)
        engine = recipe.engine(mode, split_model(recipe.model(), grid), mpu=grid)
        before = whole_weights(engine)
        if dist.get_rank() == 3:
            engine.module.get_parameter(name).register_hook(lambda grad: grad * math.inf)
        engine.backward(loss_of(engine(recipe.turn(engine, 0).x)))
        engine.step()
        assert engine.skipped_steps == 1
        assert_same(whole_weights(engine), before)

    on_ranks(check, world=4)


@each_mode(["1", "3 tight"])
def test_engines_on_a_subgroup_and_on_the_world_train_side_by_side(mode):
    def check():
        grid, split, everywhere = Grid.shared(), Recipe(whole_model), Recipe()
        inner = split.engine(mode, split_model(split.model(), grid), mpu=grid)
        outer = everywhere.engine(mode)
        for step in range(3):
            split.train(inner, [step])
            everywhere.train(outer, [step])
        everywhere.compare(outer)
        expected = whole_weights(split_model(split.plain(world=2).train().module, grid))
        assert_same(whole_weights(inner), expected, atol=1e-6)

    on_ranks(check, world=4)
