"""Muon against an oracle that works on singular values in fp64, alone and in engines, and against upstream."""

import copy
import subprocess
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpoint import peer
from ops.whole_kit import check_resuming, check_tensor_parallel, check_variant, each_variant, recipe_for
from oracle import Net, Recipe, assert_same, config_for, device, each_mode, linear, noise, on_ranks
from ranks import run_ranks
from torch import nn

import deepspeed
from deepspeed import comm
from deepspeed.ops.newton_schulz import METHODS, orthogonalized
from deepspeed.runtime.config import DeepSpeedConfigError
from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam
from deepspeed.runtime.zero.muon.original_muon import SingleDeviceMuon


def flattened_spectrum(matrices, steps=5):
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / (values.norm(dim=-1, keepdim=True) + 1e-7)
    for _ in range(steps):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values.unsqueeze(-2) @ right


class Oracle(torch.optim.AdamW):
    """The parameters of a group that has `momentum` get Muon instead."""

    @torch.no_grad()
    def step(self):
        for group in (group for group in self.param_groups if "momentum" in group):
            for p in (p for p in group["params"] if p.grad is not None):
                beta, grad, p.grad = group["momentum"], p.grad.double(), None
                mean = self.state[p]["mean"] = beta * self.state[p].get("mean", 0) + (1 - beta) * grad
                ahead = beta * mean + (1 - beta) * grad if group.get("nesterov", True) else mean
                ahead = ahead.flatten(1) if p.dim() == 4 else ahead.unflatten(0, (getattr(p, "muon_num_heads", 1), -1))
                move = flattened_spectrum(ahead, group.get("ns_steps", 5))
                move *= max(1, ahead.shape[-2] / ahead.shape[-1]) ** 0.5
                p -= group["lr"] * (group["weight_decay"] * p + move.reshape(p.shape))
        super().step()


def halves(module):
    named = dict(module.named_parameters())
    hidden = [named.pop(name) for name in list(named) if named[name].dim() > 1 and "embed" not in name]
    return [{"params": hidden, "lr": 0.05, "momentum": 0.8}, {"params": list(named.values())}]


ADAM = {"betas": [0.8, 0.9], "eps": 0.01, "weight_decay": 0.1}
PARAMS = {"muon_lr": 0.05, "adam_lr": 0.02, "momentum": 0.8, **ADAM}
CONFIG = {"optimizer": {"type": "Muon", "params": PARAMS}}
RECIPE = recipe_for(optimizer=lambda groups: Oracle(groups, 0.02, **ADAM), trained=halves, config=CONFIG)


@pytest.mark.parametrize("method", METHODS)
def test_the_iteration_flattens_the_spectrum_in_any_precision(method):
    def main():
        for shape in ((1, 16, 48), (2, 48, 16), (3, 16, 16), (1, 1, 9)):
            matrices = 1e6 * noise(*shape)  # Beyond fp16.
            for steps in (1, 5, 9):
                found = orthogonalized(matrices, method, steps, torch.float32)
                assert_same(found.double(), flattened_spectrum(matrices, steps), atol=2e-4)
            assert_same(
                orthogonalized(matrices, method, 5, METHODS[method]).double(), flattened_spectrum(matrices), 0.06
            )
        low_rank = noise(1, 32, 2) @ noise(1, 2, 96)
        assert torch.linalg.matrix_norm(orthogonalized(low_rank, method, 5, METHODS[method]), 2) < 1.3
        assert not orthogonalized(0 * low_rank, method, 5).any()

    run_ranks(main, world=1)


def test_it_works_without_an_engine():
    def main():
        for options in ({}, {"nesterov": False, "ns_steps": 3, "ns_method": "standard"}):
            recipe = RECIPE.but(trained=lambda module, options=options: [g | options for g in halves(module)])

            def ours(groups):
                return MuonWithAuxAdam({"lr": 0.02, **ADAM, **g, "use_muon": "momentum" in g} for g in groups)

            found, expected = (each.plain() for each in (recipe.but(optimizer=ours), recipe))
            found.module.down.weight.muon_num_heads = expected.module.down.weight.muon_num_heads = 3
            found.train([0]).optimizer.load_state_dict(copy.deepcopy(found.optimizer).state_dict())
            weights = [dict(each.module.named_parameters()) for each in (found.train([1, 2]), expected.train())]
            assert_same(*weights, atol=1e-5 if device().type == "cpu" else 0.01)
        weight = nn.Parameter(torch.zeros_like(grad := noise(4, 8).bfloat16()))
        weight.grad = grad
        SingleDeviceMuon([weight]).step()
        assert_same(weight.double(), -0.02 * flattened_spectrum(grad), atol=5e-4)

    run_ranks(main, world=1)


def test_bad_input_is_refused_before_anything_changes():
    matrix, vector = nn.Parameter(torch.ones(3, 2)), nn.Parameter(torch.ones(2))
    for key, value in {"ns_method": "svd", "ns_steps": 0, "momentum": 1, "lr": "auto", "nesterov": "no"}.items():
        with pytest.raises(ValueError, match=key):
            MuonWithAuxAdam([{"params": [matrix], "use_muon": True, key: value}])
    with pytest.raises(ValueError, match="use_muon"):
        MuonWithAuxAdam([{"params": [matrix]}])
    matrix.grad, vector.grad = torch.ones(3, 2), torch.ones(2)
    with pytest.raises(ValueError, match=r"shape \[2\]"):
        SingleDeviceMuon([matrix, vector]).step()
    matrix.muon_num_heads = 2
    with pytest.raises(ValueError, match="muon_num_heads"):
        SingleDeviceMuon([matrix]).step()
    assert matrix.eq(1).all()


