"""What each rank really holds, counted from the storages under its tensors."""

import pytest
import torch
from oracle import Net, Recipe, each_mode, labelled, loss_of, noise, on_ranks
from storages import live_bytes
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import deepspeed
from deepspeed.zero import ZeroParamStatus

SIDE, DEPTH = 100, 12  # A layer is below the size from which idle buffers are pooled, so only live ones count.
LAYER = SIDE * SIDE
MODEL = DEPTH * LAYER
pytestmark = pytest.mark.usefixtures("transport")


def stack():
    return nn.Sequential(*(nn.Linear(SIDE, SIDE, bias=False) for _ in range(DEPTH)))


def micro(net, backward, turn):
    backward(loss_of(net(noise(2, SIDE).to(turn.dtype))))


STACK = Recipe(stack, micro, optimizer=torch.optim.AdamW, zero={"reduce_bucket_size": LAYER})


@pytest.mark.parametrize("world", [2, 4])
@each_mode(["0", "1", "2", "3"])
def test_each_stage_holds_the_bytes_that_it_promises(mode, world):
    def check():
        for dtype, weight, state in ((torch.float32, 4, 8), (torch.bfloat16, 2, 12)):
            recipe, before = STACK.but(dtype=dtype, steps=1), live_bytes()
            engine = recipe.train(recipe.engine(mode))
            micro(engine, engine.backward, recipe.turn(engine, 0))
            expected = {"0": 2 * weight + state, "3": (2 * weight + state) / world}
            expected = expected.get(mode, weight + (weight + state) / world)
            assert (live_bytes() - before) / MODEL == pytest.approx(expected, rel=0.05), dtype
            engine.destroy()
            del engine

    on_ranks(check, world=world)


@each_mode(["1", "2", "3"])
def test_only_stage_1_holds_whole_gradients_inside_a_window(mode):
    def check():
        recipe = STACK.but(gas=2, zero={**STACK.zero, "max_reuse_distance": 0})  # Or the weights stay gathered.
        engine = recipe.engine(mode)
        before = live_bytes()
        micro(engine, engine.backward, recipe.turn(engine, 0))
        assert (live_bytes() - before) / MODEL == pytest.approx(4 if mode == "1" else 2, rel=0.05)

    on_ranks(check)


def layers_gathered(recipe, loss=lambda engine: loss_of(engine(noise(2, SIDE)))):
    """The most layers' worth of memory beyond the shards during a forward, and what is left at its end."""
    engine, seen = recipe.engine("3"), []
    for _ in range(2):
        engine.backward(loss(engine))
        engine.step()
    before = live_bytes()
    for layer in engine.module[3::4]:
        layer.register_forward_pre_hook(lambda *_: seen.append(live_bytes()))
    kept = loss(engine)
    most, left = max(seen) - before, live_bytes() - before
    engine.backward(kept)
    engine.step()
    assert live_bytes() - before < LAYER
    return round(most / (4 * LAYER)), round(left / (4 * LAYER))


EVERYTHING = 10 * DEPTH


@pytest.mark.parametrize(
    "live, reuse, prefetch, most, left",
    [
        (0, 0, 0, 1, 0),
        (EVERYTHING, 0, 0, 1, 0),
        (EVERYTHING, 0, 3, 4, 0),
        (2, 0, 3, 2, 0),
        (3, EVERYTHING, 0, 3, 3),
        (EVERYTHING, 5, 0, 3, 3),
        (EVERYTHING, EVERYTHING, 3, DEPTH, DEPTH),
    ],
)
def test_the_live_reuse_and_prefetch_limits_bound_what_is_gathered(live, reuse, prefetch, most, left):
    def check():
        sizes = {"max_live_parameters": live, "max_reuse_distance": reuse, "prefetch_bucket_size": prefetch}
        found = layers_gathered(STACK.but(zero={**STACK.zero, **{key: n * LAYER for key, n in sizes.items()}}))
        assert found == (most, left)

    on_ranks(check)


