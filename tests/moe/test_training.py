"""Experts under every stage, against one process that has them all."""

import pytest
import torch
import torch.distributed as dist
from moe.kit import compare, engine_for, one_pass, own_share, real_moe, recipe_for
from oracle import (
    STAGES,
    Net,
    Recipe,
    assert_same,
    each_mode,
    linear,
    loss_of,
    on_ranks,
    unwrap,
    whole_weights,
)
from torch.utils.checkpoint import checkpoint

import deepspeed
from deepspeed.moe.utils import configure_moe_param_groups
from deepspeed.runtime.utils import clip_grad_norm_
from deepspeed.utils import groups, safe_get_full_fp32_param, safe_get_full_grad


def check(recipe, mode, ep_sizes, world=2, tolerance=2e-5, options=(), **config):
    def rank():
        engine = recipe.train(engine_for(recipe, mode, ep_sizes, options, **config))
        compare(engine, recipe.plain().train(), tolerance)

    on_ranks(rank, world=world)


@each_mode(world=[4, 4, 2])
def test_every_stage(mode, world, transport):
    ep_sizes = (2, 4) if world == 4 else (2, 1)
    options = {"k": 2, "min_capacity": 1, "use_residual": True}
    check(recipe_for(**options).but(gas=2, steps=2), mode, ep_sizes, world, options=options)


@each_mode(["1", "3 tight"])
def test_neighbours_may_hold_the_same_experts(mode):
    recipe = recipe_for(drop_tokens=False).but(trained=lambda net: configure_moe_param_groups(net.parameters()))

    def rank():
        engine = engine_for(recipe, mode, (2, 2), {"drop_tokens": False}, use_data_before_expert_parallelism=True)
        places = groups._get_expert_parallel_rank("ep_size_2"), groups._get_expert_data_parallel_rank("ep_size_2")
        assert places == divmod(dist.get_rank(), 2)
        compare(recipe.train(engine), recipe.plain().train())

    on_ranks(rank, world=4)


@each_mode(STAGES)
def test_ranks_that_have_or_get_no_tokens(mode, transport):
    def micro(net, backward, turn):
        same = turn.x[:1].expand(4, -1)  # One expert gets them all.
        loss, aux = net(same if turn.rank == turn.step % 4 else same[:0])
        backward(loss + aux)

    check(recipe_for().but(micro=micro), mode, (4, 2), world=4)


@each_mode(STAGES[:3], plain_backward=[False, True])
def test_ranks_that_use_different_dense_layers(mode, plain_backward, transport):
    def micro(net, backward, turn):
        parts, x, skipped = unwrap(net), turn.x, (turn.rank + turn.step) % 3
        x = parts.a(x.requires_grad_() if skipped == 0 else parts.inner(x))[0]
        x = x if skipped == 1 else parts.outer(x)
        x = x + parts.b(x)[0] if turn.rank < 2 or turn.step else x  # One group of experts skips a whole layer.
        loss = loss_of(x if skipped == 2 else parts.outer(x))
        loss.backward() if plain_backward and net is not parts else backward(loss)

    check(recipe_for().but(micro=micro, gas=2, zero={"reduce_bucket_size": 10}), mode, (2, 2), world=4)


@each_mode(STAGES[:3])
def test_a_rank_with_no_tokens_and_no_graph(mode):
    def micro(net, backward, turn):
        parts = unwrap(net)
        output, aux, _ = parts.a(parts.inner(turn.x) if turn.rank else turn.x[:0])
        backward(output.sum() + aux)

    check(recipe_for().but(micro=micro), mode, (2, 2))


@each_mode(["2"])
def test_stage_2_holds_few_whole_gradients_between_exchanges(mode):
    def rank():
        dense = torch.nn.Sequential(*(linear() for _ in range(12)))
        module = Net(lambda net, x: net.moe(net.dense(x))[0], dense=dense, moe=real_moe(2))
        engine = (recipe := Recipe(zero={"reduce_bucket_size": 42})).engine(mode, module)
        held, buckets = [], engine.sharding.reducer.buckets
        for layer in dense:
            layer.weight.register_hook(lambda _: held.append(sum(each.buffer is not None for each in buckets)))
        recipe.train(engine)
        assert len(held) == 36 and max(held) <= 3

    on_ranks(rank)


@each_mode(["0"])
def test_compiled_and_clipped_by_hand(mode):
    def micro(net, backward, turn):
        one_pass(net, backward, turn)
        norms.append(clip_grad_norm_(net.parameters(), 0.3).item())

    def rank():
        recipe = recipe_for()
        engine = engine_for(recipe.but(clip=0), mode, (2, 1))
        engine.compile("eager")
        recipe.but(micro=micro).train(engine)
        assert_same(norms, (plain := recipe.plain().train()).norms, rtol=1e-5)
        assert_same(engine.module.outer.state_dict(), plain.module.outer.state_dict(), atol=2e-5)

    norms = []
    on_ranks(rank)


