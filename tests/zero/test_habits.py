"""What PyTorch programs do with gradients, optimizers and weights beside the engine."""

import warnings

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
    each_mode,
    labelled,
    linear,
    logged,
    loss_of,
    noise,
    on_ranks,
    one_pass,
    sgd,
    unwrap,
    whole_weights,
)
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, prune

import deepspeed
from deepspeed._comm.host import RanksOutOfStep


def check_habit(mode, habit, recipe):
    """`habit(module, optimizer)` runs between the last backward and the update. What it returns is compared too."""
    engine, plain = recipe.engine(mode), recipe.plain()
    for step in range(recipe.steps):
        for micro in range(recipe.gas):
            for rank in range(plain.world):
                one_pass(plain.module, plain.backward, recipe.turn(engine, step, micro)._replace(rank=rank))
            one_pass(engine, engine.backward, recipe.turn(engine, step, micro))
            if micro + 1 == recipe.gas:
                found, expected = habit(engine.module, engine.optimizer), habit(plain.module, plain.optimizer)
                assert_same(found and found.float(), expected and expected.float(), rtol=0.01)
            engine.step()
        plain.step()
    recipe.compare(engine, plain)


def drop_one(module, optimizer):
    module[2].weight.grad = None
    del module[4].bias.grad


HABITS = {
    "norm": lambda module, optimizer: clip_grad_norm_(module.parameters(), 0.05),
    "largest, of a part": lambda module, optimizer: clip_grad_norm_(module[2].parameters(), 0.01, "inf"),
    "value": lambda module, optimizer: clip_grad_value_(module.parameters(), 0.01),
    "None": drop_one,
    "a part's zero_grad": lambda module, optimizer: module[2].zero_grad(),
    "one that leaves zeros, which still decay": lambda module, optimizer: module[2].zero_grad(set_to_none=False),
}


@each_mode([*STAGES, "3 mixed"])
def test_gradients_are_clipped_and_dropped_as_in_pytorch(mode):
    def check():
        for name, habit in HABITS.items():
            with labelled(name):
                check_habit(mode, habit, Recipe(gas=2, steps=2))
        of_optimizer = lambda module, optimizer: clip_grad_norm_(optimizer.param_groups[0]["params"], 0.05)
        check_habit(mode, of_optimizer, Recipe(steps=2))
        for name in ("norm", "value"):
            with labelled(f"{name}, under a loss scale"):
                check_habit(mode, HABITS[name], Recipe(steps=2, dtype=torch.float16, tolerance=0.1))

    on_ranks(check)


@each_mode(["2", "3"])
def test_clearing_before_every_micro_batch_keeps_the_window_and_ranks_must_drop_alike(mode):
    def micro(net, backward, turn):
        if net is not unwrap(net):
            for param in net.parameters():
                param.grad = None
            nn.ModuleList([net]).zero_grad()
        one_pass(net, backward, turn)

    def check():
        recipe = Recipe(micro=micro, gas=2)
        recipe.compare(recipe.train(recipe.engine(mode)))
        engine = Recipe().engine(mode)
        one_pass(engine, engine.backward, recipe.turn(engine, 0))
        engine.module[2 * dist.get_rank()].zero_grad()
        with pytest.raises(RanksOutOfStep, match="dropped different gradients"):
            engine.step()

    on_ranks(check)


@each_mode(["0", "1", "2", "3"])
def test_a_parameter_outside_the_optimizer_keeps_its_mean_gradient(mode):
    def check():
        recipe = Recipe(gas=2, zero={"param_persistence_threshold": 42})
        module = recipe.model()
        engine = recipe.engine(mode, module, optimizer=sgd(module[:3].parameters()))
        side = sgd(module[4].parameters())
        for step in range(recipe.steps):
            recipe.train(engine, [step])
            engine.optimizer.zero_grad() if mode != "0" else None
            side.step()
            side.zero_grad() if step else engine.zero_grad()
        recipe.compare(engine)

    on_ranks(check)


