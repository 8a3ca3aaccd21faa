"""Trains one recipe twice, on an engine and in one process of plain PyTorch, and compares the two."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn

import deepspeed
from deepspeed.accelerator import get_accelerator
from deepspeed.utils.logging import logger

WIDTH = 6
_SHARDED = {"stage": 3, "param_persistence_threshold": 0}
MODES = {
    "0": {"stage": 0, "reduce_bucket_size": 100},
    "1": {"stage": 1, "reduce_bucket_size": 100},
    "2": {"stage": 2, "reduce_bucket_size": 50},
    "3": _SHARDED,  # One group, which stays gathered from forward to backward.
    "3 tight": {  # No block is kept whole, so each small module is gathered for itself.
        **_SHARDED,
        "reduce_bucket_size": 50,
        "max_live_parameters": 0,
        "max_reuse_distance": 0,
        "max_block_parameters": 0,
    },
    "3 mixed": {  # Persistent biases, and weights that are prefetched.
        "stage": 3,
        "param_persistence_threshold": WIDTH,
        "reduce_bucket_size": 80,
        "prefetch_bucket_size": 40,
        "max_reuse_distance": 0,
    },
}
STAGES = ["0", "1", "2", "3 tight"]
STAGE_3 = ["3", "3 tight", "3 mixed"]
# The other modes make the same decisions on any transport. comm/test_transports.py trains them all on each.
_ON_THE_SECOND_TRANSPORT = ("2", "3 tight")
PRECISIONS = {
    torch.float32: {},
    torch.bfloat16: {"bf16": {"enabled": True}},
    torch.float16: {"fp16": {"enabled": True, "initial_scale_power": 8}},
}
# As a share of the largest change that training made to any weight.
_TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 0.05, torch.float16: 0.01}


def device():
    return torch.device(get_accelerator().current_device_name())


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(device())


class Turn(NamedTuple):
    """One rank's micro-batch."""

    step: int
    micro: int
    rank: int
    dtype: torch.dtype = torch.float32

    @property
    def x(self):
        return noise(4, WIDTH, seed=1 + self.step * 1000 + self.micro * 50 + self.rank).to(self.dtype)


def linear(bias=True):
    return nn.Linear(WIDTH, WIDTH, bias)


def mlp():
    return nn.Sequential(linear(), nn.Tanh(), nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, WIDTH))


