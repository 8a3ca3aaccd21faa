"""The trial of an unknown optimizer leaves it alone, misses none of its rules, and finds out what it must be given."""

import functools
import itertools

import pytest
import torch
from oracle import Recipe, config_for, labelled, linear, on_ranks
from torch import nn, optim

import deepspeed
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.zero.utils import ZeRORuntimeException


class Counter:
    calls = 0


class OwnsHelpers(optim.SGD):
    def __init__(self, params):
        super().__init__(params, lr=0.5)
        self.warmup = optim.lr_scheduler.LambdaLR(self, lambda step: (step + 1) / 10)
        self.counter = Counter()
        self.numbers = itertools.count(1)
        calls = []
        self.count_calls = lambda: calls.append(None) or len(calls)

    def step(self):
        self.counter.calls += 1
        self.param_groups[0]["lr"] *= 3 / (self.counter.calls + next(self.numbers) + self.count_calls())
        super().step()
        self.warmup.step()


class KnowsIds(optim.SGD):
    def __init__(self, params):
        super().__init__(params, lr=0.1)
        self.decayed = frozenset(map(id, params[::2]))
        self.factors = {id(param): 0.9 - index / 100 for index, param in enumerate(params)}

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            if id(param) in self.decayed:
                param.mul_(self.factors[id(param)])
        super().step()


class ByRule(optim.Optimizer):
    """It never asks whether there is a gradient, unless it is to fill one in, as the reference Muon does."""

    def __init__(self, params, rule="plain"):
        super().__init__(params, {"lr": 0.1, "rule": rule})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if group["rule"] == "fills" and param.grad is None:
                    param.grad = torch.zeros_like(param)
                factor = 0.1
                if group["rule"] == "total":
                    factor /= sum(each.grad.norm() for each in group["params"])
                elif group["rule"] != "plain":
                    factor *= 1 / len(param) / param.grad.norm()
                param -= factor * param.grad


def by_string(params):
    return ByRule([{"params": [*params[:4], params[5]]}, {"params": [params[4]], "rule": "normalized"}])


def test_unusual_optimizers_match_plain_torch():
    variants = [
        (OwnsHelpers, "1"),
        (KnowsIds, "2"),
        (by_string, "2"),
        (ByRule, "3"),
        (functools.partial(ByRule, rule="fills"), "3 tight"),
    ]

    def check():
        for make, mode in variants:
            with labelled(make):
                Recipe(optimizer=make).check(mode)

    on_ranks(check)


def test_a_late_group_that_needs_whole_tensors_is_refused():
    def add(module, optimizer, step):
        optimizer.add_param_group({"params": [module[0].weight], "rule": "normalized"})

    def check():
        recipe = Recipe(optimizer=ByRule, trained=lambda module: list(module[2:].parameters()), before_step=add)
        with pytest.raises(ZeRORuntimeException, match="ByRule.*added after initialize"):
            recipe.check("2")

    on_ranks(check)


def test_a_sum_over_all_parameters_is_refused_in_a_pipeline_at_stage_0():
    def check():
        module = PipelineModule([linear(), linear()], num_stages=2, loss_fn=nn.MSELoss(), partition_method="uniform")
        with pytest.raises(ZeRORuntimeException, match="ByRule computes a sum over all parameters.*pipelines"):
            deepspeed.initialize(model=module, optimizer=ByRule(module.parameters(), "total"), config=config_for("0"))

    on_ranks(check)
