"""Parameters of odd kinds, in odd places, and models that change after `initialize`."""

import dataclasses
import types

import pytest
import torch
from oracle import (
    STAGE_3,
    WIDTH,
    Net,
    Recipe,
    assert_same,
    each_mode,
    linear,
    loss_of,
    mlp,
    noise,
    on_ranks,
    one_pass,
    unwrap,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

pytestmark = pytest.mark.usefixtures("transport")


def parameter(*shape, dtype=torch.float32):
    return nn.Parameter(torch.randn(shape, dtype=dtype))


def rows(x):
    return (x[:, :3] > 0).sum(1)


def tied_embedding():
    net = Net(lambda self, x: self.head(self.body(self.table(rows(x)))), table=nn.Embedding(6, WIDTH), body=mlp())
    net.head = linear(bias=False)
    net.head.weight = net.table.weight
    return net


class SavesItsWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.t() @ x


class KeepsItsWeight(SavesItsWeight):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.kept = x.detach(), weight
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.kept[1], grad.t() @ ctx.kept[0]


def with_function(function):
    forward = lambda self, x: self.last(function.apply(self.first(x), self.head.weight))
    return lambda: Net(forward, first=linear(), head=linear(), last=linear())


MODELS = {
    "used by the parent": lambda: Net(
        lambda self, x: F.linear(self.a(x), self.b.weight[: self.b.weight.shape[0]], self.a.bias),
        a=linear(),
        b=linear(),
    ),
    "returned by a child": lambda: Net(
        lambda self, x: self.body(x + self.position()[0]) * self.position()[1][:4],
        position=Net(lambda self: (self.shift, self.table[1:]), shift=parameter(WIDTH), table=parameter(9, WIDTH)),
        body=mlp(),
    ),
    "tiny": lambda: Net(
        lambda self, x: torch.cat([self.body(x) * self.scalar + self.one, x @ self.empty], 1),
        scalar=parameter(),
        one=parameter(1),
        empty=parameter(WIDTH, 0),
        body=mlp(),
    ),
    "tied": tied_embedding,
    "one module twice": lambda: nn.Sequential(*[linear(), nn.Tanh()] * 2),
    "mixed dtypes": lambda: Net(
        lambda self, x: (
            (self.wide(x.double()).float()[:, self.order] * self.phase).abs() * self.mask + self.half_.float()
        ),
        wide=linear().double(),
        phase=parameter(WIDTH, dtype=torch.complex64),
        half_=parameter(WIDTH, dtype=torch.bfloat16).requires_grad_(False),
        order=nn.Parameter(torch.randperm(WIDTH), requires_grad=False),
        mask=nn.Parameter(torch.arange(WIDTH) != 2, requires_grad=False),
    ),
    "not contiguous": lambda: Net(lambda self, x: x @ self.weight, weight=nn.Parameter(torch.randn(5, WIDTH).t())),
    "sparse gradient": lambda: Net(
        lambda self, x: self.body(self.table(rows(x))), table=nn.Embedding(9, WIDTH, sparse=True), body=linear()
    ),
    "attention": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0.0),
    "lstm": lambda: Net(lambda self, x: self.cell(x)[0], cell=nn.LSTM(WIDTH, WIDTH, 2)),
    "parametrized": lambda: nn.Sequential(
        parametrizations.weight_norm(linear()), parametrizations.orthogonal(linear())
    ),
    "functional call": lambda: Net(
        lambda self, x: torch.func.functional_call(self.a, {k: 2 * v for k, v in self.a.named_parameters()}, x), a=mlp()
    ),
    "saved by a function": with_function(SavesItsWeight),
    "kept by a function": with_function(KeepsItsWeight),
}


@pytest.mark.parametrize("name", MODELS)
@each_mode(["0", "2", *STAGE_3])
def test_models(mode, name):
    on_ranks(Recipe(MODELS[name]).check, mode, world=3 if name == "tiny" else 2)


@dataclasses.dataclass
class Output:
    value: torch.Tensor


@each_mode(STAGE_3)
def test_outputs_may_come_in_any_wrapping(mode):
    wrappings = [
        (lambda value: {"a": [None, (value,)]}, lambda output: output["a"][1][0]),
        (Output, lambda output: output.value),
        (lambda value: types.SimpleNamespace(get=lambda: value), lambda output: output.get()),
    ]

    def check():
        for wrap, get in wrappings:
            block = lambda wrap=wrap: Net(lambda self, x: wrap(x @ self.weight), weight=parameter(WIDTH, WIDTH))
            forward = lambda self, x, get=get: self.second(get(self.first(x)).tanh())
            micro = lambda net, backward, turn, get=get: backward(loss_of(get(net(turn.x))))
            Recipe(lambda block=block, forward=forward: Net(forward, first=block(), second=block()), micro).check(mode)

    on_ranks(check)


