"""A model built under `zero.Init` is sharded, and has the values that it would have had outside the block."""

import copy
import importlib
import sys

import pytest
import torch
import torch.distributed as dist
from oracle import (
    STAGES,
    WIDTH,
    Net,
    Recipe,
    assert_same,
    config_for,
    device,
    each_mode,
    linear,
    mlp,
    noise,
    on_ranks,
    whole_weights,
)
from ranks import run_ranks
from torch import nn

from deepspeed import zero
from deepspeed._comm.host import RanksOutOfStep

pytestmark = pytest.mark.usefixtures("transport")


def parent_initialises():
    def initialise(module):
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            module.bias.data.fill_(0.25)

    return mlp().apply(initialise)


def parent_edits_in_every_way():
    model = mlp()
    nn.init.orthogonal_(model[0].weight)
    nn.init.trunc_normal_(model[2].weight.data, std=model[2].weight.shape[1] ** -0.5)
    nn.init.kaiming_normal_(model[4].weight)
    model[2].weight.data[1].zero_()
    model[0].bias.data = model[4].bias.data * 2
    with torch.no_grad():
        model[4].weight[:, 0] = 1
        model[2].bias /= model[2].bias.norm()
    return model


def tied():
    model = nn.Sequential(linear(), nn.Tanh(), linear())
    model[2].weight = model[0].weight
    return model


def made_from_another():
    model = nn.Sequential(linear(), linear(), linear())
    model[2].weight = nn.Parameter(model[0].weight.detach().clone())
    return model


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0), 2, enable_nested_tensor=False)


MODELS = {
    "plain": mlp,
    "parent initialises": parent_initialises,
    "parent edits": parent_edits_in_every_way,
    "tied": tied,
    "made from another": made_from_another,
    "deep copies": lambda: nn.Sequential(*map(copy.deepcopy, [mlp()] * 2)),
    "encoder": encoder,
    "weight norm": lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(linear()), linear()),
    "lstm": lambda: Net(lambda self, x: self.cell(x)[0], cell=nn.LSTM(WIDTH, WIDTH, 2)),
    "cast": lambda: Net(lambda self, x: self.body(x.double()), body=mlp().double()),
    "list": lambda: Net(lambda self, x: x @ self.p[0] + self.p[1], p=nn.ParameterList([noise(6, 6), noise(6)])),
}


@pytest.mark.parametrize("name", MODELS)
@each_mode(["3 mixed"])
def test_values_and_training_are_those_outside_the_block(mode, name):
    def check():
        recipe = Recipe(MODELS[name])
        with zero.Init():
            module = recipe.model()
        assert all(param.numel() == 0 for param in module.parameters())
        assert_same(whole_weights(module), whole_weights(recipe.model()))
        recipe.compare(recipe.train(recipe.engine(mode, module)))

    on_ranks(check, world=3)


@each_mode(STAGES)
def test_the_model_can_go_to_an_engine_of_any_stage(mode):
    def check():
        with zero.Init():
            module = Recipe().model()
        Recipe().compare(Recipe().train(Recipe().engine(mode, module)))

    on_ranks(check)


def test_ranks_that_are_seeded_differently_end_with_the_first_ranks_values():
    def main():
        torch.manual_seed(dist.get_rank())
        with zero.Init():
            module = parent_edits_in_every_way()
        assert_same(whole_weights(module), whole_weights(Recipe(parent_edits_in_every_way).model()))

    run_ranks(main, world=3)


def test_what_clients_read_of_a_sharded_parameter():
    def main():
        with zero.Init():
            module = Recipe().model()
        weight = module[2].weight
        assert isinstance(weight, nn.Parameter) and weight.requires_grad and weight.shape == (0,)
        assert (weight.ds_numel, weight.ds_shape, weight.partition_numel()) == (42, (7, 6), 21)
        assert weight.ds_status is zero.ZeroParamStatus.NOT_AVAILABLE
        assert_same(weight.ds_tensor, Recipe().model()[2].weight.flatten().chunk(2)[dist.get_rank()])
        other = zero.Init()(mlp)()
        assert len({param.ds_id for param in [*module.parameters(), *other.parameters()]}) == 12

    run_ranks(main)


