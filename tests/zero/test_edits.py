"""An edit to the weights survives the next step, or raises."""

import pytest
import torch
import torch.distributed as dist
from oracle import (
    STAGES,
    WIDTH,
    Net,
    Recipe,
    each_mode,
    linear,
    mlp,
    noise,
    on_ranks,
    whole_weights,
)
from torch import nn

from deepspeed.zero import GatheredParameters

pytestmark = pytest.mark.usefixtures("transport")


def new_state():
    shapes = {name: value.shape for name, value in mlp().state_dict().items()}
    return {name: 0.3 * noise(*shape, seed=index) for index, (name, shape) in enumerate(shapes.items())}


def is_wrapped(module):
    return any(vars(param) for param in module.parameters())


def load(module):
    module.load_state_dict(new_state())


@torch.no_grad()
def in_place(module):
    module[0].weight.mul_(0.5)
    module[2].weight[1] = 0.25
    module[4].bias.clamp_(-0.125, 0.125)


def through_data(module):
    module[0].weight.data.mul_(0.5).add_(0.125)
    module[2].weight.data[:, 1].zero_()
    module[4].weight.data = module[4].weight.data.flip(0)


def gathered_alike(module):
    with GatheredParameters(module.parameters()):
        through_data(module)


def gathered_on_one_rank(module):
    with GatheredParameters(module.parameters(), modifier_rank=1):
        if dist.get_rank() == 1 or not is_wrapped(module):
            load(module)
            through_data(module)


def reinitialise(module):
    torch.manual_seed(1)
    nn.init.kaiming_normal_(module[0].weight)
    nn.init.xavier_uniform_(module[2].weight)
    nn.init.zeros_(module[2].bias)


def at_step_1(edit):
    return lambda module, optimizer, step: edit(module) if step == 1 else None


@pytest.mark.parametrize("edit", [load, in_place, through_data, gathered_alike, gathered_on_one_rank, reinitialise])
@each_mode()
def test_an_edit_between_steps_lasts(mode, edit):
    offload = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    fused = {"optimizer": {"type": "AdamW", "params": {"lr": 0.004, "eps": 0.01, "weight_decay": 0.01}}}
    adam = lambda params: torch.optim.AdamW(params, 0.004, eps=0.01)

    def check():
        recipe = Recipe(before_step=at_step_1(edit))
        recipe.check(mode)
        if mode in STAGES:
            halves = recipe.but(dtype=torch.bfloat16, tolerance=0.01)
            halves.check(mode)
            halves.but(optimizer=adam, config=fused, zero=offload).check(mode)

    on_ranks(check)


@each_mode()
def test_an_edit_between_backward_and_step_lasts(mode):
    def check():
        recipe = Recipe(steps=1)
        engine, plain = recipe.engine(mode), recipe.plain()
        recipe.micro(engine, engine.backward, recipe.turn(engine, 0))
        for rank in range(2):
            recipe.micro(plain.module, plain.backward, recipe.turn(engine, 0)._replace(rank=rank))
        for trainer in (engine, plain):
            in_place(trainer.module)
            trainer.step()
        recipe.compare(engine, plain)

    on_ranks(check)


@each_mode()
def test_an_edit_that_the_model_makes_in_its_forward_lasts(mode):
    class Clamped(nn.Linear):
        def forward(self, x):
            self.weight.data.clamp_(-0.2, 0.2)
            with torch.no_grad():
                self.bias.clamp_(-0.1, 0.1)
            return super().forward(x)

    on_ranks(Recipe(lambda: nn.Sequential(linear(), Clamped(WIDTH, WIDTH), linear())).check, mode)


@each_mode()
def test_a_forward_sees_an_edit_although_generation_has_kept_the_old_weights_gathered(mode):
    def check():
        engine, plain, x = Recipe().engine(mode), Recipe().model(), noise(2, WIDTH)
        for edit in (load, in_place, gathered_on_one_rank):
            with torch.no_grad():
                for _ in range(3):
                    engine(x)
                edit(engine.module)
                edit(plain)
                torch.testing.assert_close(engine(x), plain(x))

    on_ranks(check)


