"""A resume goes on with all of an optimizer's state: that of optimizers inside it, and that of frozen parameters."""

import collections

import pytest
import torch
import torch.distributed as dist
from oracle import Recipe, labelled, logged, mlp, on_ranks
from torch import optim

from deepspeed.checkpoint import CheckpointError


def adamw(params):
    return optim.AdamW(params, lr=0.02, eps=0.01)


class Lookahead(optim.Optimizer):
    """It shares the inner optimizer's groups, has a `state` of its own, and nests the inner state dict."""

    def __init__(self, params, make=adamw):
        self.base = make(params)
        self.param_groups = self.base.param_groups
        self.defaults = self.base.defaults
        self.state = collections.defaultdict(dict)
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.base.step()
        self.count += 1
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                slow = self.state[param].setdefault("slow", param.clone())
                if self.count % 3 == 0:
                    param.copy_(slow.lerp_(param, 0.5))

    def zero_grad(self, set_to_none=True):
        self.base.zero_grad()

    def state_dict(self):
        return {"wrapped": {"base": self.base.state_dict(), "count": self.count}}

    def load_state_dict(self, state):
        self.base.load_state_dict(state["wrapped"]["base"])
        self.param_groups = self.base.param_groups
        self.count = state["wrapped"]["count"]


class Chain(optim.Optimizer):
    """Adagrad makes its state in its constructor."""

    def __init__(self, params):
        self.links = [optim.Adagrad(params[::2], lr=0.05, initial_accumulator_value=0.1), adamw(params[1::2])]
        super().__init__([group for link in self.links for group in link.param_groups], {})

    def step(self):
        for link in self.links:
            link.step()

    def state_dict(self):
        return {"links": [link.state_dict() for link in self.links]}

    def load_state_dict(self, state):
        for link, saved in zip(self.links, state["links"], strict=True):
            link.load_state_dict(saved)


def around_adafactor(params):
    return Lookahead(params, lambda params: optim.Adafactor(params, lr=0.05))


def test_inner_state_resumes_at_another_stage_and_size(tmp_path):
    nvme = {"offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path)}}
    variants = [
        (Recipe(optimizer=Lookahead), "0", "3 tight"),
        (Recipe(optimizer=Lookahead, zero=nvme), "2", "1"),
        (Recipe(optimizer=Chain), "3", "2"),
        (Recipe(optimizer=around_adafactor), "1", "3"),
    ]

    def save():
        for index, (recipe, mode, _) in enumerate(variants):
            with logged() as messages:
                recipe.train(recipe.engine(mode), [0, 1]).save_checkpoint(tmp_path / str(index))
            assert not any("not saved" in message for message in messages)

    def resume():
        for index, (recipe, _, mode) in enumerate(variants):
            with labelled(index):
                engine = recipe.engine(mode)
                engine.load_checkpoint(tmp_path / str(index))
                plain = recipe.plain(3).train([0, 1])
                plain.world = 2
                recipe.compare(recipe.train(engine, [2, 3]), plain.train([2, 3]))

    on_ranks(save, world=3)
    on_ranks(resume)


def test_inner_state_that_cannot_be_restored_is_named(tmp_path):
    def check():
        for name, make in ("wrapped", Lookahead), ("plain", adamw):
            recipe = Recipe(optimizer=make, steps=1)
            recipe.train(recipe.engine("2")).save_checkpoint(tmp_path / name)
        with pytest.raises(CheckpointError, match="inner AdamW as `base`"):
            Recipe(optimizer=Chain).engine("2").load_checkpoint(tmp_path / "wrapped")
        with logged() as messages:
            Recipe(optimizer=Lookahead).engine("2").load_checkpoint(tmp_path / "plain")
        assert dist.get_rank() or any("start afresh: Lookahead.base" in message for message in messages)

    on_ranks(check)


def test_a_layer_that_is_frozen_at_the_load_keeps_its_moments(tmp_path):
    def build():
        module = mlp()
        module[0].requires_grad_(False)
        return module

    def unfreeze(module, optimizer, step):
        module[0].requires_grad_(step >= 1)

    def check():
        for mode, dtype in ("0", torch.float32), ("2", torch.bfloat16), ("3 tight", torch.float32):
            recipe = Recipe(build, optimizer=adamw, before_step=unfreeze, steps=5, dtype=dtype)
            recipe.train(recipe.engine(mode), range(3)).save_checkpoint(tmp_path)
            engine = recipe.engine(mode)
            engine.load_checkpoint(tmp_path)
            assert not engine.module[0].weight.requires_grad
            recipe.compare(recipe.train(engine, [3, 4]))

    on_ranks(check)