def test_another_optimizer_on_a_sharded_parameter_says_what_to_do():
    def check():
        engine = Recipe(trained=lambda module: module[:3].parameters()).engine("3")
        Recipe().train(engine, [0])
        with pytest.raises(RuntimeError, match=r"4\.weight .* stage3_param_persistence_threshold to 42"):
            sgd(engine.module[4].parameters()).step()

    on_ranks(check)


@each_mode(["0", "2", "3 tight", "3 mixed"])
def test_two_engines_train_their_own_parts_of_one_module(mode):
    def check():
        recipe = Recipe()
        module, plain = recipe.model(), recipe.plain()
        parts = [slice(0, 1), slice(1, None)]
        engines = [recipe.engine(mode, module, optimizer=sgd(module[part].parameters())) for part in parts]
        optimizers = [sgd(plain.module[part].parameters()) for part in parts]
        for step in range(4):
            engine = engines[step % 2]
            one_pass(engine, engine.backward, recipe.turn(engine, step))
            engine.step()
            module.zero_grad()
            for rank in range(2):
                one_pass(plain.module, plain.backward, recipe.turn(engine, step)._replace(rank=rank))
            optimizers[step % 2].step()
            plain.module.zero_grad()
        recipe.compare(engines[0], plain)
        recipe.engine(mode, module, optimizer=sgd(module[4].parameters()))
        recipe.train(engines[0], [0])
        with pytest.raises(RuntimeError, match="taken over"):
            recipe.train(engines[1], [0])

    on_ranks(check)


@each_mode(["0", "2", "3 mixed"])
def test_either_of_two_engines_loads_the_whole_of_their_module(mode, tmp_path):
    def check():
        recipe = Recipe()
        module = recipe.model()
        parts = [slice(0, 1), slice(1, None)]
        engines = [recipe.engine(mode, module, optimizer=sgd(module[part].parameters())) for part in parts]
        for engine, other in (engines, engines[::-1]):
            engine.save_checkpoint(tmp_path)
            saved = whole_weights(module)
            recipe.train(other, [0])
            engine.load_checkpoint(tmp_path)
            assert_same(whole_weights(module), saved)

    on_ranks(check)


@each_mode(["0", "2", "3"])
def test_convolutions_keep_computing_in_channels_last(mode):
    def build():
        convolutions = nn.Sequential(nn.Conv2d(2, 4, 1), nn.Conv2d(4, 6, 2).requires_grad_(False))
        forward = lambda self, x: self.convolutions(x.view(1, 2, 3, 4)).permute(0, 2, 3, 1).view(-1, 6)
        return Net(forward, convolutions=convolutions).to(memory_format=torch.channels_last)

    def check():
        Recipe(build).check(mode)
        Recipe(build, under_init=True).check(mode)

    on_ranks(check)


@each_mode(["1", "3", "3 tight"])
def test_edits_that_differ_by_rank_raise_and_equal_ones_are_kept(mode):
    def recipe(rows, edit=lambda table: None):
        def forward(self, x, turn):
            edit(self.table)
            return self.out(self.table(torch.tensor(rows(turn), device=x.device)) + x[0])

        micro = lambda net, backward, turn: backward(loss_of(net(turn.x, turn)))
        return Recipe(lambda: Net(forward, table=nn.Embedding(9, WIDTH, max_norm=1.0), out=linear()), micro)

    def check():
        recipe(lambda turn: [turn.step, 8]).check(mode)
        with pytest.raises(RuntimeError, match=r"table\.weight differently on different ranks.*max_norm"):
            recipe(lambda turn: [turn.rank]).check(mode)
        if mode != "1":
            with pytest.raises(RuntimeError, match=r"forward edited table\.weight differently"):
                recipe(lambda turn: [0], lambda table: table.weight.data[3].add_(dist.get_rank())).check(mode)
            engine = Recipe().engine(mode)
            engine.module[0].load_state_dict({"weight": noise(6, 6, seed=dist.get_rank()), "bias": noise(6)})
            with pytest.raises(RuntimeError, match=r"load_state_dict.* 0\.weight differently"):
                engine.step()

    on_ranks(check)


