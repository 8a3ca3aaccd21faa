"""Optimizers of classes that the engine does not know get what they need, or are refused by name."""

import contextlib
import copy
import functools
import random

import pytest
import torch
import torch.distributed as dist
from offload import delayed
from ops import whole_kit
from oracle import Recipe, assert_same, labelled, logged, noise, on_ranks, whole_weights
from ranks import run_ranks
from torch import nn, optim

from deepspeed._sharding.optim.trial import Verdict, try_splitting
from deepspeed.ops.adam import FusedAdam
from deepspeed.ops.muon import MuonWithAuxAdam
from deepspeed.runtime.zero.utils import ZeRORuntimeException
from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

ANY_OPTIMIZER = {"zero_allow_untested_optimizer": True}
adafactor = functools.partial(optim.Adafactor, lr=0.05, weight_decay=0.1)


def with_gradients(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]


def rule(change, base=optim.SGD, name="Custom", lr=0.1):
    """A subclass that calls `change(optimizer, param)` ahead of each step."""

    class Custom(base):
        def step(self):
            with torch.no_grad():
                for param in with_gradients(self):
                    change(self, param)
            super().step()

    Custom.__name__ = name
    return functools.partial(Custom, lr=lr)


def centre(self, param):
    if param.dim() > 1:
        param.grad -= param.grad.mean(1, keepdim=True)


def only_when_large(self, param):
    if param.numel() > 10**6:
        centre(self, param)


def clip_when_huge(self, param):
    param.grad *= (1e9 / param.grad.norm()).clamp(max=1)


def divide_by_total(self, param):
    param.grad /= sum(each.abs().sum() for each in with_gradients(self))


def note_total(self, param):
    """The estimate has no effect yet, as in the first steps of D-Adaptation."""
    self.param_groups[0]["estimate"] = self.param_groups[0].get("estimate", 0) + float(param.grad.sum())


def assign_data(self, param):
    self.state[param]["before"] = param.data
    param.data = param.data * 0.9 - 0.1 * param.grad.tanh()
    param.grad += param.data - self.state[param]["before"]


class Squashes(optim.Optimizer):
    """It is element-wise. It has a count, a list of parameters and marks on them, which must all keep their meaning."""

    def __init__(self, params):
        self.listed = list(params)
        super().__init__(self.listed, {"lr": 0.1})
        self.steps = [0]
        self.weights = {param: 1 + index % 2 for index, param in enumerate(self.listed)}
        self.listed[0].boost = 3

    @torch.no_grad()
    def step(self):
        self.steps[0] += 1
        for param in [param for param in self.listed if param.grad is not None]:
            param -= 0.1 / self.steps[0] * self.weights[param] * getattr(param, "boost", 1) * param.grad.tanh()


def test_the_trial_goes_by_behaviour_and_not_by_name_or_ancestor():
    verdicts = {
        Verdict.ELEMENT: [Squashes, rule(assign_data), rule(lambda *_: None, optim.Adagrad, "LambdaShampoo", lr=0)],
        Verdict.TENSOR: [
            adafactor,
            rule(centre, optim.AdamW, "AdamW"),
            rule(only_when_large),
            rule(clip_when_huge),
            rule(lambda self, param: param.grad.copy_(param.grad.cumsum(-1))),
            rule(lambda self, param: param.grad.add_(torch.randn_like(param))),
        ],
        Verdict.EVERYTHING: [
            rule(divide_by_total, lr=0),
            rule(note_total),
            rule(lambda self, param: dist.all_reduce(param.grad)),
        ],
    }
    for expected, makers in verdicts.items():
        for index, make in enumerate(makers):
            params = [nn.Parameter(torch.ones(shape)) for shape in ((3, 2), (3,), (), (2, 2), (4, 4))]
            optimizer, draws = make(params), torch.get_rng_state()
            assert try_splitting(optimizer, torch.device("cpu")) is expected, index
            assert all((param == 1).all() for param in params) and torch.equal(draws, torch.get_rng_state())


