"""Gradients that come many times, late, by hand, or never."""

import concurrent.futures

import pytest
import torch
from oracle import (
    STAGES,
    Net,
    Recipe,
    assert_same,
    each_mode,
    linear,
    loss_of,
    mlp,
    on_ranks,
    one_pass,
    unwrap,
    whole_weights,
)
from torch.utils.checkpoint import checkpoint

from deepspeed.zero import GatheredParameters

pytestmark = pytest.mark.usefixtures("transport")


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
@pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "non-reentrant"])
@each_mode()
def test_a_shared_block_is_recomputed_many_times_also_in_a_nest(mode, reentrant, frozen):
    def forward(self, x):
        again = lambda function, x: checkpoint(function, x, use_reentrant=reentrant)
        x = again(self.block, self.block(self.first(x)))
        return self.last(again(lambda x: x + again(self.block, x) @ self.first.weight, x))

    on_ranks(
        Recipe(
            lambda: Net(forward, first=linear(), block=mlp().requires_grad_(not frozen), last=linear()), gas=2
        ).check,
        mode,
    )


def several_forwards(net, backward, turn):
    backward(loss_of(net(turn.x) - net(net(turn.x.flip(0)))))


def retained_graph(net, backward, turn):
    output = net(turn.x)
    backward(loss_of(output), retain_graph=True)
    backward(output.abs().mean())


def interleaved(net, backward, turn):
    first, second = loss_of(net(turn.x)), loss_of(net(-turn.x))
    backward(first)
    net(turn.x)  # A graph that is never used.
    backward(second)


def gradient_penalty(net, backward, turn):
    x = turn.x.requires_grad_()
    output = net(x)
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    backward(loss_of(output) + slope.square().mean())


def adversarial_input(net, backward, turn):
    x = turn.x.requires_grad_()
    (slope,) = torch.autograd.grad(loss_of(net(x)), x)
    backward(loss_of(net(x.detach() + slope)))


def meta_learning(net, backward, turn):
    params = dict(unwrap(net).named_parameters())
    grads = torch.autograd.grad(loss_of(net(turn.x)), list(params.values()), create_graph=True)
    adapted = {name: params[name] - 0.1 * grad for name, grad in zip(params, grads, strict=True)}
    backward(loss_of(torch.func.functional_call(unwrap(net), adapted, turn.x)))


def gathered_in_between(net, backward, turn):
    loss = loss_of(net(turn.x))
    with GatheredParameters(net.parameters(), modifier_rank=[None, 0][turn.step % 2]), torch.no_grad():
        net(turn.x)
    backward(loss)


def whole_model_recomputed(net, backward, turn):
    backward(loss_of(checkpoint(unwrap(net), turn.x.requires_grad_(), use_reentrant=bool(turn.step % 2))))


def activations_on_the_host(net, backward, turn):
    with torch.autograd.graph.save_on_cpu():
        loss = loss_of(net(turn.x))
    backward(loss)


def anomaly_detection(net, backward, turn):
    with torch.autograd.set_detect_anomaly(True):
        one_pass(net, backward, turn)


def in_another_thread(net, backward, turn):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(one_pass, net, backward, turn).result()


def hooks_on_parameters(net, backward, turn):
    with unwrap(net)[2].weight.register_hook(torch.Tensor.tril):
        one_pass(net, backward, turn)


def assigned_by_hand(net, backward, turn):
    params = list(net.parameters())
    grads = torch.autograd.grad(loss_of(net(turn._replace(rank=0).x)), params)
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad


@pytest.mark.parametrize(
    "micro",
    [
        several_forwards,
        retained_graph,
        interleaved,
        gradient_penalty,
        adversarial_input,
        meta_learning,
        gathered_in_between,
        whole_model_recomputed,
        activations_on_the_host,
        anomaly_detection,
        in_another_thread,
        hooks_on_parameters,
        assigned_by_hand,
    ],
)
@each_mode()
def test_loops(mode, micro):
    on_ranks(Recipe(micro=micro).check, mode)


class LossWithItsOwnBackward(torch.autograd.Function):
    """As fused losses do, to free the logits at once."""

    @staticmethod
    def forward(ctx, head, x):
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            loss = loss_of(head(x))
        loss.backward()
        ctx.slope = x.grad
        return loss.detach()

    @staticmethod
    def backward(ctx, grad):
        return None, grad * ctx.slope


@each_mode()
def test_a_backward_inside_the_forward(mode):
    def recipe(loss):
        build = lambda: Net(lambda self, x: loss(self.head, self.body(x)), body=mlp(), head=linear())
        return Recipe(build, lambda net, backward, turn: backward(net(turn.x)), gas=2)

    fused, usual = recipe(LossWithItsOwnBackward.apply), recipe(lambda head, x: loss_of(head(x)))
    on_ranks(lambda: usual.compare(fused.train(fused.engine(mode))))


@each_mode()
def test_a_parameter_without_a_gradient_is_neither_updated_nor_decayed(mode):
    def forward(self, x, step):
        return self.once(self.body(x)) if step == 1 else self.body(x) + 0 * self.zero(x)

    def check():
        build = lambda: Net(forward, never=linear(), once=linear(), zero=linear(), body=mlp())
        recipe = Recipe(build, lambda net, backward, turn: backward(loss_of(net(turn.x, turn.step))), steps=4)
        adam = {"optimizer": {"type": "AdamW", "params": {"lr": 0.05, "weight_decay": 0.5}}}
        twin = lambda params: torch.optim.AdamW(params, 0.05, weight_decay=0.5)
        for variant in (recipe, recipe.but(config=adam, optimizer=twin, tolerance=1e-3)):
            engine = variant.train(variant.engine(mode))
            variant.compare(engine)
            assert_same(whole_weights(engine.module.never), whole_weights(variant.model().never))

    on_ranks(check)


@each_mode(STAGES)
def test_an_activation_that_was_changed_in_place_is_still_an_error(mode):
    def check():
        engine = Recipe(lambda: Net(lambda self, x: self.layer(x).exp().mul_(2), layer=linear())).engine(mode)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            one_pass(engine, engine.backward, Recipe().turn(engine, 0))

    on_ranks(check)
