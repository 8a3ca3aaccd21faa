import pytest
import torch
from oracle import (
    STAGES,
    WIDTH,
    Net,
    Recipe,
    assert_same,
    each_mode,
    linear,
    loss_of,
    mlp,
    on_ranks,
    whole_weights,
)
from torch import nn

from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad

HALVES = [torch.bfloat16, torch.float16]


def fp16(**settings):
    return Recipe(dtype=torch.float16, config={"fp16": {"enabled": True, **settings}})


def times(factor):
    return lambda net, backward, turn: backward(factor * loss_of(net(turn.x)))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@each_mode(STAGES)
def test_16_bit_training_matches_a_loop_with_fp32_masters(mode, dtype, transport):
    on_ranks(Recipe(dtype=dtype, gas=2).check, mode, world=3)


@each_mode(STAGES, dtype=HALVES)
def test_updates_too_small_for_16_bits_add_up_in_the_masters(mode, dtype):
    def check():
        build = lambda: Net(lambda self: self.weight.sum(), weight=nn.Parameter(torch.ones(9)))
        micro = lambda net, backward, turn: backward(net().float() / 8)
        recipe = Recipe(build, micro, optimizer=lambda params: torch.optim.SGD(params, 2.0**-11), dtype=dtype)
        engine = recipe.train(recipe.engine(mode))
        assert_same(safe_get_full_fp32_param(engine.module.weight), torch.full((9,), 1 - 3 * 2.0**-14))
        assert_same(whole_weights(engine)["weight"], torch.ones(9, dtype=dtype))

    on_ranks(check)


@each_mode(STAGES)
def test_parameters_are_cast_and_buffers_and_integers_are_not(mode):
    def check():
        module = mlp()
        module.register_buffer("table", torch.rand(5))
        module.codes = nn.Parameter(torch.arange(9), requires_grad=False)
        module[0].requires_grad_(False)
        Recipe(dtype=torch.bfloat16).engine(mode, module)
        assert {param.dtype for layer in module for param in layer.parameters()} == {torch.bfloat16}
        assert (module.table.dtype, module.codes.dtype) == (torch.float32, torch.int64)

    on_ranks(check)


@each_mode(STAGES, dtype=HALVES)
def test_batch_norm_trains_in_16_bits(mode, dtype):
    def check():
        build = lambda: nn.Sequential(linear(bias=False), nn.BatchNorm1d(WIDTH), nn.Tanh(), linear())
        recipe = Recipe(build, dtype=dtype)
        recipe.compare(recipe.train(recipe.engine(mode)), recipe.but(build=lambda: build().to(dtype)).plain().train())

    on_ranks(check)


@each_mode(STAGES)
def test_the_loss_scale_rescues_gradients_that_fp16_cannot_hold(mode):
    def check():
        recipe = fp16(loss_scale=2.0**28).but(micro=times(2.0**-30), steps=1)
        engine = recipe.train(recipe.engine(mode))
        expected = Recipe(steps=1).plain().train().norms[0] * 2.0**-30
        assert engine.get_global_grad_norm() == pytest.approx(expected, rel=0.01, abs=0)
        assert engine.optimizer.cur_scale == 2.0**28

    on_ranks(check)


@each_mode(STAGES)
def test_the_dynamic_scale_falls_after_the_hysteresis_and_grows_after_the_window(mode):
    def check():
        recipe = fp16(initial_scale_power=8, hysteresis=2, loss_scale_window=2)
        engine, history, clean = recipe.engine(mode), [], [0, 4, 5, 6]
        for step in range(7):
            overflows = step not in clean and engine.global_rank == 1
            recipe.but(micro=times(1e9 if overflows else 1)).train(engine, [step])
            assert engine.optimizer.overflow == (step not in clean)
            history.append(engine.optimizer.cur_scale)
        assert history == [256, 256, 128, 64, 64, 128, 128]
        assert (engine.global_steps, engine.skipped_steps) == (7, 3)
        recipe.compare(engine, recipe.plain().train(clean))

    on_ranks(check)


@each_mode(["0", "3"])
def test_overflow_at_the_lowest_scale_is_an_error(mode):
    def check():
        recipe = fp16(initial_scale_power=1, hysteresis=1, min_loss_scale=1).but(micro=times(1e9))
        engine = recipe.train(recipe.engine(mode), [0])
        with pytest.raises(FloatingPointError, match="minimum"):
            recipe.train(engine, [1])

    on_ranks(check)


@each_mode(["0", "3"])
def test_auto_cast_casts_floating_inputs_at_any_depth(mode):
    def check():
        forward = lambda self, batch: self.layer(batch["x"][0])[batch["rows"]]
        engine = fp16(auto_cast=True).engine(mode, Net(forward, layer=linear()))
        x = Recipe().turn(engine, 0).x
        assert engine({"x": [x], "rows": torch.tensor([1])}).dtype == torch.float16

    on_ranks(check)


@each_mode(dtype=HALVES)
def test_torch_autocast_keeps_fp32_weights_and_matches_a_plain_autocast_loop(mode, dtype):
    def under_autocast(net, backward, turn):
        with torch.autocast(turn.x.device.type, dtype):
            output = net(turn.x)
        backward(loss_of(output))

    def check():
        section = {"enabled": True, "dtype": str(dtype).removeprefix("torch.")}
        recipe = Recipe(config={"torch_autocast": section, "fp16": {"initial_scale_power": 8}}, tolerance=5e-3)
        engine = recipe.train(recipe.engine(mode))
        assert engine(recipe.turn(engine, 0).x).dtype == dtype
        recipe.compare(engine, recipe.but(micro=under_autocast).plain().train())

    on_ranks(check)


@each_mode(STAGES)
def test_gradients_add_up_in_fp32_when_asked_to(mode, transport):
    def check():
        build = lambda: Net(lambda self: self.weight.sum(), weight=nn.Parameter(torch.ones(9)))
        recipe = Recipe(build, dtype=torch.bfloat16, gas=4, config={"data_types": {"grad_accum_dtype": "fp32"}})
        engine = recipe.engine(mode)
        for size in (1.0, 2.0**-10, 2.0**-10):  # In bf16 the first would swallow the others.
            engine.backward(size * engine(), scale_wrt_gas=False)
            engine.step()
        assert_same(safe_get_full_grad(engine.module.weight), torch.full((9,), 1 + 2.0**-9))

    on_ranks(check)


@each_mode(STAGES)
def test_gradients_may_travel_in_another_dtype(mode, transport):
    def check():
        Recipe(config={"communication_data_type": "bf16"}, tolerance=0.02).check(mode)
        Recipe(config={"communication_data_type": "fp32"}, dtype=torch.bfloat16).check(mode)

    on_ranks(check)