class WithMethod(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.body, self.head = parameter(WIDTH), mlp(), linear()

    def forward(self, x):
        return self.body(x * self.gain)

    def value(self, x):
        return F.linear(self.body(x) * self.gain, self.head.weight) * self.gain


def through_a_method(net, backward, turn):
    backward(loss_of(net.value(turn.x)))


def forward_by_name(net, backward, turn):
    backward(loss_of(unwrap(net).forward(turn.x)))


def with_a_penalty(net, backward, turn):
    penalty = sum(param.norm() + (param * param).sum() for param in net.parameters())
    backward(loss_of(net(turn.x)) + 0.01 * penalty)


def head_outside(net, backward, turn):
    backward(loss_of(SavesItsWeight.apply(net(turn.x), net.head.weight)))


@pytest.mark.parametrize("micro", [through_a_method, forward_by_name, with_a_penalty, head_outside])
@each_mode(["2", *STAGE_3])
def test_parameters_are_used_outside_any_forward(mode, micro):
    on_ranks(Recipe(WithMethod, micro, gas=2).check, mode)


@each_mode()
def test_the_optimizer_trains_a_tensor_that_is_not_in_the_model(mode):
    def build():
        module = mlp()
        module.loose = [parameter(WIDTH), torch.ones((), requires_grad=True)]
        return module

    def check():
        micro = lambda net, backward, turn: backward(loss_of(net(turn.x) * net.loose[0] * net.loose[1]))
        Recipe(build, micro, trained=lambda module: [*module.parameters(), *module.loose]).check(mode)

    on_ranks(check)


def first_frozen():
    module = mlp()
    module[0].requires_grad_(False)
    return module


def thaw_and_freeze(module, optimizer, step):
    module[0].requires_grad_(step in (1, 3))
    module[4].weight.requires_grad = step != 2


def thaw_into_a_new_group(module, optimizer, step):
    if step == 1:
        optimizer.add_param_group({"params": list(module[0].requires_grad_().parameters()), "lr": 0.05})


def attach_an_adapter(module, optimizer, step):
    if step == 1:
        torch.manual_seed(1)
        adapter = linear().to(module[0].weight.device, module[0].weight.dtype)
        module[0] = Net(lambda self, x: self.base(x) + self.adapter(x), base=module[0], adapter=adapter)
        optimizer.add_param_group({"params": list(adapter.parameters())})


def prune_and_restore(module, optimizer, step):
    if step == 1:
        prune.custom_from_mask(module[2], "weight", noise(7, WIDTH) > 0)
    if step == 3:
        prune.remove(module[2], "weight")


def remove_layers(module, optimizer, step):
    if step == 2:
        module[4] = nn.Identity()


@pytest.mark.parametrize(
    "change", [thaw_and_freeze, thaw_into_a_new_group, attach_an_adapter, prune_and_restore, remove_layers]
)
@each_mode()
def test_the_model_changes_after_initialize(mode, change):
    def check():
        recipe = Recipe(first_frozen, before_step=change, steps=4, gas=2)
        if change is thaw_into_a_new_group:
            recipe = recipe.but(trained=lambda module: list(module[2:].parameters()))
        recipe.check(mode)
        if mode in ("1", "3 mixed"):
            recipe.but(dtype=torch.float16).check(mode)

    on_ranks(check)


@each_mode()
def test_a_thaw_counts_when_the_call_bypasses_the_engine(mode):
    micro = lambda net, backward, turn: one_pass(unwrap(net), backward, turn)
    on_ranks(Recipe(first_frozen, micro, thaw_and_freeze, steps=4, gas=2).check, mode)


@each_mode(STAGE_3)
def test_torchs_fast_path_for_evaluation_sees_whole_weights(mode):
    def check():
        recipe = Recipe(lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True), 2))
        with torch.no_grad():
            assert_same(recipe.engine(mode).eval()(noise(2, 4, WIDTH)), recipe.model().eval()(noise(2, 4, WIDTH)), 1e-5)

    on_ranks(check)
