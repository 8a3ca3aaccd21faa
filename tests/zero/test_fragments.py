"""The `safe_get_*` and `safe_set_*` functions."""

import functools

import pytest
import torch
import torch.distributed as dist
from oracle import (
    STAGES,
    Recipe,
    Turn,
    assert_same,
    each_mode,
    linear,
    mlp,
    noise,
    on_ranks,
    one_pass,
    whole_weights,
)
from torch import nn

from deepspeed import utils

pytestmark = pytest.mark.usefixtures("transport")
ADAM = Recipe(optimizer=functools.partial(torch.optim.AdamW, lr=0.02), tolerance=1e-3)


def after_backward(recipe, mode):
    """An engine and the oracle, one step in and with the next gradient computed."""
    engine, plain = recipe.train(recipe.engine(mode), [0]), recipe.plain().train([0])
    one_pass(engine, engine.backward, recipe.turn(engine, 1))
    for rank in range(plain.world):
        one_pass(plain.module, plain.backward, Turn(1, 0, rank, recipe.dtype))
    return engine, plain, list(zip(engine.parameters(), plain.module.parameters(), strict=True))


@each_mode([*STAGES, "3 mixed"])
def test_full_values_are_the_oracles(mode):
    def check():
        for recipe, atol in ((ADAM, 1e-6), (ADAM.but(gas=2), 1e-6), (ADAM.but(dtype=torch.float16), 1e-3)):
            _, plain, pairs = after_backward(recipe, mode)
            for param, twin in pairs:
                master = plain.masters.get(twin, twin)
                assert_same(utils.safe_get_full_fp32_param(param), master.detach(), atol)
                assert_same(utils.safe_get_full_grad(param), twin.grad.float(), atol)
                moment = utils.safe_get_full_optimizer_state(param, "exp_avg")
                assert_same(moment, plain.optimizer.state[master]["exp_avg"], atol)

    on_ranks(check, world=3)


@each_mode(["1", "3", "3 mixed"])
def test_local_values_are_consecutive_ranges_of_the_full_ones(mode):
    def check():
        engine, _, _ = after_backward(ADAM.but(dtype=torch.bfloat16), mode)
        for param in engine.parameters():
            for kind, arguments in (("fp32_param", ()), ("grad", ()), ("optimizer_state", ("exp_avg_sq",))):
                parts = [None] * 3
                dist.all_gather_object(parts, getattr(utils, f"safe_get_local_{kind}")(param, *arguments).cpu())
                assert_same(torch.cat(parts), getattr(utils, f"safe_get_full_{kind}")(param, *arguments).flatten())

    on_ranks(check, world=3)


@each_mode([*STAGES, "3 mixed"])
def test_the_next_step_uses_what_was_set(mode):
    def check():
        for recipe in (ADAM, ADAM.but(dtype=torch.float16, tolerance=0.01)):
            engine, plain, pairs = after_backward(recipe, mode)
            for param, twin in pairs:
                master = plain.masters.get(twin, twin)
                weight, grad, moment = (0.3 * noise(*twin.shape, seed=seed) for seed in range(3))
                utils.safe_set_full_fp32_param(param, weight)
                utils.safe_set_full_grad(param, grad)
                utils.safe_set_full_optimizer_state(param, moment, "exp_avg")
                assert_same(utils.safe_get_full_fp32_param(param), weight)
                for target, value in ((master.data, weight), (twin.data, weight), (twin.grad, grad)):
                    target.copy_(value)
                plain.optimizer.state[master]["exp_avg"].copy_(moment)
            assert_same(whole_weights(engine), whole_weights(plain.module))
            engine.step()
            plain.step()
            recipe.compare(engine, plain)

    on_ranks(check)


@each_mode(STAGES)
def test_the_next_step_uses_ranges_that_were_set_and_updated(mode):
    def check():
        engine, plain, pairs = after_backward(ADAM, mode)
        for param, twin in pairs:
            utils.safe_set_local_fp32_param(param, 0.5 * utils.safe_get_local_fp32_param(param))
            utils.safe_set_local_grad(param, 3 * utils.safe_get_local_grad(param))
            moment = utils.safe_get_local_optimizer_state(param, "exp_avg")
            utils.safe_set_local_optimizer_state(param, -moment, "exp_avg")
            twin.data.mul_(0.5)
            twin.grad.mul_(3).add_(0.01)
            plain.optimizer.state[twin]["exp_avg"].neg_()
        utils.safe_update_full_grad_vectorized(list(engine.parameters()), lambda grad, param: grad + 0.01)
        engine.step()
        plain.step()
        ADAM.compare(engine, plain)

    on_ranks(check)


@each_mode(STAGES)
def test_what_does_not_exist_reads_as_none_and_cannot_be_set(mode):
    def check():
        engine = ADAM.but(build=lambda: nn.Sequential(linear().requires_grad_(False), mlp())).engine(mode)
        frozen, weight = engine.module[0].weight, engine.module[1][0].weight
        assert utils.safe_get_full_grad(weight) is None
        assert utils.safe_get_full_optimizer_state(weight, "exp_avg") is None
        with pytest.raises(ValueError, match="1.0.weight has no gradient"):
            utils.safe_set_full_grad(weight, noise(6, 6))
        with pytest.raises(ValueError, match="no element-wise state 'exp_avg'"):
            utils.safe_set_full_optimizer_state(weight, noise(6, 6), "exp_avg")
        with pytest.raises(ValueError, match=r"1.0.weight has shape \(6, 6\)"):
            utils.safe_set_full_fp32_param(weight, noise(5))
        one_pass(engine, engine.backward, ADAM.turn(engine, 0))
        assert utils.safe_get_full_grad(frozen) is None
        engine.step()
        assert utils.safe_get_full_grad(weight) is None

    on_ranks(check)
