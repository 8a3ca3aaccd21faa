"""ZeRO++. The oracle rounds with plain arithmetic, in one process."""

import socket

import pytest
import torch
import torch.distributed as dist
from oracle import (
    Net,
    Recipe,
    assert_ranks_agree,
    assert_same,
    config_for,
    device,
    each_mode,
    loss_of,
    noise,
    on_ranks,
    whole_weights,
)
from torch import nn
from torch.nn import functional

import deepspeed
from deepspeed._comm import quantized
from deepspeed.utils import safe_get_full_grad


def rounded(values, levels):
    flat = values.detach().flatten().float()
    blocks = functional.pad(flat, (0, -len(flat) % 128)).view(-1, 128)
    step = blocks.abs().amax(1, keepdim=True) / levels
    return ((blocks / step).nan_to_num().round() * step).flatten()[: len(flat)].view(values.shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("bits", "length"), [(8, 132), (6, 100)])
def test_each_value_is_within_half_a_step_of_its_block(bits, length, dtype, monkeypatch):
    def check():
        values = (noise(7, 128) * torch.logspace(-3, 3, 7, device=device())[:, None]).to(dtype)
        values[3] = 0
        values[5, 9], values[6, 0] = torch.inf, torch.nan
        records = quantized.encode(values.view(-1), bits)
        assert records.shape == (7, length)
        quantized.decode(records, bits, found := torch.empty(7, 128, device=device()))
        step = values[:5].float().abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        assert ((found[:5] - values[:5]).abs() <= 0.5001 * step).all()
        assert not found[5:].isfinite().any()

    monkeypatch.setattr(quantized, "_MOST_BLOCKS", 3)
    on_ranks(check, world=1)


def wide():
    module = nn.Sequential(nn.Linear(6, 70), nn.Tanh(), nn.Linear(70, 6))
    module[2].weight.requires_grad_(False)
    return module


@pytest.mark.parametrize("key", ["zero_quantized_weights", "zero_quantized_nontrainable_weights"])
@pytest.mark.parametrize("more", [{}, {"offload_param": {"device": "cpu"}}], ids=["device", "offload"])
@each_mode(["3", "3 tight"])
def test_passes_compute_with_rounded_weights_and_updates_are_exact(mode, more, key):
    def micro(net, backward, turn):
        if hasattr(net, "module"):
            return backward(loss_of(net(turn.x)))
        chosen = {name: p for name, p in net.named_parameters() if "non" not in key or not p.requires_grad}
        weights = {name: p + (rounded(p, 127) - p).detach() for name, p in chosen.items()}
        backward(loss_of(torch.func.functional_call(net, weights, turn.x)))

    def check():
        recipe = Recipe(wide, micro, gas=2, zero={key: True, **more})
        engine = recipe.engine(mode)
        assert_same(whole_weights(engine), recipe.model().state_dict())
        recipe.compare(recipe.train(engine))

    on_ranks(check)


def test_a_forward_that_edits_rounded_weights_leaves_the_rest_of_them_exact():
    def forward(self, x):
        self.layers[0].weight.data[-1] = 0.25
        return self.layers(x) * self.layers[2].weight.data.sum()

    def check():
        recipe = Recipe(lambda: Net(forward, layers=wide()), zero={"zero_quantized_weights": True})
        engine, expected = recipe.engine("3"), recipe.model()
        for net in (engine, expected):
            net(noise(1, 6))
        assert_same(whole_weights(engine), expected.state_dict())

    on_ranks(check)


@pytest.mark.parametrize("layout", ["one node", "two nodes", "hybrid"])
@each_mode(["1", "3 tight"])
def test_gradients_are_the_mean_to_within_their_rounding(mode, layout, monkeypatch):
    def check():
        rank = dist.get_rank()
        monkeypatch.setattr(socket, "gethostname", lambda: f"node{rank // 2 * (layout != 'one node')}")
        recipe = Recipe(wide, zero={"zero_quantized_gradients": True, "shard_size": 2 if layout == "hybrid" else -1})
        engine, plain = recipe.engine(mode), recipe.plain()
        for other in range(4):
            recipe.micro(plain.module, plain.backward, recipe.turn(engine, 0)._replace(rank=other))
        recipe.micro(engine, engine.backward, recipe.turn(engine, 0))
        largest = max(param.grad.abs().max() for param in plain.module.parameters() if param.requires_grad)
        errors = []
        for ours, theirs in zip(engine.parameters(), plain.module.parameters(), strict=True):
            if theirs.requires_grad:
                errors.append((safe_get_full_grad(ours) - theirs.grad).abs().max())
        assert largest / 10_000 < max(errors) < largest / 25
        engine.step()
        assert_ranks_agree(whole_weights(engine), engine.data_parallel_group)

        engine.backward(loss_of(engine(noise(1, 6))) * (torch.inf if rank == 3 else 1))
        engine.step()
        assert not engine.was_step_applied()

    on_ranks(check, world=4)


def test_a_moving_average_that_a_forward_keeps_is_rounded_only_once():
    def forward(self, x):
        self.slow.data = 0.999 * self.slow.data + 0.001
        return x @ self.slow

    def check():
        recipe = Recipe(lambda: Net(forward, slow=nn.Parameter(noise(6, 64))), zero={"zero_quantized_weights": True})
        engine, plain = recipe.engine("3"), recipe.model()
        with torch.no_grad():
            for _ in range(50):
                engine(noise(1, 6))
                plain(noise(1, 6))
        assert_same(whole_weights(engine), plain.state_dict(), atol=0.02)

    on_ranks(check)


def test_a_mask_of_infinities_travels_exactly():
    def check():
        mask = nn.Parameter(torch.full((6, 6), -torch.inf).triu(1), requires_grad=False)
        model = Net(lambda self, x: (x + self.mask).softmax(-1), mask=mask)
        expected = model(noise(6, 6))
        config = config_for("3", zero={"zero_quantized_weights": True})
        assert_same(deepspeed.initialize(model=model, config=config)[0](noise(6, 6)), expected)

    on_ranks(check)


def test_small_gradients_are_not_lost_beside_another_parameters_large_ones():
    def build():
        large, small = (nn.Parameter(torch.zeros(24)) for _ in range(2))
        return Net(lambda self, x: self.large.sum() + 1e-3 * self.small.sum(), large=large, small=small)

    def micro(net, backward, turn):
        backward(net(turn.x))

    zero = {"zero_quantized_gradients": True, "shard_size": 1, "reduce_bucket_size": 1000}
    on_ranks(Recipe(build, micro, optimizer=torch.optim.Adam, zero=zero).check, "2")
