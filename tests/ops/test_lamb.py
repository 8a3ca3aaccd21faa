"""FusedLamb against its formulas in fp64, alone and in engines."""

import copy
import functools
import math

import pytest
import torch
from ops.whole_kit import check_resuming, check_tensor_parallel, check_variant, each_variant, recipe_for
from oracle import Recipe, assert_same, each_mode, noise, on_ranks
from ranks import run_ranks

from deepspeed._comm.grid import Grid
from deepspeed.ops.lamb import FusedLamb
from deepspeed.runtime.zero.utils import ZeRORuntimeException


class Lamb(torch.optim.Optimizer):
    def __init__(self, params, **options):
        adam = dict(lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, bias_correction=True)
        super().__init__(params, {**adam, "eps_inside_sqrt": False, "min_coeff": 0.01, "max_coeff": 10.0, **options})

    @torch.no_grad()
    def step(self):
        self.trusts = []
        for group, p in ((g, p) for g in self.param_groups for p in g["params"] if p.grad is not None):
            (b1, b2), eps, grad, state = group["betas"], group["eps"], p.grad.double(), self.state[p]
            t = state["t"] = state.get("t", 0) + 1
            m = state["m"] = b1 * state.get("m", 0) + (1 - b1) * grad
            v = state["v"] = b2 * state.get("v", 0) + (1 - b2) * grad**2
            update = m / ((v + eps).sqrt() if group["eps_inside_sqrt"] else v.sqrt() + eps) + group["weight_decay"] * p
            a, b = float(p.double().norm()), float(update.norm())
            self.trusts.append(min(max(a / b, group["min_coeff"]), group["max_coeff"]) if a and b else 1.0)
            correction = math.sqrt(1 - b2**t) / (1 - b1**t) if group["bias_correction"] else 1
            p -= group["lr"] * correction * self.trusts[-1] * update


def twins(dtype=torch.float32):
    """Among them a trust at either bound, zero weights, and a parameter that is a batch of its own."""
    values = [noise(5, 3), 1e-4 * noise(4), 1e3 * noise(2, 2), 0 * noise(3), noise(), noise(0), noise(300_000)]
    return [[torch.nn.Parameter(value.to(dtype, copy=True)) for value in values] for _ in range(2)]


def give_gradients(step, *lists):
    for params in lists:
        for index, param in enumerate(params):
            param.grad = None if index == step else noise(*param.shape, seed=10 * step + index + 1).to(param.dtype)


def test_it_follows_the_formulas():
    def main():
        others = dict(lr=0.1, betas=(0.5, 0.7), eps=0.1, weight_decay=0.2, min_coeff=0.3, max_coeff=2.0)
        for options in ({}, others, {**others, "bias_correction": False, "eps_inside_sqrt": True}):
            ours, theirs = twins()
            optimizer, oracle = FusedLamb(ours, **options), Lamb(theirs, **options)
            assert optimizer.get_lamb_coeffs() == []
            for step in range(3):
                give_gradients(step, ours, theirs)
                assert optimizer.step(lambda: 7) == 7
                oracle.step()
                assert_same(optimizer.get_lamb_coeffs(), oracle.trusts, rtol=1e-5)
                optimizer.load_state_dict(copy.deepcopy(optimizer).state_dict())
            assert_same(ours, theirs, atol=1e-6, rtol=1e-5)

    run_ranks(main, world=1)


def test_step_takes_scaled_gradients_clips_them_and_writes_copies():
    def main():
        ours, theirs = twins()
        give_gradients(-1, theirs)
        grads, outputs = [80 * param.grad for param in theirs], [param.detach().bfloat16() for param in ours]
        optimizer = FusedLamb(ours, lr=0.1, eps=1, max_grad_norm=0.5)
        optimizer.step(grads=iter(grads), output_params=[outputs], scale=8, grad_norms=[40.0])
        Lamb(theirs, lr=0.1, eps=1).step()
        assert_same(ours, theirs, atol=1e-6, rtol=1e-5)
        assert_same(outputs, [param.detach().bfloat16() for param in ours])

        ours, theirs = twins(torch.bfloat16)
        give_gradients(-1, ours, theirs)
        FusedLamb(ours, lr=0.1).step()
        Lamb(theirs, lr=0.1).step()
        assert_same(ours, theirs, atol=2e-3, rtol=0.01)

    run_ranks(main, world=1)


def test_bad_input_is_refused_before_anything_changes():
    dense, sparse = (torch.nn.Parameter(torch.ones(2)) for _ in range(2))
    for key, value in {"amsgrad": True, "lr": "auto", "betas": (0.9, 1), "eps": -1, "max_coeff": None}.items():
        with pytest.raises(ValueError, match=key):
            FusedLamb([dense], **{key: value})
    dense.grad, sparse.grad = torch.ones(2), torch.ones(2).to_sparse()
    optimizer = FusedLamb([dense, sparse])
    with pytest.raises(TypeError, match="sparse"):
        optimizer.step()
    with pytest.raises(ValueError, match="an entry for each parameter"):
        optimizer.step(grads=[dense.grad])
    with pytest.raises(ValueError, match="gradient_clipping"):
        FusedLamb([dense], max_grad_norm=1).step()
    assert dense.eq(1).all() and not optimizer.state[dense]["exp_avg"].any()


OPTIONS = {"lr": 0.05, "eps": 0.01, "weight_decay": 0.1}
CONFIG = {"optimizer": {"type": "Lamb", "params": OPTIONS}}
RECIPE = recipe_for(optimizer=functools.partial(Lamb, **OPTIONS), config=CONFIG)


@each_variant
def test_every_stage_gives_the_result_of_one_rank(variant, late_copies, tmp_path):
    check_variant(variant, late_copies, RECIPE, RECIPE, tmp_path)


@each_mode(["2", "3 tight"])
def test_every_rank_reports_all_trusts_in_its_own_order(mode, transport):
    def check():
        order = 1 if torch.distributed.get_rank() else -1
        recipe = RECIPE.but(trained=lambda module: list(module.parameters())[::order], config={})
        plain = recipe.plain().train()
        engine = recipe.train(recipe.but(optimizer=functools.partial(FusedLamb, **OPTIONS)).engine(mode))
        recipe.compare(engine, plain)
        assert_same(engine.basic_optimizer.get_lamb_coeffs(), plain.optimizer.trusts, rtol=1e-4)

    on_ranks(check, world=3)


@each_mode(["0", "2"])
def test_a_checkpoint_resumes_at_another_stage_and_size(mode, tmp_path):
    check_resuming(RECIPE, mode, tmp_path)


@each_mode(["2"])
def test_tensor_parallelism_gives_the_result_of_one_rank(mode):
    check_tensor_parallel(RECIPE, mode)


@each_mode(["1"])
def test_parameters_that_the_program_has_split_itself_are_refused(mode):
    def check():
        recipe = Recipe(config=CONFIG)
        module = recipe.model()
        module[0].weight.tensor_model_parallel = True
        with pytest.raises(ZeRORuntimeException, match="FusedLamb.*0.weight"):
            recipe.engine(mode, module, mpu=Grid.splitting_model(torch.distributed.group.WORLD))

    on_ranks(check)