@each_mode(STAGES)
def test_one_ranks_edit_of_a_frozen_weight_reaches_the_others(mode):
    def check():
        engine = Recipe(lambda: nn.Sequential(linear(), mlp().requires_grad_(False))).engine(mode)
        params = list(engine.parameters())
        with GatheredParameters(params[:: -1 if dist.get_rank() else 1], modifier_rank=0):  # As from a set.
            for index, param in enumerate(params if dist.get_rank() == 0 else ()):
                param.data.fill_(index)
        assert [value.unique().tolist() for value in whole_weights(engine).values()] == [[i] for i in range(8)]

    on_ranks(check)


@pytest.mark.parametrize("value", [lambda rank: rank, lambda rank: None if rank else 1], ids=["differently", "alone"])
@each_mode(["3", "3 tight"])
def test_edits_that_differ_between_ranks_raise_and_name_the_remedy(mode, value):
    def check():
        engine = Recipe().engine(mode)
        weight, mine = engine.module[0].weight, value(dist.get_rank())
        with pytest.raises(RuntimeError, match=r"0\.weight .*modifier_rank=0"), GatheredParameters(weight):
            if mine is not None:
                weight.data.fill_(mine)
        Recipe().compare(Recipe().train(engine))

    on_ranks(check)


@each_mode(["1", "2", "3", "3 mixed"])
def test_loading_on_one_rank_only_raises(mode):
    def check():
        engine = Recipe().engine(mode)
        if dist.get_rank() == 0:
            load(engine.module)
        with pytest.raises(RuntimeError, match=r"load_state_dict\(\) .* only on rank\(s\) \[0\]"):
            Recipe().train(engine)

    on_ranks(check)


@each_mode(["2", "3"])
def test_load_state_dict_reports_missing_and_misshapen_keys(mode):
    def check():
        module, state = Recipe().engine(mode).module, new_state()
        assert module.load_state_dict({"0.weight": state["0.weight"]}, strict=False).missing_keys == list(state)[1:]
        with pytest.raises(RuntimeError, match="size mismatch for 2.weight"):
            module.load_state_dict({**state, "2.weight": state["2.weight"].t()})

    on_ranks(check)


@pytest.mark.parametrize("gathered", [True, False])
@each_mode()
def test_weights_that_are_swapped_out_for_an_evaluation_come_back_or_the_swap_raises(mode, gathered):
    def swap(module, values):
        with GatheredParameters(module.parameters(), modifier_rank=0, enabled=gathered):
            old = [param.data for param in module.parameters()]
            for param, value in zip(module.parameters(), values, strict=True):
                param.data = value
        return old

    def check():
        recipe = Recipe()
        engine = recipe.train(recipe.engine(mode), [0])
        try:
            trained = swap(engine.module, new_state().values())
            with torch.no_grad():
                engine(noise(2, WIDTH))
            swap(engine.module, trained)
        except RuntimeError as error:
            assert "0.weight" in str(error) or "0.bias" in str(error)
        else:
            recipe.compare(recipe.train(engine, [1, 2]))

    on_ranks(check)


@each_mode()
def test_moves_that_change_nothing_are_harmless(mode):
    def check():
        build = lambda: Net(lambda self, x: self.conv(x.view(1, 2, 3, 4)), conv=nn.Conv2d(2, 3, 2))
        move = lambda module, *_: module.float().to(noise(1).device).to(memory_format=torch.channels_last)
        Recipe(build, before_step=move).check(mode)

    on_ranks(check)


@each_mode(["0", "1", "2"])
def test_training_goes_on_after_a_round_trip_through_another_dtype(mode):
    def check():
        recipe = Recipe(before_step=at_step_1(lambda module: module.double().float()), steps=6)
        recipe.check(mode)

    on_ranks(check)
