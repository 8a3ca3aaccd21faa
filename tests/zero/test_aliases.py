"""A stage-3 forward computes with aliases of the parameters. To the model they must behave as the parameters do."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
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
    unwrap,
    whole_weights,
)
from ranks import run_ranks
from storages import live_bytes
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from deepspeed.zero import GatheredParameters


def three_layers(middle):
    """`middle(self, x)` runs between two ordinary layers, and has `self.b` to use."""
    return Recipe(lambda: Net(lambda m, x: m.c(middle(m, m.a(x))), a=linear(), b=linear(), c=linear()), steps=4)


class Remembers(nn.Linear):
    """It keeps what it found in its first forward, as code that caches a list of weights does."""

    kept = None

    def forward(self, x):
        self.kept = self.kept or list(self.parameters())
        return F.linear(x, *self.kept)


class Toggles(nn.Linear):
    def forward(self, x):
        self.requires_grad_(False)
        x = super().forward(x)
        self.weight.requires_grad = True
        self.bias.requires_grad_()
        return super().forward(x.tanh())


class HooksItsWeight(nn.Linear):
    handle = None

    def forward(self, x):
        self.handle = self.handle or self.weight.register_hook(torch.Tensor.triu)
        assert self.weight.is_leaf and isinstance(self.weight, nn.Parameter)
        return super().forward(x)


class LooksItsWeightUp(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.gains = {self.weight: 2.0, self.bias: 0.5}

    def forward(self, x):
        return F.linear(x, self.weight * self.gains[self.weight], self.bias * self.gains[self.bias])


class TiesInItsForward(nn.Linear):
    def forward(self, x):
        self.again = self.weight
        return super().forward(x) @ self.again


class HooksHoldItsWeights(nn.LayerNorm):
    def forward(self, x):
        held = list(self.parameters())
        with saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
            x = super().forward(x)
        held.clear()  # How many references there are must decide nothing.
        return x


LAYERS = [Remembers, Toggles, HooksItsWeight, LooksItsWeightUp, TiesInItsForward, HooksHoldItsWeights]


@pytest.mark.parametrize("kind", LAYERS)
@each_mode(STAGE_3)
def test_layers_that_treat_their_weights_as_objects(mode, kind):
    sizes = (WIDTH,) if kind is HooksHoldItsWeights else (WIDTH, WIDTH)
    on_ranks(Recipe(lambda: nn.Sequential(linear(), kind(*sizes), linear(), linear()), steps=4).check, mode)


@each_mode(STAGE_3)
def test_a_gradient_inside_the_forward_counts_every_use_of_a_weight(mode):
    def forward(self, x):
        x = self.b(self.c(self.a(self.b(x))))  # With tight limits, `b` is gathered twice.
        (slope,) = torch.autograd.grad(x.sum(), self.b.weight, create_graph=True)
        return x + 0.1 * slope[:4]

    on_ranks(Recipe(lambda: Net(forward, a=linear(), b=linear(), c=linear())).check, mode)


class Scales(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        return grad * gain, (grad * x).sum(0)


@each_mode(STAGE_3)
def test_the_programs_hooks_may_hold_a_parameter_that_a_custom_function_saved(mode):
    def middle(self, x):
        with saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
            return Scales.apply(x, self.b.bias)

    on_ranks(three_layers(middle).check, mode)


@each_mode(STAGE_3)
def test_a_graph_that_is_built_inside_a_gather_is_right_after_it(mode):
    def micro(net, backward, turn):
        hidden = net(turn.x)
        layer = unwrap(net)[0]
        with GatheredParameters(layer.parameters()):
            loss = loss_of(F.layer_norm(hidden @ layer.weight, (WIDTH,), layer.bias))
        backward(loss)

    on_ranks(Recipe(micro=micro).check, mode)


@each_mode(STAGE_3)
def test_forward_mode_derivatives_inside_the_forward(mode):
    def middle(self, x):
        value, slope = torch.func.jvp(lambda given: self.b(given).tanh(), (x,), (torch.ones_like(x),))
        return value + slope

    on_ranks(three_layers(middle).check, mode)


@each_mode(STAGE_3)
def test_the_modules_have_their_own_parameters_again_after_any_forward(mode):
    def middle(self, x):
        self.b(x)
        doubled = {name: 2 * param for name, param in self.b.named_parameters()}
        return torch.func.functional_call(self, {f"b.{name}": value for name, value in doubled.items()}, (x, True))

    def forward(self, x, inner=False):
        return self.c(self.a(self.b(x))) if inner else middle(self, x)

    def check():
        recipe = Recipe(lambda: Net(forward, a=linear(), b=linear(), c=linear()))
        engine = recipe.engine(mode)
        before = list(engine.parameters())
        recipe.compare(recipe.train(engine))
        assert all(now is then for now, then in zip(engine.parameters(), before, strict=True))

    on_ranks(check)


@each_mode(["3 tight"])
def test_a_recurrent_layer_does_not_stay_gathered(mode):
    def check():
        recipe = Recipe(lambda: Net(lambda self, x: self.cell(x)[0], cell=nn.LSTM(WIDTH, 40)))
        engine = recipe.engine(mode)
        before = live_bytes()
        with torch.no_grad():
            engine(noise(2, WIDTH))
        engine.empty_partition_cache()
        assert live_bytes() - before < 1000

    on_ranks(check)


@each_mode(["2", *STAGE_3])
def test_the_model_may_call_the_engines_backward_in_its_forward(mode):
    def forward(self, x, backward):
        backward(loss_of(self.a(x)))
        return self.b(x) * self.gain

    def build():
        return Net(forward, a=mlp(), b=linear(), gain=nn.Parameter(torch.ones(WIDTH)))

    on_ranks(Recipe(build, lambda net, backward, turn: backward(loss_of(net(turn.x, backward)))).check, mode)


def flip_two_signs(weight):
    """Any sum of the words of the weight is the same afterwards."""
    weight.data[0, 1].neg_()
    weight.data[0, 3].neg_()


def write_through_numpy(weight):
    if weight.is_cpu:
        weight.detach().numpy()[-1, -1] = 0.5
    else:
        weight.detach()[-1, -1] = 0.5


@pytest.mark.parametrize("edit", [flip_two_signs, write_through_numpy])
@each_mode(["3 tight"])
def test_the_least_edit_is_kept_if_all_ranks_make_it_and_refused_if_one_does(mode, edit):
    def check():
        recipe = Recipe(lambda: nn.Linear(2048, 2))
        weight, plain = recipe.engine(mode).module.weight, recipe.model().weight
        with GatheredParameters(weight):
            edit(weight)
        edit(plain)
        with GatheredParameters(weight):
            assert_same(weight.detach(), plain.detach())
        weight = recipe.engine(mode).module.weight
        with pytest.raises(RuntimeError, match=r"only on rank\(s\) \[0\]"), GatheredParameters(weight):
            if dist.get_rank() == 0:
                edit(weight)

    on_ranks(check)


@each_mode(["3 tight"])
def test_what_the_program_holds_does_not_change_what_a_parameter_shows(mode):
    def check():
        recipe = Recipe()
        engine = recipe.engine(mode)
        weight = engine.module[0].weight
        row = weight.data[0]
        gc.collect()
        assert weight.shape == (0,)
        engine.module[2].weight.norm()  # The ranks agree in between, while the view is still alive.
        row.zero_()
        expected = recipe.model()
        expected[0].weight.data[0].zero_()
        assert_same(whole_weights(engine), whole_weights(expected))

    on_ranks(check)


@each_mode(["3"])
def test_a_new_parameter_can_be_made_from_a_sharded_or_a_gathered_one(mode):
    def check():
        weight, expected = Recipe().engine(mode).module[0].weight, Recipe().model()[0].weight
        made = [nn.Parameter(weight), nn.Parameter(weight.data)]
        with GatheredParameters(weight):
            made += [nn.Parameter(weight), copy.copy(weight)]
        assert all(type(each) is nn.Parameter for each in made)
        assert_same(made, [expected] * 4)

    on_ranks(check)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


@pytest.mark.skipif(torch.__version__ < "2.7", reason="the compiler of torch 2.6 traces no subclass of Parameter")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@each_mode(["3 mixed"])
def test_all_blocks_compile_to_one_graph_with_no_break(mode, backend):
    def check():
        recipe = Recipe(lambda: nn.Sequential(*(Block() for _ in range(4))))
        engine = recipe.engine(mode)
        for block in engine.module:
            block.compile(backend=backend, fullgraph=True)

        def micro(net, backward, turn):
            backward(loss_of(net(turn.x.requires_grad_())))

        torch._dynamo.utils.counters.clear()
        recipe.compare(recipe.but(micro=micro).train(engine))
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1

    run_ranks(check, world=1 if backend == "inductor" else 2, timeout=300)


@each_mode(["3 tight"])
def test_a_compiled_function_can_use_a_gathered_model(mode):
    def check():
        engine, plain, x = Recipe().engine(mode), Recipe().model(), noise(2, WIDTH)
        layer = engine.module[0]
        with GatheredParameters(engine.parameters()), torch.no_grad():
            for _ in range(2):
                compiled = torch.compile(lambda given: F.linear(given, layer.weight, layer.bias), backend="aot_eager")
                assert_same(compiled(x), plain[0](x))

    on_ranks(check)
