"""torch's own Adam and AdamW take the one-pass kernel, and nobody can tell."""

import functools
import warnings
from unittest import mock

import pytest
import torch
from oracle import Recipe, assert_same, one_pass
from ranks import run_ranks
from torch import optim

from deepspeed.ops.native import Table, library

pytestmark = pytest.mark.skipif(library() is None, reason="needs the compiled kernels")
OPTIONS = {"lr": 0.02, "eps": 0.01, "weight_decay": 0.1}


def counting_kernels():
    return mock.patch.object(Table, "step", autospec=True, side_effect=Table.step)


class Doubled(optim.AdamW):
    def step(self):
        super().step()
        super().step()


def with_replaced_step(params):
    optimizer = optim.AdamW(params, **OPTIONS)
    once = optimizer.step
    optimizer.step = functools.wraps(once)(lambda: (once(), once()))
    return optimizer


KINDS = {
    "AdamW": (functools.partial(optim.AdamW, **OPTIONS), True),
    "Adam": (functools.partial(optim.Adam, **OPTIONS), True),
    "fused, maximize": (functools.partial(optim.AdamW, fused=True, maximize=True, **OPTIONS), True),
    "amsgrad": (functools.partial(optim.AdamW, amsgrad=True, **OPTIONS), False),
    "a subclass": (functools.partial(Doubled, **OPTIONS), False),
    "a replaced step": (with_replaced_step, False),
}


@pytest.mark.parametrize("mode, dtype", [("0", torch.float32), ("3", torch.bfloat16)])
@pytest.mark.parametrize("kind", KINDS)
def test_only_what_the_kernel_computes_goes_to_it(kind, mode, dtype):
    def main():
        make, in_kernel = KINDS[kind]
        with counting_kernels() as kernels:
            Recipe(optimizer=make, dtype=dtype, clip=0.1).check(mode)
        assert kernels.call_count == (3 if in_kernel else 0)

    run_ranks(main)


def test_state_and_groups_are_what_torch_shows_and_its_edits_count():
    def restart(module, optimizer, step):
        if step == 2:
            for state in optimizer.state.values():
                state["step"].zero_()

    def main():
        recipe = Recipe(optimizer=KINDS["AdamW"][0], before_step=restart)
        found = recipe.train(recipe.engine("0")).optimizer.state_dict()
        expected = recipe.plain().train().optimizer.state_dict()
        assert found["param_groups"] == expected["param_groups"]
        assert_same(found["state"], expected["state"], atol=1e-6)

    run_ranks(main)


def test_hooks_see_the_gradients_and_their_edits_count():
    def hooked(params):
        def halve(optimizer, *_):
            for param in optimizer.param_groups[0]["params"]:
                if param.grad is not None:
                    param.grad.mul_(0.5)

        def clamp(optimizer, *_):
            for param in optimizer.param_groups[0]["params"]:
                param.data.clamp_(-0.25, 0.25)

        optimizer = optim.AdamW(params, **OPTIONS)
        optimizer.register_step_pre_hook(halve)
        optimizer.register_step_post_hook(clamp)
        return optimizer

    def main():
        with counting_kernels() as kernels:
            Recipe(optimizer=hooked, dtype=torch.float16).check("2")
        assert kernels.call_count == 3

    run_ranks(main)


def test_a_scheduler_knows_that_the_optimizer_has_stepped():
    def main():
        recipe = Recipe(optimizer=optim.AdamW)
        engine = recipe.engine("2", lr_scheduler=lambda optimizer: optim.lr_scheduler.StepLR(optimizer, 1))
        one_pass(engine, engine.backward, recipe.turn(engine, 0))
        with counting_kernels() as kernels, warnings.catch_warnings():
            warnings.filterwarnings("error", ".*lr_scheduler.*")
            engine.step()
        assert kernels.call_count == 1

    run_ranks(main, world=1)