class Net(nn.Module):
    """A model from its parts and a function of (self, *inputs)."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def loss_of(output):
    return (output.float() - 0.5).square().mean()


def one_pass(net, backward, turn):
    backward(loss_of(net(turn.x)))


def pass_with_turn(net, backward, turn):
    backward(loss_of(net(turn.x, turn)))


def sgd(params):
    """Unlike Adam it shows a wrong scale. Momentum and decay show a zero gradient that should have been none."""
    return torch.optim.SGD(params, lr=0.1, momentum=0.5, weight_decay=0.1)


def config_for(mode, dtype=torch.float32, zero=(), **extra):
    base = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0.0, **PRECISIONS[dtype]}
    return {**base, "zero_optimization": {**MODES[mode], **dict(zero)}, **extra}


def unwrap(net):
    return net.module if isinstance(net, deepspeed.DeepSpeedEngine) else net


def whole_weights(net):
    params = dict(unwrap(net).named_parameters())
    with deepspeed.zero.GatheredParameters(params.values()):
        return {name: param.detach().clone() for name, param in params.items()}


def assert_same(found, expected, atol=0.0, rtol=0.0):
    torch.testing.assert_close(found, expected, atol=atol, rtol=rtol, check_device=False)


def assert_ranks_agree(weights, group):
    mine = torch.cat([weights[name].flatten().view(torch.uint8) for name in sorted(weights) if weights[name].numel()])
    dist.broadcast(first := mine.clone(), dist.get_global_rank(group, 0), group)
    assert torch.equal(first, mine), "the ranks' weights differ"


class Plain:
    """The oracle. In 16 bits it keeps fp32 masters, as any mixed-precision loop does."""

    def __init__(self, recipe, world):
        self.recipe, self.world, self.norms = recipe, world, []
        self.module = recipe.model()
        if recipe.dtype != torch.float32:
            for param in self.module.parameters():
                param.data = param.data.to(recipe.dtype) if param.is_floating_point() else param.data
        self.start = whole_weights(self.module)
        self.masters = {}
        self.optimizer = recipe.optimizer(recipe.trained(self.module))
        for group in self.optimizer.param_groups:
            for index, param in enumerate(group["params"]):
                if param.dtype in (torch.bfloat16, torch.float16):
                    group["params"][index] = self.masters[param] = nn.Parameter(param.detach().float())

    def backward(self, loss, **options):
        (loss / (self.recipe.gas * self.world)).backward(**options)

    def step(self):
        for param, master in self.masters.items():
            master.data = torch.where(param == master.to(param.dtype), master, param).detach()
            master.grad, param.grad = None if param.grad is None else param.grad.float(), None
        params = [param for group in self.optimizer.param_groups for param in group["params"]]
        for param in params:
            param.grad = None if param.grad is None else param.grad.to_dense()
        self.norms.append(float(nn.utils.clip_grad_norm_(params, self.recipe.clip or float("inf"))))
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.module.zero_grad()
        for param, master in self.masters.items():
            param.data.copy_(master)

    def train(self, steps=None):
        recipe = self.recipe
        for step in range(recipe.steps) if steps is None else steps:
            recipe.before_step(self.module, self.optimizer, step)
            for micro in range(recipe.gas):
                for rank in range(self.world):
                    recipe.micro(self.module, self.backward, Turn(step, micro, rank, recipe.dtype))
            self.step()
        return self


@dataclasses.dataclass
class Recipe:
    build: Callable = mlp
    micro: Callable = one_pass  # (model or engine, backward, turn)
    before_step: Callable = lambda module, optimizer, step: None
    optimizer: Callable = sgd
    trained: Callable = lambda module: list(module.parameters())
    steps: int = 3
    gas: int = 1
    clip: float = 0.0
    dtype: torch.dtype = torch.float32
    under_init: bool = False  # At stage 3.
    zero: dict = dataclasses.field(default_factory=dict)
    config: dict = dataclasses.field(default_factory=dict)
    tolerance: float | None = None

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def model(self):
        torch.manual_seed(0)
        with contextlib.nullcontext() if device().type == "cpu" else device():
            return self.build()

    def engine(self, mode, module=None, **arguments):
        settings = {"gradient_accumulation_steps": self.gas, "gradient_clipping": self.clip, **self.config}
        config = config_for(mode, self.dtype, self.zero, **settings)
        if module is None:
            with deepspeed.zero.Init(config_dict_or_path=config, enabled=self.under_init and mode in STAGE_3):
                module = self.model()
        if "optimizer" not in config and "optimizer" not in arguments:
            arguments["optimizer"] = self.optimizer(self.trained(module))
        return deepspeed.initialize(model=module, config=config, **arguments)[0]

    def turn(self, engine, step, micro=0):
        return Turn(step, micro, engine.get_data_parallel_rank(), self.dtype)

    def train(self, engine, steps=None):
        for step in range(self.steps) if steps is None else steps:
            self.before_step(engine.module, engine.optimizer, step)
            for micro in range(self.gas):
                self.micro(engine, engine.backward, self.turn(engine, step, micro))
                engine.step()
        return engine

    def plain(self, world=None):
        return Plain(self, world or dist.get_world_size())

    def compare(self, engine, plain=None):
        plain = plain or self.plain(engine.dp_world_size).train()
        found, expected = whole_weights(engine), whole_weights(plain.module)
        pairs = [(value, plain.start.get(name)) for name, value in expected.items() if value.numel()]
        moved = max(
            (new.cdouble() - old.cdouble()).abs().max().item()
            for new, old in pairs
            if old is not None and old.shape == new.shape
        )
        assert moved > 0, "the oracle did not train"
        tolerance, rounding = self.tolerance or _TOLERANCE[self.dtype], torch.finfo(self.dtype).eps
        assert_same(found, expected, atol=tolerance * moved, rtol=rounding)
        assert_ranks_agree(found, engine.data_parallel_group)

    def check(self, mode):
        self.compare(self.train(self.engine(mode)))


@contextlib.contextmanager
def labelled(label):
    try:
        yield
    except BaseException as error:
        raise AssertionError(f"in variant {label!r}") from error


def each_mode(modes=MODES, **in_turns):
    """Makes one case of a test for each mode, which the test takes as its argument `mode`.

    If the test uses the `transport` fixture too, only the modes in _ON_THE_SECOND_TRANSPORT run on both transports.
    A test that has none of those modes runs all of its own on both.

    `in_turns` has the values of further arguments that do not interact with the mode. They are dealt out to the modes
    in turn, so every mode and every value occurs, but not every pair.
    """
    on_both = [mode for mode in modes if mode in _ON_THE_SECOND_TRANSPORT] or modes
    cases = []
    columns = [list(modes), *map(list, in_turns.values())]
    for index in range(max(map(len, columns))):
        mode, *values = [column[index % len(column)] for column in columns]
        marks = [] if mode in on_both else [pytest.mark.default_transport_only]
        cases.append(pytest.param(mode, *values, id="-".join([case_name(mode), *map(str, values)]), marks=marks))
    return pytest.mark.parametrize(["mode", *in_turns], cases)


def case_name(mode):
    """No name has a space or is a part of another, so that `-k` can select exactly one mode."""
    return "stage3_roomy" if mode == "3" else "stage" + mode.replace(" ", "_")


def on_ranks(function, *args, world=2):
    """Calls function(*args) on every rank, and logs only warnings and errors there."""

    def main():
        logger.setLevel(logging.WARNING)
        function(*args)

    run_ranks(main, world=world, timeout=60)


@contextlib.contextmanager
def logged():
    """Collects the messages of the package's logger."""
    messages, handler, level = [], logging.Handler(), logger.level
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield messages
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