@pytest.mark.parametrize(
    "way", ["frozen", "reentrant", "non-reentrant", "autocast", "transposed by the parent", "detached"]
)
@each_mode(["3 tight"])
def test_the_graph_holds_no_gathered_weights(mode, way):
    def forward(self, x):
        for layer in self.layers:
            if "reentrant" in way:
                x = checkpoint(layer, x, use_reentrant=way == "reentrant")
            elif way == "detached":
                x = layer(x) @ layer.weight.detach()
            else:
                x = x @ layer.weight.t() if way == "transposed by the parent" else layer(x)
        return x

    def build():
        layers = stack()
        layers[1:].requires_grad_(way != "frozen")
        return Net(forward, layers=layers)

    def check():
        config = {"torch_autocast": {"enabled": way == "autocast", "dtype": "bfloat16"}}
        recipe = STACK.but(build=build, config=config)
        engine, x = recipe.engine(mode), noise(2, SIDE).requires_grad_()
        engine.backward(loss_of(engine(x)))
        engine.step()
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as allocator:
            loss = loss_of(engine(x))
        # Only the allocator sees what autograd alone holds.
        kept = sum(event.self_cpu_memory_usage + event.self_device_memory_usage for event in allocator.events())
        assert 0 < kept < 2 * 4 * LAYER
        engine.backward(loss)

    on_ranks(check)


@each_mode(["3"])
def test_small_parameters_stay_whole_up_to_the_models_limit(mode):
    def check():
        build = lambda: nn.Sequential(*(nn.Linear(6, 6) for _ in range(4)))
        for limits, expected in [
            ({"param_persistence_threshold": 6}, [False, True] * 4),
            ({"param_persistence_threshold": 5}, [False] * 8),
            ({"param_persistence_threshold": 36}, [True] * 8),
            ({"param_persistence_threshold": 6, "model_persistence_threshold": 12}, [False, True] * 2 + [False] * 4),
        ]:
            with labelled(limits):
                recipe = Recipe(build, zero=limits)
                engine = recipe.train(recipe.engine(mode))
                assert [param.numel() > 0 for param in engine.parameters()] == expected
                assert [param.ds_status is ZeroParamStatus.AVAILABLE for param in engine.parameters()] == expected
                recipe.compare(engine)

    on_ranks(check)


def test_zero_init_never_holds_the_whole_model():
    def check():
        before, seen = live_bytes(), []
        with deepspeed.zero.Init():
            layers = []
            for index in range(DEPTH):
                layers.append(nn.Linear(SIDE, SIDE, bias=False))
                seen += [live_bytes() - before] if index == DEPTH - 1 else []
        assert seen[0] <= 4 * (MODEL / 4 + LAYER) * 1.05
        assert live_bytes() - before == pytest.approx(4 * MODEL / 4, rel=0.05)

    on_ranks(check, world=4)


@each_mode(["0", "2", "3", "3 tight"])
def test_memory_does_not_grow_with_steps_evaluations_and_gathers(mode):
    def check():
        engine, sizes = STACK.engine(mode), []
        for step in range(8):
            STACK.train(engine, [step])
            engine(noise(2, SIDE))  # With a graph that nobody uses.
            with torch.no_grad(), deepspeed.zero.GatheredParameters(engine.parameters()):
                engine(noise(2, SIDE))
            sizes += [live_bytes()] if step in (2, 7) else []
        assert sizes[0] == sizes[1]

    on_ranks(check)


@each_mode(["3"])
def test_empty_partition_cache_lets_go_of_what_generation_keeps(mode):
    def check():
        engine = STACK.engine(mode)
        before = live_bytes()
        with torch.no_grad():
            for _ in range(3):
                engine(noise(2, SIDE))
        # gloo frees the few bytes of an earlier message whenever its thread gets to it.
        assert live_bytes() - before == pytest.approx(4 * MODEL, abs=1000)
        engine.empty_partition_cache()
        assert live_bytes() - before < LAYER

    on_ranks(check)
