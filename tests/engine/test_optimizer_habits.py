"""What programs do inside and around the optimizer's step: clipping, hooks, and loops over its groups and state."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from oracle import (
    WIDTH,
    Recipe,
    assert_same,
    labelled,
    logged,
    loss_of,
    noise,
    on_ranks,
    one_pass,
    sgd,
    unwrap,
    whole_weights,
)
from torch import nn, optim

from deepspeed.ops.adam import FusedAdam
from deepspeed.runtime.zero.utils import ZeRORuntimeException

BF16 = torch.bfloat16
adamw = functools.partial(optim.AdamW, lr=0.02, eps=0.01)


def grouped(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def check_all(variants):
    def check():
        for index, (recipe, mode) in enumerate(variants):
            with labelled(index), logged() as messages:
                recipe.check(mode)
                assert not [message for message in messages if "during" in message]

    on_ranks(check)


def with_pre_hook(hook, make=sgd):
    def hooked(params):
        optimizer = make(params)

        def call(*_):
            hook(optimizer)

        optimizer.register_step_pre_hook(call)
        return optimizer

    return hooked


def clip_each(optimizer):
    for param in grouped(optimizer):
        if param.grad is not None:
            nn.utils.clip_grad_norm_(param, 0.02)


def clip_all(optimizer):
    nn.utils.clip_grad_norm_(grouped(optimizer), 0.05)


def clip_values(optimizer):
    nn.utils.clip_grad_value_(grouped(optimizer), 0.005)


def in_step(change):
    class Clipping(optim.SGD):
        def step(self):
            change(self)
            super().step()

    return functools.partial(Clipping, lr=1.0)


def test_clipping_inside_a_step():
    def of_the_model(params):
        return with_pre_hook(lambda _: nn.utils.clip_grad_norm_(params, 0.05))(params)

    check_all(
        [
            (Recipe(optimizer=in_step(clip_each), dtype=BF16), "0"),
            (Recipe(optimizer=in_step(clip_each)), "2"),
            (Recipe(optimizer=in_step(clip_values)), "3"),
            (Recipe(optimizer=with_pre_hook(clip_each)), "1"),
            (Recipe(optimizer=with_pre_hook(clip_all, functools.partial(FusedAdam, lr=0.02, eps=0.01))), "2"),
            (Recipe(optimizer=of_the_model), "3 tight"),
        ]
    )


def test_edits_through_the_groups_reach_the_model_and_all_ranks():
    def through_data(module, optimizer, step):
        with torch.no_grad():
            module[0].weight.clamp_(-0.2, 0.2)  # The next edit must start from this one.
        for param in grouped(optimizer):
            param.data.mul_(0.5)

    def in_place(module, optimizer, step):
        with torch.no_grad():
            for param in grouped(optimizer):
                param *= 0.5

    def swapping(module, optimizer, step):
        for param in grouped(optimizer):
            kept = param.data
            param.data = torch.zeros_like(kept)
            param.data = kept * 0.5

    def expected(edit):
        """The oracle's own masters pass their edits on only in a step, so it halves the model."""

        def before_step(module, optimizer, step):
            if hasattr(optimizer, "loss_scaler"):
                return edit(module, optimizer, step)
            if edit is through_data:
                module[0].weight.data.clamp_(-0.2, 0.2)
            for param in module.parameters():
                param.data.mul_(0.5)

        return before_step

    cases = [(through_data, "0", BF16), (through_data, "3 mixed", BF16), (in_place, "1", torch.float32)]
    cases += [(in_place, "2", BF16), (swapping, "3 tight", torch.float32)]
    check_all([(Recipe(before_step=expected(edit), dtype=dtype), mode) for edit, mode, dtype in cases])


def test_a_direct_call_of_the_model_sees_an_edit_through_the_groups():
    def run(mode):
        recipe = Recipe(dtype=BF16, steps=1)
        engine = recipe.train(recipe.engine(mode))
        plain = recipe.plain().module
        x = noise(4, WIDTH).to(BF16)
        for value in 0.25, -0.125:
            for param in [*grouped(engine.optimizer), *plain.parameters()]:
                param.data.fill_(value)
            with torch.no_grad():
                assert_same(engine.module(x), plain(x))

    on_ranks(lambda: [run(mode) for mode in ("0", "2", "3 tight", "3 mixed")])


@pytest.mark.parametrize("use", ["forward", "state_dict"])
def test_one_rank_alone_sees_all_ranks_edits_through_the_groups(use):
    def run(mode):
        recipe = Recipe(dtype=BF16, steps=1)
        engine = recipe.train(recipe.engine(mode))
        plain = recipe.plain().module
        x = noise(4, WIDTH).to(BF16)
        for param in [*grouped(engine.optimizer), *plain.parameters()]:
            param.data.fill_(0.25)
        if use == "state_dict" and mode.startswith("3"):
            dist.barrier()  # A lone read of sharded weights does not wait for the other ranks' edits.
        if dist.get_rank() == 0 and use == "forward":
            with torch.no_grad():
                assert_same(engine.module(x), plain(x))
        elif dist.get_rank() == 0:
            assert_same({key: value + 0 for key, value in engine.module.state_dict().items()}, plain.state_dict())
        dist.barrier()

    on_ranks(lambda: [run(mode) for mode in ("0", "2", "3 tight", "3 mixed")])


def test_freezing_through_the_groups():
    def freeze(module, optimizer, step):
        first, second = grouped(optimizer)[:2]
        assert first.requires_grad == module[0].weight.requires_grad == (step != 2)
        first.requires_grad = step != 1
        second.requires_grad_(step < 2)

    check_all([(Recipe(before_step=freeze, steps=4), mode) for mode in ("2", "3 tight")])