def test_at_stage_0_edits_that_differ_by_rank_are_kept_with_a_warning():
    def train(rows):
        def forward(self, x):
            return self.out(self.table(torch.tensor(rows, device=x.device)) + x[0])

        recipe = Recipe(lambda: Net(forward, table=nn.Embedding(9, WIDTH, max_norm=1.0), out=linear()))
        with logged() as messages:
            engine = recipe.train(recipe.engine("0"))
        return engine, [message for message in messages if "different weights" in message]

    def check():
        rank = dist.get_rank()
        assert train([0, 1])[1] == []
        engine, warned = train([rank])
        assert [message.count("table.weight") for message in warned] == ([] if rank else [1])
        lengths = engine.module.table.weight.norm(dim=1)
        assert lengths[rank] < 1.1 < lengths[1 - rank]

    on_ranks(check)


def product(x: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
    return x @ weights[0].T @ weights[1].T


def test_functions_that_never_ask_a_tensors_class_get_a_childs_values():
    def with_slope(self, x):
        return self.b(x) + torch.func.grad(lambda x: self.b(self.a(x).tanh()).square().sum())(x)

    def check():
        warnings.simplefilter("ignore")
        scripted = torch.jit.script(product)
        forwards = {
            "scripted": lambda self, x: scripted(x, [self.a.weight, self.b.weight]),
            "torch.tensor": lambda self, x: self.b(x @ torch.tensor(self.a.weight)),
            "torch.asarray": lambda self, x: self.b(x @ torch.asarray(self.a.weight, copy=True, requires_grad=False)),
            "torch.func.grad": with_slope,
        }
        for name, forward in forwards.items():
            with labelled(name):
                Recipe(lambda forward=forward: Net(forward, a=linear(), b=linear())).check("3 tight")

    on_ranks(check)


def test_init_shards_layers_that_were_made_with_skip_init():
    def check():
        with deepspeed.zero.Init(config_dict_or_path=config_for("3")):
            layers = nn.ModuleList()
            for _ in range(3):
                layers.append(nn.utils.skip_init(nn.Linear, 4, 4))
                assert [layer.weight.ds_status.name for layer in layers[:-1]] == ["NOT_AVAILABLE"] * (len(layers) - 1)
            for param in layers.parameters():
                nn.init.constant_(param, 3.0)
        assert all(hasattr(param, "ds_id") for param in layers.parameters())
        assert all((values == 3).all() for values in whole_weights(layers).values())

    on_ranks(check)


def test_clipping_by_a_given_norm_works_and_clipping_what_has_a_grad_says_what_to_use():
    def micro(net, backward, turn):
        one_pass(net, backward, turn)
        if net is not unwrap(net) or turn.rank == 1:
            nn.utils.clip_grads_with_norm_(net.parameters(), 1.0, torch.tensor(4.0))

    def check():
        Recipe(micro=micro).check("2")
        engine = Recipe().engine("2")
        one_pass(engine, engine.backward, Recipe().turn(engine, 0))
        with logged() as messages:
            clip_grad_norm_([param for param in engine.parameters() if param.grad is not None], 1.0)
        assert dist.get_rank() or any("Give all the parameters" in message for message in messages)

    on_ranks(check)


@each_mode(["3", "3 tight"])
def test_pruning_between_steps_removes_what_it_does_in_pytorch(mode):
    def before_step(module, optimizer, step):
        if step == 1:
            prune.l1_unstructured(module[0], "weight", 0.3)
            prune.global_unstructured([(module[2], "weight"), (module[4], "weight")], prune.L1Unstructured, amount=0.3)

    on_ranks(Recipe(before_step=before_step).check, mode)


def halve_as_a_vector(model):
    nn.utils.vector_to_parameters(0.5 * nn.utils.parameters_to_vector(model.parameters()), model.parameters())
    return model


def average(model):
    averaged = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.7))
    averaged.update_parameters(model)
    averaged.update_parameters(halve_as_a_vector(model))
    return averaged