@each_variant
def test_every_stage_gives_the_result_of_one_rank(variant, late_copies, tmp_path):
    """Five iterations magnify a small singular value 500 times, and with it the rounding of a 16-bit gradient."""
    config = {"optimizer": {"type": "Muon", "params": {**PARAMS, "ns_steps": 2}}}
    gentle = RECIPE.but(config=config, trained=lambda module: [group | {"ns_steps": 2} for group in halves(module)])
    check_variant(variant, late_copies, RECIPE, gentle, tmp_path)


@each_mode(["0", "2"])
def test_a_checkpoint_resumes_at_another_stage_and_size(mode, tmp_path):
    check_resuming(RECIPE, mode, tmp_path)


@each_mode(["0", "3 tight"])
def test_tensor_parallelism_gives_the_result_of_one_rank(mode):
    check_tensor_parallel(RECIPE, mode)


@each_mode(["0", "2"])
def test_ranks_share_the_matrices_in_rounds_whatever_their_own_order(mode, transport):
    def check():
        for bucket, rounds in ((1000, 1), (72, 2), (1, 4)):
            recipe = Recipe(lambda: nn.Sequential(*(linear() for _ in range(8))), steps=1, tolerance=RECIPE.tolerance)
            recipe = recipe.but(optimizer=RECIPE.optimizer, trained=halves, config=CONFIG)
            module = recipe.model()
            listed = list(module.parameters())[:: 1 if dist.get_rank() else -1]
            engine = recipe.but(zero={"reduce_bucket_size": bucket}).engine(mode, module, model_parameters=listed)
            with (
                mock.patch("deepspeed.ops.muon.orthogonalized", wraps=orthogonalized) as computed,
                mock.patch("deepspeed.comm.all_to_all_single", wraps=comm.all_to_all_single) as exchanged,
            ):
                recipe.compare(recipe.train(engine))
            assert (computed.call_count, exchanged.call_count) == (4, 0 if mode == "0" else 2 * rounds)

    on_ranks(check)


def attention():
    model = Net(None, embed=nn.Embedding(3, 6), q_proj=linear(), k_proj=nn.Linear(6, 2), o_proj=linear(False))
    model.lm_head, model.config = linear(False), types.SimpleNamespace(num_attention_heads=3, num_key_value_heads=1)
    model.config.hidden_size = 6
    return model


def engine_for(model, params=None, **options):
    config = config_for("1", optimizer={"type": "muon", "params": options})
    return deepspeed.initialize(model=model, model_parameters=params, config=config)[0]


def test_the_config_divides_each_group_between_muon_and_adam():
    def main():
        model = attention()
        model.o_proj.weight.use_muon = False
        params = list(model.parameters())
        groups = [{"params": params[:3], "weight_decay": 0.0, "tag": 1}, {"params": params[3:], "lr": 0.5, "name": "b"}]
        engine = engine_for(model, groups, lr=0.1, muon_lr=0.2, weight_decay=0.3, per_head_muon=True, torch_adam=True)
        found = [(g["name"], len(g["params"]), g["lr"], g["weight_decay"]) for g in engine.optimizer.param_groups]
        assert found == [
            ("group0-muon-params", 1, 0.2, 0.0),
            ("group0-adam-params", 2, 0.1, 0.0),
            ("b-muon-params", 1, 0.5, 0.3),
            ("b-adam-params", 3, 0.5, 0.3),
        ]
        heads = {name: p.muon_num_heads for name, p in model.named_parameters() if p.use_muon}
        assert heads == {"q_proj.weight": 3, "k_proj.weight": 1} and engine.optimizer.param_groups[1]["tag"] == 1
        assert type(engine.basic_optimizer.aux_optimizer) is torch.optim.AdamW

        with pytest.raises(DeepSpeedConfigError, match="did you mean muon_lr"):
            engine_for(attention(), moun_lr=0.1)
        with pytest.raises(DeepSpeedConfigError, match="per_head_muon"):
            engine_for(linear(), per_head_muon=True)
        with pytest.raises(DeepSpeedConfigError, match="use_muon"):
            engine_for(linear(), list(linear().parameters()))

    run_ranks(main, world=1)


PROGRAM = """
import torch
from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam

torch.manual_seed(0)
results = []
for method in ("gram", "standard"):
    shapes = [(8, 20), (20, 8), (8, 8), (2, 12, 4), (6, 2, 2, 3), (2, 2, 8, 4), (12, 8), (5,)]
    params = [torch.nn.Parameter(0.1 * torch.randn(shape)) for shape in shapes]
    params[5].is_expert_group, params[6].muon_num_heads = True, 3
    start = [param.detach().clone() for param in params]
    matrices = {"params": params[:-1], "use_muon": True, "ns_method": method, "weight_decay": 1.0}
    optimizer = MuonWithAuxAdam([matrices, {"params": params[-1:], "use_muon": False, "weight_decay": 1.0}])
    for _ in range(3):
        for param in params:
            param.grad = torch.randn(param.shape)
        optimizer.step()
    results.append([param.detach() - old for param, old in zip(params, start)])
"""


@peer.needs_peer[0]
@peer.needs_peer[1]
def test_upstream_takes_the_same_steps_but_for_its_16_bits(tmp_path):
    command = [peer.PYTHON, "-c", f"{PROGRAM}torch.save(results, 'results.pt')"]
    subprocess.run(command, cwd=tmp_path, env=peer.environment(TORCHDYNAMO_DISABLE=1), check=True)

    def main():
        exec(PROGRAM, ours := {})
        for found, expected in zip(ours["results"], torch.load(tmp_path / "results.pt"), strict=True):
            errors = [float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True)]
            assert max(errors) < 0.04 and errors[-1] < 1e-4, errors

    run_ranks(main, world=1)
