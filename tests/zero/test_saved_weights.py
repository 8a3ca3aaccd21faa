"""At stage 3, backward reads the very weights that forward used, whoever saved them and however."""

import functools
import gc

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    WIDTH,
    Net,
    Recipe,
    assert_same,
    each_mode,
    labelled,
    linear,
    loss_of,
    mlp,
    noise,
    on_ranks,
    unwrap,
    whole_weights,
)
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from deepspeed.zero import GatheredParameters, register_external_parameter


def chain(forward):
    """Three layers, of which `forward(middle, x)` runs the second."""
    return Recipe(lambda: Net(lambda m, x: m.c(forward(m.b, m.a(x))), a=linear(), b=linear(), c=linear()))


def binarised(layer, x):
    kept = layer.weight.data
    layer.weight.data = kept.sign()
    x = layer(x)
    layer.weight.data = kept
    return x


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ grad.new_tensor(weight.detach().cpu().numpy()).t(), x.t() @ grad


def selective(layer, x):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return checkpoint(lambda h: layer(h).tanh() @ layer.weight, x, use_reentrant=False, context_fn=contexts)


def spectral():
    def forward(self, x):
        x = torch.fft.fft(self.a(x))
        x = (x @ self.w + x @ self.w.conj() * 1j + x @ (self.w.conj() + self.w)) / 8
        return self.c(x.real + x.imag)

    return Net(forward, a=linear(), w=nn.Parameter(torch.randn(WIDTH, WIDTH, dtype=torch.cfloat)), c=linear())


@each_mode(["3", "3 tight"])
def test_models_that_save_their_weights_in_odd_ways(mode):
    recipes = {
        "swapped": chain(binarised),
        "detached": chain(lambda layer, x: layer(x) @ layer.weight.detach()[1:].t() @ layer.weight[1:]),
        "numpy": chain(lambda layer, x: ThroughNumpy.apply(x, layer.weight)),
        "selective checkpoint": chain(selective),
        "conjugate, clipped": Recipe(spectral, clip=0.05),
    }

    def check():
        for name, recipe in recipes.items():
            with labelled(name):
                recipe.check(mode)

    on_ranks(check)


def keeping_parameters():
    """As hooks that offload activations do."""
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)


def with_norm():
    return Net(lambda m, x: m.body(x), body=nn.Sequential(linear(), nn.LayerNorm(WIDTH)), norm=nn.LayerNorm(WIDTH))


@each_mode(["3", "3 tight"])
def test_a_hook_may_hold_a_parameter_from_outside_the_forward_and_across_another_engines_step(mode):
    def check():
        other = Recipe().engine(mode)

        def micro(net, backward, turn):
            norm = unwrap(net).norm
            with keeping_parameters():
                hidden = net(turn.x)
                with GatheredParameters(norm.parameters(), enabled=turn.step == 1):
                    hidden = F.layer_norm(hidden, (WIDTH,), norm.weight, norm.bias)
            if net is not unwrap(net):
                Recipe().train(other, [turn.step])
            backward(loss_of(hidden))

        Recipe(with_norm, micro).check(mode)

    on_ranks(check)


@each_mode(["3 tight"])
def test_collected_garbage_does_not_hide_that_a_recomputation_holds_a_frozen_weight(mode):
    def build():
        body = nn.Sequential(linear(), nn.LayerNorm(WIDTH).requires_grad_(False), linear(), linear())
        return Net(lambda m, x: m.head(checkpoint(m.body, x, use_reentrant=False)), body=body, head=linear())

    def collect(_):
        gc.collect(0)

    def micro(net, backward, turn):
        gc.disable()
        output = net(turn.x)
        cycle = [*net.parameters(), *net.parameters()]
        cycle.append(cycle)
        del cycle
        output.register_hook(collect)
        backward(loss_of(output))

    on_ranks(Recipe(build, micro).check, mode)


def gated(bias: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return (x * bias).tanh()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@each_mode(["3 tight"])
def test_a_registered_external_parameter_is_whole_for_a_scripted_function(mode):
    def check():
        scripted = torch.jit.script(gated)

        def forward(self, x):
            x = self.b(self.a(x))
            return scripted(self.a.bias, x)

        def register(module, optimizer, step):
            register_external_parameter(module, module.a.bias)

        Recipe(lambda: Net(forward, a=linear(), b=linear()), before_step=register).check(mode)

    on_ranks(check)


@each_mode(["3 tight"])
def test_a_plain_backward_is_still_divided_after_a_trip_through_another_dtype(mode):
    def trip(module, optimizer, step):
        with GatheredParameters(module.parameters()):
            module.double().float()

    def micro(net, backward, turn):
        (backward if net is unwrap(net) else torch.Tensor.backward)(loss_of(net(turn.x)))

    on_ranks(Recipe(micro=micro, before_step=trip, gas=2).check, mode)


@each_mode(["3 tight"])
def test_the_model_of_a_dropped_engine_gets_its_gradients(mode):
    def check():
        module = Recipe().train(Recipe().engine(mode)).module
        loss_of(module(noise(4, WIDTH))).backward()
        assert all(param.grad is not None for param in module.parameters())

    on_ranks(check)


@each_mode(["3 tight", "3 mixed"])
def test_a_forward_may_average_one_childs_weights_into_anothers(mode):
    def through_data(targets, sources):
        for target, source in zip(targets, sources, strict=True):
            target.data.mul_(0.5).add_(source.data, alpha=0.5)

    def at_once(targets, sources):
        torch._foreach_lerp_(targets, sources, 0.5)

    def forward(average, self, x):
        with torch.no_grad():
            average(list(self.key.parameters()), list(self.query.parameters()))
            key = self.key(x)
        return self.query(x) + key

    def build(average):
        return Net(functools.partial(forward, average), query=mlp(), key=mlp().requires_grad_(False))

    def check():
        for average in (through_data, at_once):
            recipe = Recipe(functools.partial(build, average))
            # The usual oracle would run the forward, and so the average, once for each rank.
            found, expected = (whole_weights(recipe.train(recipe.engine(m))) for m in (mode, "0"))
            assert_same(found, expected, atol=1e-6)

    on_ranks(check)
