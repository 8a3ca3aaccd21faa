"""Optimizers and schedulers, the client's and the config's."""

import functools

import pytest
import torch
from offload.kit import Lion
from oracle import STAGES, Recipe, config_for, each_mode, labelled, logged, on_ranks, one_pass, sgd
from torch import optim

import deepspeed
from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer


def two_groups(module):
    weights, biases = ([p for name, p in module.named_parameters() if kind in name] for kind in ("weight", "bias"))
    return [{"params": weights, "tag": "decayed"}, {"params": biases, "lr": 0.03, "weight_decay": 0.0}]


@each_mode(["1", "3"], name="AdamW Adam Adamax Adagrad Adadelta ASGD NAdam RAdam RMSprop Rprop".split())  # noqa: SIM905
def test_torchs_element_wise_optimizers_work_on_ranges(mode, name):
    on_ranks(Recipe(optimizer=functools.partial(getattr(optim, name), lr=0.05), tolerance=1e-3).check, mode, world=3)


@each_mode()
def test_groups_keep_their_settings(mode, transport):
    on_ranks(Recipe(trained=two_groups).check, mode)


@each_mode(STAGES)
def test_groups_keep_their_settings_in_16_bits(mode):
    on_ranks(Recipe(trained=two_groups, dtype=torch.bfloat16).check, mode)


@each_mode()
def test_ranks_may_list_the_parameters_in_different_orders(mode):
    def as_from_a_set(module):
        return list(module.parameters())[:: 1 if torch.distributed.get_rank() else -1]

    on_ranks(Recipe(trained=as_from_a_set).check, mode)


@each_mode(STAGES)
def test_optimizers_from_the_config(mode, transport):
    decay = {"lr": 0.02, "weight_decay": 0.1}
    kinds = [
        ("Adam", decay, optim.AdamW),
        ("AdamW", decay, optim.AdamW),
        ("Adam", {**decay, "adam_w_mode": False}, optim.Adam),
        ("adamw", {**decay, "torch_adam": True}, optim.AdamW),
        ("SGD", decay, optim.SGD),
    ]

    def check():
        for name, params, twin in kinds:
            with labelled((name, params)):
                config = {"optimizer": {"type": name, "params": params}}
                Recipe(optimizer=functools.partial(twin, **decay), config=config, clip=0.1, tolerance=1e-3).check(mode)

    on_ranks(check)


@each_mode(STAGES)
def test_adagrad_and_lion_from_the_config(mode):
    kinds = [
        ("Adagrad", {"lr": 0.05, "eps": 0.01}, functools.partial(optim.Adagrad, lr=0.05, eps=0.01)),
        ("Adagrad", {"lr": 0.05, "lr_decay": 0.5}, functools.partial(optim.Adagrad, lr=0.05, lr_decay=0.5)),
        ("Lion", {"betas": [0.9, 0.99]}, Lion),
    ]

    def check():
        for name, params, twin in kinds:
            with labelled((name, params)):
                config = {"optimizer": {"type": name, "params": params}}
                Recipe(optimizer=twin, config=config, clip=0.1, tolerance=1e-3).check(mode)

    on_ranks(check)


@each_mode(["0", "2", "3"])
def test_model_parameters_may_be_groups_or_a_one_shot_iterator(mode):
    def check():
        config = {"optimizer": {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.1}}}
        for chosen in (two_groups, lambda module: filter(lambda p: True, module[2].parameters())):
            for arguments, settings in (({}, config), ({"optimizer": sgd}, {})):
                recipe = Recipe(trained=chosen, config=settings)
                module = recipe.model()
                engine = recipe.engine(mode, module, model_parameters=chosen(module), **arguments)
                recipe.compare(recipe.train(engine))

    on_ranks(check)


@each_mode(STAGES)
def test_the_clients_optimizer_is_changed_in_place(mode):
    def check():
        for dtype in (torch.float32, torch.bfloat16):
            module = Recipe().model()
            given = sgd(two_groups(module))
            groups, first = given.param_groups, given.param_groups[0]
            config = config_for(mode, dtype)
            engine, optimizer, loader, scheduler = deepspeed.initialize(model=module, optimizer=given, config=config)
            assert (loader, scheduler) == (None, None) and optimizer is engine.optimizer
            assert optimizer.param_groups is groups and groups[0] is first and first["tag"] == "decayed"
            assert engine.get_lr() == [0.1, 0.03]
            if mode == "0" and dtype == torch.float32:
                assert optimizer is given
            else:
                assert isinstance(optimizer, DeepSpeedOptimizer) and not isinstance(optimizer, optim.Optimizer)
                assert optimizer.optimizer is given and optimizer.state is given.state and not optimizer.overflow

    on_ranks(check)


