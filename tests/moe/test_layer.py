"""The layer in one process."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from moe.kit import EXPERTS, PlainMoE, expert, real_moe
from oracle import WIDTH, assert_same, noise
from ranks import run_ranks
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from deepspeed.moe import utils
from deepspeed.moe.layer import MoE


def test_routing_and_gradients_are_those_of_a_loop_over_tokens():
    @settings(max_examples=60)
    @given(st.integers(0, 13), st.integers(1, 4), st.sampled_from([0, 0.5, 1, 1.5]), st.integers(0, 2), st.data())
    def check(length, k, factor, least, data):
        options = {"k": k, "capacity_factor": factor, "min_capacity": least}
        options |= {name: data.draw(st.booleans()) for name in ("drop_tokens", "use_residual")}
        used = data.draw(st.none() | st.lists(st.integers(0, 1), min_size=length, max_size=length).map(torch.tensor))
        torch.manual_seed(length)
        plain, real, results = PlainMoE(**options), real_moe(1, **options), []
        real.load_state_dict(plain.state_dict())
        for layer in plain, real:
            x = noise(length, WIDTH).cpu().requires_grad_()
            output, aux, counts = layer(x, used)
            ((output - 1).square().sum() + aux).backward()
            results.append((output, aux, counts, x.grad, {name: p.grad for name, p in layer.named_parameters()}))
        assert_same(*results, atol=2e-5)

    run_ranks(check, world=1)


def test_leading_dimensions_autocast_and_the_capacity_of_evaluation():
    def rank():
        layer, x = (
            real_moe(1, k=2, min_capacity=0, capacity_factor=0.1, eval_capacity_factor=9),
            noise(3, 5, WIDTH).cpu(),
        )
        assert_same(layer(x)[0], layer(x.flatten(0, 1))[0].view_as(x))
        assert layer(x)[0].any(-1).sum() <= EXPERTS and layer.eval()(x)[0].any(-1).all()
        with torch.autocast("cpu", torch.bfloat16):
            output, aux, _ = layer(x)
        assert output.dtype == torch.bfloat16 and torch.equal(aux, layer(x)[1])

    run_ranks(rank, world=1)


def test_chance():
    def gated(scores, **options):
        layer = MoE(1, nn.Identity(), len(scores), min_capacity=0, **options)
        layer.deepspeed_moe.gate.wg.weight.data = torch.tensor(scores).log()[:, None]
        return layer

    def rank():
        torch.manual_seed(0)
        x, scores = torch.ones(4000, 1), [0.5, 0.3, 0.2]
        sampled = gated(scores, noisy_gate_policy="RSample")
        assert_same(sampled(x)[2] / 4000, torch.tensor(scores), atol=0.03)
        assert sampled.eval()(x)[2].tolist() == [4000, 0, 0]
        assert_same(gated(scores, k=2)(x)[2] / 4000, torch.tensor([1, 0.6, 0.4]), atol=0.03)
        kept = gated([0.9, 0.1])(x)[0].flatten() != 0  # Half fit, and any token is as likely to as another.
        assert kept.sum() == 2000 and 900 < kept[:2000].sum() < 1100
        jittered = gated([0.9, 0.1], noisy_gate_policy="Jitter", drop_tokens=False)
        assert 0 < jittered(x)[0].std() < 0.002 and jittered.eval()(x)[0].unique().numel() == 1

    run_ranks(rank, world=1)


def test_memory_is_linear_in_tokens():
    class Largest(TorchDispatchMode):
        numel = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.numel = max(self.numel, result.numel() if torch.is_tensor(result) else 0)
            return result

    def rank():
        layer, x = real_moe(1, k=3), noise(1000, WIDTH).cpu()
        with Largest() as largest:
            layer(x)[0].sum().backward()
        assert largest.numel == 3 * 1000 * WIDTH

    run_ranks(rank, world=1)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"num_experts": 3, "ep_size": 2}, "does not divide num_experts"),
        ({"num_experts": 2, "k": 3}, "k is 3"),
        ({"noisy_gate_policy": "jitter"}, "noisy_gate_policy"),
        ({"capacity_factor": -1}, "capacity_factor"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        MoE(WIDTH, expert(), **options)


def test_a_divided_layer_needs_its_groups_and_can_be_copied():
    def rank():
        layer, x = real_moe(2), noise(4, WIDTH)
        with pytest.raises(RuntimeError, match="set_deepspeed_parallelism"):
            layer.to(x.device)(x)
        with pytest.raises(ValueError, match="does not divide the 2 data-parallel"):
            real_moe(4).set_deepspeed_parallelism()
        layer.set_deepspeed_parallelism()
        (restored := pickle.loads(pickle.dumps(layer))).set_deepspeed_parallelism()
        assert_same([copy.deepcopy(layer)(x), restored(x)], [layer(x)] * 2)
        torch.distributed.all_gather_object(both := [None, None], layer)
        with pytest.raises(ValueError, match="has the experts of rank"):
            both[1 - torch.distributed.get_rank()].set_deepspeed_parallelism()

    run_ranks(rank)


def test_parameter_groups():
    template = expert()
    template[0].weight.tensor_model_parallel = True
    model = nn.Sequential(MoE(WIDTH, template, 2, use_residual=True), MoE(WIDTH, expert(), 4, ep_size=2))
    assert utils.has_moe_layers(model) == (True, 2) and utils.has_moe_layers(template) == (False, 0)
    assert [name for name, p in model.named_parameters() if utils.is_moe_param(p)] == [
        name for name, _ in model.named_parameters() if "deepspeed_experts" in name
    ]
    assert sum(hasattr(param, "tensor_model_parallel") for param in model.parameters()) == 3

    def described(groups):
        return [(g.get("name"), len(g["params"]), g.get("lr"), utils.is_moe_param_group(g)) for g in groups]

    split = utils.split_params_into_different_moe_groups_for_optimizer
    groups = split({"params": model.parameters(), "lr": 2})
    assert described(groups) == [(None, 8, 2, False), ("ep_size_1", 8, 2, True), ("ep_size_2", 8, 2, True)]
    assert utils.configure_moe_param_groups(groups) == groups
    assert [len(group["params"]) for group in utils.configure_moe_param_groups(model.parameters())] == [8, 8, 8]
    assert [len(group["params"]) for group in split([{"params": model[1].parameters()}], 100)] == [1, 4, 4]
    with pytest.raises(ValueError, match="params"):
        split(list(model.parameters()))


def test_the_last_auxiliary_loss_can_be_trained_on_while_the_output_can():
    layer = real_moe(1)
    output = layer(torch.ones(3, WIDTH))[0].add_(1).sum()
    value = layer.deepspeed_moe.l_aux.item()
    assert layer.deepspeed_moe.l_aux.requires_grad
    del output
    assert not layer.deepspeed_moe.l_aux.requires_grad and layer.deepspeed_moe.l_aux.item() == value