@each_mode(["3"])
def test_zero_init_leaves_each_rank_its_own_experts(mode):
    def rank():
        torch.manual_seed(dist.get_rank())
        experts = (layer := real_moe(2)).deepspeed_moe.experts
        before = whole_weights(experts)
        deepspeed.zero.Init(module=layer)
        Recipe().engine(mode, layer)
        assert_same(whole_weights(experts), before)
        with deepspeed.zero.Init(dtype=torch.bfloat16):
            layer = real_moe(2)
        assert {param.dtype for param in layer.parameters()} == {torch.bfloat16}
        layer = real_moe(2)
        layer.tied = layer.deepspeed_moe.experts.deepspeed_experts[0][0].weight
        with pytest.raises(NotImplementedError, match="tied is an expert's"):
            Recipe().engine(mode, layer)

    on_ranks(rank)


@each_mode(STAGES, dtype=[torch.bfloat16, torch.float16], tolerance=[0.008, 0.001])
def test_16_bits(mode, dtype, tolerance):
    recipe = recipe_for(k=4).but(dtype=dtype, gas=2, steps=5)  # With every expert chosen, rounding changes no route.
    check(recipe, mode, (2, 2), tolerance=tolerance, options={"k": 4})


@each_mode(STAGES)
def test_an_overflow_in_one_expert_skips_the_step_everywhere(mode):
    def rank():
        recipe = recipe_for().but(dtype=torch.float16)
        engine = engine_for(recipe, mode, (2, 2))
        before = whole_weights(engine)
        weight = engine.module.a.deepspeed_moe.experts.deepspeed_experts[0][0].weight
        weight.register_hook(lambda grad: grad + (torch.inf if dist.get_rank() else 0))
        assert recipe.train(engine, [0]).skipped_steps == 1
        assert_same(whole_weights(engine), before)

    on_ranks(rank)


@each_mode([*STAGES, "3 tight"], reentrant=[False, True])
def test_recomputation_and_gradients_that_are_reduced_twice(mode, reentrant):
    def micro(net, backward, turn):
        one_pass(net, backward, turn)
        loss, aux = checkpoint(net, -turn.x.requires_grad_(), use_reentrant=reentrant)
        backward(loss + aux)

    check(recipe_for().but(micro=micro, steps=2), mode, (2, 2), world=4)


@pytest.mark.parametrize(
    "changes",
    [
        {"under_init": True},
        {"zero": {"zero_hpz_partition_size": 2}},
        {"zero": {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}},
    ],
)
@each_mode(["3 mixed"])
def test_other_features_of_stage_3(mode, changes):
    check(recipe_for().but(steps=2, **changes), mode, (2, 4), world=4)


@each_mode(["0", "2", "3 tight"])
def test_frozen_and_thawed_experts(mode):
    def freeze(module, optimizer, step):
        module.a.deepspeed_moe.experts.requires_grad_(step > 0)

    def rank():
        recipe = recipe_for().but(before_step=freeze)
        trained = lambda module: freeze(module, None, 0) or list(module.parameters())
        compare(recipe.train(engine_for(recipe.but(trained=trained), mode, (2, 2))), recipe.plain().train())

    on_ranks(rank, world=4)


@each_mode(["0", "2", "3 tight"])
def test_each_rank_reads_and_edits_its_own_experts(mode):
    def rank():
        recipe, me = recipe_for(), dist.get_rank()
        engine, plain = engine_for(recipe, mode, (2, 2)), recipe.plain()
        name = "a.deepspeed_moe.experts.deepspeed_experts.1.0.weight"
        weight = engine.module.get_parameter(name)
        one_pass(engine, engine.backward, recipe.turn(engine, 0))
        for other in range(4):
            one_pass(plain.module, plain.backward, recipe.turn(engine, 0)._replace(rank=other))
        expected = own_share(plain.module.state_dict(keep_vars=True), engine.module)[name]
        assert_same(safe_get_full_grad(weight), expected.grad, atol=1e-6)
        engine.step()
        with deepspeed.zero.GatheredParameters(weight), torch.no_grad():
            weight.fill_(me % 2)
        assert safe_get_full_fp32_param(weight).unique().item() == me % 2
        with deepspeed.zero.GatheredParameters(weight, modifier_rank=3), torch.no_grad():
            weight.add_(5 * (me == 3))
        assert safe_get_full_fp32_param(weight).unique().item() == 6 * (me % 2)
        recipe.train(engine, [1])

    on_ranks(rank, world=4)