def parametrize_first(apply):
    def change(model):
        torch.manual_seed(1)
        apply(model[0])
        return model

    return change


def functional_gradient(transform, prepare):
    def change(model):
        def total(params, x):
            return torch.func.functional_call(model, params, (x,)).sum()

        params = {name: prepare(param) for name, param in model.named_parameters()}
        return lambda x: transform(total)(params, x)

    return change


UTILITIES = {
    "vector_to_parameters": halve_as_a_vector,
    "AveragedModel": average,
    "Embedding.from_pretrained": lambda model: lambda x: nn.Embedding.from_pretrained(model[0].weight)(x.argmax(1)),
    "a parametrization": parametrize_first(
        lambda layer: nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
    ),
    "one with an inverse": parametrize_first(nn.utils.parametrizations.orthogonal),
    "parametrizations.spectral_norm": parametrize_first(nn.utils.parametrizations.spectral_norm),
    "spectral_norm": parametrize_first(nn.utils.spectral_norm),
    "per-sample gradients": functional_gradient(
        lambda total: torch.func.vmap(torch.func.grad(total), (None, 0)), torch.Tensor.detach
    ),
    "jacrev": functional_gradient(torch.func.jacrev, lambda param: param),
}


def test_torchs_utilities_work_on_a_sharded_model():
    def check():
        x = noise(4, WIDTH)
        for name, change in UTILITIES.items():
            with labelled(name):
                assert_same(change(Recipe().engine("3 tight").module)(x), change(Recipe().model())(x), atol=1e-5)

    on_ranks(check)


def test_code_that_believes_the_empty_shape_is_told_so():
    def check():
        weight = Recipe().engine("3").module[0].weight
        with pytest.raises(RuntimeError, match=r"0.weight .* takes its shape of \(0,\) for true .*GatheredParameters"):
            noise(50)[: weight.numel()].view_as(weight)

    on_ranks(check)


@pytest.mark.parametrize("view", [torch.Tensor.detach, lambda weight: weight[1:]], ids=["detach", "slice"])
def test_an_edit_through_a_view_that_has_outlived_its_gather_raises(view):
    def forward(self, x):
        with torch.no_grad():
            early = view(self.a.weight)
            x = self.c(self.b(x))
            early.mul_(0.5)
        return self.a(x)

    def check():
        engine = Recipe(lambda: Net(forward, a=linear(), b=linear(), c=linear())).engine("3 tight")
        with pytest.raises(RuntimeError, match="edited a.weight through a slice or a detach"):
            engine(noise(4, WIDTH))

    on_ranks(check)


@each_mode(STAGES)
def test_reading_a_gradient_that_has_moved_says_what_to_use(mode):
    def check():
        recipe = Recipe()
        with logged() as messages:
            engine = recipe.train(recipe.engine(mode))
            assert all(param.grad is None for param in engine.parameters())
            engine.backward(loss_of(engine(noise(4, WIDTH))))
            nn.utils.clip_grad_norm_(engine.parameters(), 1.0)
            assert not any("safe_get_full_grad" in message for message in messages)
            assert (engine.module[0].weight.grad is None) == (mode != "0")
        assert any("safe_get_full_grad" in message for message in messages) == (mode != "0" and dist.get_rank() == 0)

    on_ranks(check)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_optimizer_beside_the_engine_is_told_of_the_loss_scale(dtype):
    def check():
        engine = Recipe(dtype=dtype, trained=lambda module: module[0].parameters()).engine("2")
        engine.backward(loss_of(engine(noise(4, WIDTH).to(dtype))))
        with logged() as messages:
            torch.optim.SGD(engine.module[2].parameters()).step()
        assert any("loss scale" in message for message in messages) == (dtype is torch.float16 and dist.get_rank() == 0)

    on_ranks(check)