@each_mode(["1", "3"])
def test_a_subclass_that_skips_the_constructor_and_forwards_attributes_can_step(mode):
    def check():
        recipe = Recipe()
        engine = recipe.engine(mode)
        members = {"__init__": lambda self: None, "__getattr__": lambda self, name: getattr(engine.optimizer, name)}
        proxy = type("Proxy", (type(engine.optimizer),), members)()
        assert proxy.param_groups is engine.optimizer.param_groups
        for step in range(recipe.steps):
            one_pass(engine, engine.backward, recipe.turn(engine, step))
            proxy.step()
        recipe.compare(engine)

    on_ranks(check)


@each_mode(["2"])
def test_stepping_the_given_optimizer_warns_and_loses_no_gradient(mode):
    def check():
        recipe = Recipe(steps=1)
        module = recipe.model()
        given = sgd(module.parameters())
        engine = recipe.engine(mode, module, optimizer=given)
        one_pass(engine, engine.backward, recipe.turn(engine, 0))
        with logged() as messages:
            given.step()
        assert engine.global_rank or "engine.step()" in messages[0]
        engine.step()
        recipe.compare(engine)

    on_ranks(check)


@each_mode(STAGES)
def test_state_from_before_initialize_is_kept(mode):
    def check():
        recipe = Recipe(optimizer=lambda params: optim.AdamW(params, 0.02), tolerance=1e-3)
        warm = recipe.plain().train([0])
        recipe.compare(recipe.train(recipe.engine(mode, warm.module, optimizer=warm.optimizer), [1, 2]))

    on_ranks(check)


def halving(optimizer):
    return optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


@each_mode(STAGES, form=["instance", "function", "outside", "taken away"])
def test_a_scheduler_steps_once_for_each_update(mode, form):
    def set_rate(module, optimizer, step):
        optimizer.param_groups[0]["lr"] = 0.1 * 0.5**step

    def check():
        recipe = Recipe(gas=2)
        module = recipe.model()
        given = sgd(module.parameters())
        scheduler = halving if form == "function" else halving(given)
        engine = recipe.engine(mode, module, optimizer=given, lr_scheduler=None if form == "outside" else scheduler)
        if form == "taken away":
            engine.lr_scheduler = None
        for step in range(recipe.steps):
            recipe.train(engine, [step])
            if engine.lr_scheduler is None:
                scheduler.step()
        recipe.compare(engine, recipe.but(before_step=set_rate).plain().train())

    on_ranks(check)


@each_mode(["0", "3"])
def test_the_configs_scheduler_sets_the_rate_of_each_update(mode):
    def check():
        params = {"warmup_min_lr": 0.02, "warmup_max_lr": 0.2, "warmup_num_steps": 3, "warmup_type": "linear"}
        recipe = Recipe(gas=2, steps=5, config={"scheduler": {"type": "WarmupLR", "params": params}})
        engine, plain, rates = recipe.engine(mode), recipe.plain(), []
        for step in range(recipe.steps):
            rates += engine.get_lr()
            plain.optimizer.param_groups[0]["lr"] = rates[-1]
            recipe.train(engine, [step])
            plain.train([step])
        assert rates[0] == pytest.approx(0.02) and rates[-1] == pytest.approx(0.2)
        recipe.compare(engine, plain)

    on_ranks(check)


@each_mode(["2"])
def test_lr_kwargs_reach_a_scheduler_that_is_not_torchs(mode):
    class Counter:
        total = 0

        def step(self, increment):
            self.total += increment

    def check():
        recipe = Recipe(gas=2)
        engine = recipe.engine(mode, lr_scheduler=Counter())
        for _ in range(4):
            one_pass(engine, engine.backward, recipe.turn(engine, 0))
            engine.step(lr_kwargs={"increment": 16})
        assert engine.lr_scheduler.total == 32

    on_ranks(check)