def test_state_can_be_dropped_by_the_models_parameter():
    def reset(module, optimizer, step):
        if step == 2:
            optimizer.state.pop(module[0].weight, None)
            del optimizer.state[module[2].weight]
            optimizer.state[module[4].weight] = {}
            assert len(copy.deepcopy(optimizer.state)) == len(optimizer.state)

    check_all([(Recipe(optimizer=adamw, before_step=reset, steps=4), mode) for mode in ("2", "3 tight")])


def test_a_post_hook_sees_and_edits_the_updated_model():
    def run(mode):
        recipe = Recipe(optimizer=adamw, dtype=BF16)
        engine = recipe.engine(mode)
        plain = recipe.plain()
        seen = []

        def constrain(*_):
            engine.module[0].weight.clamp_(-0.1, 0.1)
            seen.append(engine.module[2].weight.clone())

        engine.client_optimizer.register_step_post_hook(constrain)
        for step in range(recipe.steps):
            plain.train([step]).module[0].weight.data.clamp_(-0.1, 0.1)
        recipe.compare(recipe.train(engine), plain)
        assert_same(seen[-1], whole_weights(engine)["2.weight"])

    on_ranks(lambda: [run(mode) for mode in ("0", "2", "3 tight")])


def test_a_hook_may_log_the_largest_gradient_and_a_step_may_be_compiled():
    def log(optimizer):
        return [param.grad.abs().max() for param in grouped(optimizer) if param.grad is not None]

    decay = torch.compile(lambda param: param.mul_(0.9), backend="eager", fullgraph=True, dynamic=True)

    @torch.no_grad()
    def compiled(optimizer):
        decay(grouped(optimizer)[0])

    def check():
        Recipe(optimizer=with_pre_hook(log)).check("2")
        Recipe(optimizer=in_step(compiled)).check("2")

    on_ranks(check)


def test_other_ways_to_drop_a_gradient():
    def second_optimizer(net, backward, turn):
        one_pass(net, backward, turn)
        optim.SGD(unwrap(net)[2].parameters()).zero_grad()

    def through_the_groups(net, backward, turn):
        one_pass(net, backward, turn)
        params = list(net.parameters()) if net is unwrap(net) else grouped(net.optimizer)
        params[2].grad = None

    check_all([(Recipe(micro=second_optimizer), "2"), (Recipe(micro=through_the_groups), "3")])


def test_what_has_no_effect_or_another_one_is_named():
    def centre(optimizer):
        for param in grouped(optimizer):
            if param.dim() > 1:
                param.grad -= param.grad.mean(1, keepdim=True)

    def normalize(optimizer):
        for param in grouped(optimizer):
            param.grad = None if param.grad is None else param.grad / param.grad.square().sum().sqrt()

    def replaced(params, make=adamw, change=normalize):
        optimizer = make(params)
        step = optimizer.step
        optimizer.step = lambda **arguments: (change(optimizer), step(**arguments))
        return optimizer

    def reads_gradients(optimizer):
        return [param.grad for param in grouped(optimizer)]

    def decays_the_model(params):
        return with_pre_hook(lambda _: params[0].mul_(0.9))(params)

    def reads_after_backward(net, backward, turn):
        one_pass(net, backward, turn)
        reads_gradients(net.optimizer)

    def assigns(net, backward, turn):
        params = list(net.parameters())
        for param, grad in zip(params, torch.autograd.grad(loss_of(net(turn.x)), params), strict=True):
            param.grad = grad

    def replaces(net, backward, turn):
        one_pass(net, backward, turn)
        net.module[0].bias.grad = torch.zeros_like(net.module[0].bias)

    def halves(module, optimizer, step):
        grouped(optimizer)[0].data.mul_(0.5)

    def halves_twice(module, optimizer, step):
        halves(module, optimizer, step)
        module[0].weight.data.mul_(0.5)

    variants = [
        (Recipe(optimizer=with_pre_hook(centre, adamw)), "centre() in"),
        (Recipe(optimizer=replaced), "flat ranges"),
        (Recipe(optimizer=functools.partial(replaced, make=FusedAdam, change=reads_gradients)), "finds None"),
        (Recipe(optimizer=decays_the_model, dtype=BF16), "uses the model's own parameters"),
        (Recipe(micro=reads_after_backward), "safe_get_full_grad"),
        (Recipe(before_step=lambda module, optimizer, step: optimizer.state[module[0].weight]), "optimizer_state()"),
        (Recipe(micro=assigns, dtype=torch.float16), "divides every gradient by the loss scale"),
        (Recipe(micro=replaces), "the two are added"),
        (Recipe(optimizer=optim.Adafactor, before_step=halves), "has no effect"),
        (Recipe(before_step=halves_twice, dtype=BF16), "one of the edits is lost"),
    ]

    def check():
        for recipe, words in variants:
            with logged() as messages:
                recipe.train(recipe.engine("2"), [0])
            assert dist.get_rank() or any(words in message for message in messages), words

    on_ranks(check)


def test_an_optimizer_that_walks_the_model_is_refused():
    class OverModel(optim.Optimizer):
        def __init__(self, module):
            super().__init__(module.parameters(), {})
            self.module = module

        @torch.no_grad()
        def step(self):
            for param in self.module.parameters():
                if param.grad is not None:
                    param -= 0.1 * param.grad

    def check():
        config = {"zero_allow_untested_optimizer": True}
        recipe = Recipe(optimizer=OverModel, trained=lambda module: module, dtype=BF16, config=config)
        for mode in "0", "3":
            with pytest.raises(ZeRORuntimeException, match="OverModel looks for gradients on the model's own"):
                recipe.train(recipe.engine(mode))

    on_ranks(check)