def test_parameters_take_the_configs_dtype_and_nothing_else_does():
    def main():
        for arguments in ({"config_dict_or_path": config_for("3", torch.bfloat16)}, {"dtype": torch.bfloat16}):
            with zero.Init(**arguments):
                module = Recipe().model()
                assert torch.arange(3.0).dtype == torch.float32
            assert_same(whole_weights(module), whole_weights(Recipe().model().bfloat16()))

    run_ranks(main)


def test_blocks_nest_and_an_existing_module_can_be_sharded():
    def main():
        torch.manual_seed(0)
        with zero.Init():
            first = linear()
            with zero.Init():
                second = nn.Linear(WIDTH, 7)
            with zero.Init(enabled=False):
                third = nn.Linear(7, WIDTH)
        nested, existing = nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), third), Recipe().model()
        zero.Init(module=existing)
        for module in (nested, existing):
            assert all(param.numel() == 0 for param in module.parameters())
            assert_same(whole_weights(module), whole_weights(Recipe().model()))

    run_ranks(main)


def test_a_class_that_is_imported_inside_the_block_is_sharded_there_and_plain_afterwards(tmp_path):
    (tmp_path / "late_layer.py").write_text("from torch import nn, ones\nclass Late(nn.Linear): pass\n")

    def main():
        sys.path.insert(0, str(tmp_path))
        with zero.Init(dtype=torch.bfloat16):
            late = importlib.import_module("late_layer")
            inside = late.Late(3, 3)
        assert inside.weight.numel() == 0
        assert late.Late(3, 3).weight.numel() == 9 and late.ones is torch.ones

    run_ranks(main)


def test_an_exception_leaves_nothing_behind():
    def main():
        with pytest.raises(ZeroDivisionError), zero.Init(), zero.Init(dtype=torch.float16):
            mlp(), 1 / 0
        weight = linear().weight
        assert type(weight) is nn.Parameter and not vars(weight) and weight.device.type == "cpu"
        Recipe(under_init=True).check("3 tight")

    run_ranks(main)


def test_it_starts_a_process_group_only_if_none_is_running():
    def main():
        running = dist.group.WORLD
        with zero.Init():
            module = mlp()
        assert running in (None, dist.group.WORLD) and dist.get_world_size() == 2
        return module[0].weight.ds_tensor.numel()

    assert run_ranks(main, start=False) == run_ranks(main) == [18, 18]


def test_a_sharded_model_computes_without_an_engine():
    def main():
        with zero.Init():
            module = Recipe().model()
        x = noise(4, WIDTH, seed=dist.get_rank())
        with torch.no_grad():
            assert_same(module(x), Recipe().model()(x), atol=1e-6)
        assert module[0].weight.numel() == 0

    run_ranks(main)


def test_ranks_that_build_different_models_are_told_so():
    def main():
        with (
            pytest.raises(RanksOutOfStep, match=r"Linear.weight is \(3, 2\) .* rank 0, \(4, 2\) .* rank 1"),
            zero.Init(),
        ):
            nn.Linear(2, 3 + dist.get_rank(), bias=False)

    run_ranks(main, timeout=20)


def test_skipped_weights_are_an_error_until_they_are_filled():
    def main():
        recipe = Recipe()
        with zero.Init(skip_init=True):
            module = mlp()
        with pytest.raises(RuntimeError, match="never loaded"):
            module(torch.ones(WIDTH, device=device()))
        module.load_state_dict(recipe.model().state_dict())
        recipe.compare(recipe.train(recipe.engine("3", module)))

    run_ranks(main)


def test_unsupported_arguments_are_refused_by_name():
    with pytest.raises(NotImplementedError, match="param_swapper"):
        zero.Init(param_swapper=object())