def test_what_cannot_be_sharded_is_refused_by_name():
    coupled = Recipe(optimizer=rule(divide_by_total, name="Coupled"), config=ANY_OPTIMIZER)

    def check():
        with pytest.raises(ZeRORuntimeException, match="Coupled computes a sum over all parameters"):
            coupled.engine("2")
        with pytest.raises(ZeRORuntimeException, match="LBFGS needs a closure"):
            Recipe(optimizer=optim.LBFGS, config=ANY_OPTIMIZER).engine("2")
        erratic = Recipe(optimizer=rule(lambda self, param: param.grad.mul_(random.random()), name="Erratic"))
        with pytest.raises(ZeRORuntimeException, match="Erratic.*two results.*zero_allow_untested_optimizer"):
            erratic.engine("2")

        def needs_the_model(self, param):
            assert param.shape[0] in (6, 7)
            centre(self, param)

        with logged() as messages:
            Recipe(optimizer=rule(needs_the_model), config=ANY_OPTIMIZER).check("2")
        assert dist.get_rank() or any("raised AssertionError" in message for message in messages)

    on_ranks(check)
    run_ranks(coupled.but(zero={"offload_optimizer": {"device": "cpu"}}).check, "3", world=1)


def test_element_wise_ones_need_no_flag(tmp_path):
    def check():
        nvme = {"offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path)}}
        doubles = rule(lambda self, param: param.grad.mul_(2), FusedAdam, lr=0.01)
        for make in (Squashes, rule(assign_data), doubles):
            for mode in ("1", "3 tight"):
                recipe = Recipe(optimizer=make, tolerance=1e-3)
                engine = recipe.train(recipe.engine(mode))
                recipe.compare(engine)
                assert all(master.dim() == 1 for master in engine.optimizer.param_groups[0]["params"])
        Recipe(optimizer=rule(assign_data), zero=nvme).check("2")

    on_ranks(check)


def matrices(module):
    return [param for param in module.parameters() if len(getattr(param, "ds_shape", param.shape)) == 2]


@pytest.mark.parametrize("late_copies", [False, pytest.param(True, marks=whole_kit.needs_cpu)])
def test_those_that_need_whole_tensors_get_them(tmp_path, late_copies):
    recipe = whole_kit.recipe_for(optimizer=adafactor)
    cpu, nvme = {"device": "cpu"}, {"device": "nvme", "nvme_path": str(tmp_path)}
    offloaded = [
        (recipe.but(zero={"offload_optimizer": {**cpu, "ratio": 0.5}}), "2"),
        (recipe.but(zero={"offload_optimizer": nvme, "offload_param": nvme}), "3 mixed"),
        (Recipe(optimizer=rule(centre), dtype=torch.bfloat16, zero={"offload_optimizer": cpu}), "3"),
    ]
    with_auxiliary = lambda params: MuonWithAuxAdam([{"params": params, "use_muon": False, "lr": 0.1}], rule(centre))
    others = [
        (recipe, "1"),
        (recipe.but(under_init=True, gas=2), "3 tight"),
        (Recipe(optimizer=rule(centre, optim.Adagrad), dtype=torch.float16), "2"),
        (Recipe(optimizer=with_auxiliary, tolerance=0.01), "1"),
    ]
    if hasattr(optim, "Muon"):  # It orthogonalizes in bf16.
        others.append((Recipe(optimizer=functools.partial(optim.Muon, lr=0.05), trained=matrices, tolerance=0.05), "3"))

    def check():
        stand_in = delayed.install() if late_copies else None
        for index, (variant, mode) in enumerate(offloaded if late_copies else others):
            with labelled(index):
                variant.check(mode)
        assert not (stand_in and stand_in.faults)

    on_ranks(check, world=2 if late_copies else 3)


@pytest.mark.parametrize("mode", ["0", "2"])
def test_they_get_them_under_tensor_parallelism(mode):
    whole_kit.check_tensor_parallel(whole_kit.recipe_for(optimizer=adafactor), mode)


def test_their_state_is_divided_and_can_be_read_written_and_resumed(tmp_path):
    def check():
        recipe = Recipe(optimizer=functools.partial(rule(centre), momentum=0.5))
        engine, plain = recipe.train(recipe.engine("2")), recipe.plain().train()
        kept = [sum(state["momentum_buffer"].numel() for state in engine.optimizer.state.values())] * 2
        dist.all_gather_object(kept, kept[0])
        assert all(kept) and sum(kept) == sum(param.numel() for param in plain.module.parameters())
        for param, twin in zip(engine.module.parameters(), plain.module.parameters(), strict=True):
            safe_set_full_optimizer_state(param, 2 * safe_get_full_optimizer_state(param, KEY), KEY)
            assert_same(safe_get_full_optimizer_state(param, KEY), 2 * plain.optimizer.state[twin][KEY], atol=1e-5)

    KEY = "momentum_buffer"
    on_ranks(check)
    whole_kit.check_resuming(whole_kit.recipe_for(optimizer=adafactor), "1", tmp_path)


class Averaging(optim.SGD):
    """It keeps an average of the weights, and has several ways to swap that with them."""

    centres = False

    @torch.no_grad()
    def step(self):
        for param in with_gradients(self):
            if self.centres:
                centre(self, param)
        super().step()
        for param in with_gradients(self):
            self.state[param].setdefault("other", param.clone()).lerp_(param, 0.2)

    def _pairs(self):
        return [(param, state) for param, state in self.state.items() if "other" in state]

    def eval(self):
        for param, state in self._pairs():
            kept = param.data.clone()
            param.data.copy_(state["other"])
            state["other"] = kept

    def exchange(self):
        for param, state in self._pairs():
            param.data, state["other"] = state["other"], param.data

    @contextlib.contextmanager
    def averaged(self):
        self.eval()
        yield
        self.exchange()

    def distance(self):
        return sum(float((param.detach() - state["other"]).abs().sum()) for param, state in self._pairs())


class WholeAveraging(Averaging):
    centres = True


def test_edits_outside_a_step_reach_the_model_all_ranks_and_checkpoints(tmp_path):
    def check_one(kind, mode, dtype, zero):
        recipe = Recipe(optimizer=functools.partial(kind, lr=0.2), dtype=dtype, zero=zero)
        engine, plain = recipe.train(recipe.engine(mode), [0, 1]), recipe.plain().train([0, 1])
        optimizer = engine.client_optimizer

        def swap_plain():
            plain.optimizer.eval()
            for param, master in plain.masters.items():
                param.data.copy_(master)

        if dist.get_rank() == 0:  # A method that only reads is not collective.
            assert optimizer.distance() > 0
        swap_plain()
        with optimizer.averaged():
            recipe.compare(engine, plain)
            with torch.no_grad():
                assert_same(engine(noise(2, 6).to(dtype)), plain.module(noise(2, 6).to(dtype)), atol=0.02)
            engine.save_checkpoint(tmp_path)
            exported = get_fp32_state_dict_from_zero_checkpoint(tmp_path)
            assert_same({name: value.to(dtype) for name, value in exported.items()}, whole_weights(engine))
        swap_plain()
        recipe.compare(engine, plain)

        resumed = recipe.engine(mode)
        resumed.load_checkpoint(tmp_path)
        resumed.client_optimizer.eval()
        plain.train([2])
        for each in (engine, resumed):
            recipe.compare(recipe.train(each, [2]), plain)
        assert copy.deepcopy(optimizer).distance() == optimizer.distance()
        engine.destroy()
        assert "eval" not in vars(optimizer)

    def check():
        cpu = {"offload_optimizer": {"device": "cpu"}}
        for variant in [
            (Averaging, "0", torch.bfloat16, {}),
            (Averaging, "1", torch.float32, {}),
            (Averaging, "3", torch.float32, {}),
            (Averaging, "3 mixed", torch.bfloat16, cpu),
            (WholeAveraging, "2", torch.bfloat16, {}),
            (WholeAveraging, "3 tight", torch.float32, {}),
        ]:
            with labelled(variant):
                check_one(*variant)

    on_ranks(check)
