"""The engine touches only what it was given, and refuses by name what it would get wrong."""

import copy

import pytest
import torch
import torch.distributed as dist
from oracle import STAGES, WIDTH, Net, Recipe, assert_same, each_mode, linear, noise, on_ranks, one_pass, whole_weights
from ranks import run_ranks
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from deepspeed.zero import GatheredParameters


@each_mode(STAGES)
def test_a_frozen_module_that_is_attached_later_keeps_its_precision(mode):
    def check():
        recipe = Recipe(lambda: Net(lambda self, x: self.body(x), body=linear()), dtype=torch.bfloat16)
        engine, average = recipe.engine(mode), recipe.model().requires_grad_(False)
        engine.module.average = copy.deepcopy(average)
        recipe.train(engine)
        assert_same(whole_weights(engine.module.average), whole_weights(average))
        with GatheredParameters(engine.module.average.parameters(), modifier_rank=1):
            engine.module.average.body.bias.fill_(dist.get_rank())
        assert whole_weights(engine.module.average)["body.bias"].tolist() == [1] * WIDTH

    on_ranks(check)


@each_mode(["0", "2"])
def test_so_does_one_into_which_a_trained_weight_was_copied(mode):
    def check():
        recipe = Recipe(lambda: Net(lambda self, x: self.body(x), body=linear()), dtype=torch.bfloat16)
        engine, average = recipe.engine(mode), recipe.model().body.requires_grad_(False)
        average.weight.copy_(engine.module.body.weight)  # Outside `no_grad`, this makes it require a gradient.
        engine.module.average = average
        recipe.train(engine)
        assert average.weight.dtype is torch.float32

    on_ranks(check)


@each_mode(["0", "1", "2"])
def test_one_ranks_forward_may_make_a_frozen_table(mode):
    def forward(self, x, turn):
        if turn.rank == 1:
            self.table = nn.Parameter(torch.ones(WIDTH + turn.step, device=x.device), requires_grad=False)
        return self.body(x)

    def check():
        recipe = Recipe(
            lambda: Net(forward, body=linear()), lambda net, backward, turn: backward(net(turn.x, turn).sum())
        )
        found, expected = recipe.train(recipe.engine(mode)).module, recipe.plain().train().module
        assert_same(whole_weights(found.body), whole_weights(expected.body), atol=1e-5)

    on_ranks(check)


def test_only_a_norm_layers_statistics_follow_the_weights():
    def check():
        module = Net(lambda self, x: self.norm(x), norm=nn.BatchNorm1d(WIDTH), weight=nn.Parameter(torch.ones(2)))
        module.register_buffer("running_var", torch.ones(()))
        Recipe(dtype=torch.bfloat16).engine("2", module)
        assert (module.running_var.dtype, module.norm.running_var.dtype) == (torch.float32, torch.bfloat16)

    run_ranks(check, world=1)


@each_mode(STAGES)
def test_a_trained_weight_that_wraps_other_tensors_is_refused_by_its_class(mode):
    def check():
        module = linear()
        module.weight = nn.Parameter(TwoTensor(noise(WIDTH, WIDTH), noise(WIDTH, WIDTH)))
        with pytest.raises(ValueError, match="weight is a TwoTensor"):
            Recipe().engine(mode, module)

    on_ranks(check, world=1)


@each_mode(STAGES)
def test_a_layer_that_is_added_before_an_evaluation_in_inference_mode_trains(mode):
    def add_a_layer(module, optimizer, step):
        if step == 1:
            torch.manual_seed(1)
            module.append(linear().to(module[0].weight.device, torch.bfloat16))
            optimizer.add_param_group({"params": list(module[-1].parameters())})

    def micro(net, backward, turn):
        with torch.inference_mode():
            net(turn.x)
        one_pass(net, backward, turn)

    on_ranks(Recipe(micro=micro, before_step=add_a_layer, dtype=torch.bfloat16).check, mode)
