"""The small helpers that programs import under upstream's names, each against plain Python or PyTorch."""

import argparse
import collections
import json
import math
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from ranks import free_port, run_ranks
from torch import nn
from torch.testing import assert_close

import deepspeed
from deepspeed.launcher import runner, ssh_all
from deepspeed.moe import sharded_moe
from deepspeed.ops.deepspeed4science import evoformer_attn
from deepspeed.runtime import lr_schedules
from deepspeed.runtime import utils as runtime_utils
from deepspeed.runtime.checkpoint_engine import TorchCheckpointEngine
from deepspeed.runtime.fp16.loss_scaler import CreateLossScaler
from deepspeed.runtime.zero.muon import original_muon
from deepspeed.runtime.zero.utils import apply_to_tensors_only
from deepspeed.utils.z3_leaf_module import set_z3_leaf_modules


def test_a_program_plans_its_own_launch(tmp_path):
    (tmp_path / "hosts").write_text("a slots=2\nb slots=3\n")
    pool = runner.fetch_hostfile(tmp_path / "hosts")
    assert pool == {"a": 2, "b": 3} and runner.fetch_hostfile(tmp_path / "none") is None
    assert runner.parse_inclusion_exclusion(pool, "b:2,0@a", "") == {"a": [0, 1], "b": [0, 2]}
    assert runner.parse_inclusion_exclusion(pool, "", "a@b:1") == {"b": [0, 2]}
    with pytest.raises(ValueError, match="no host c"):
        runner.parse_inclusion_exclusion(pool, "c", "")
    (tmp_path / "rank.py").write_text("import os, sys\nopen(sys.argv[2] + os.environ['RANK'], 'w').write(sys.argv[1])")
    world = runner.encode_world_info({"localhost": [0, 1]})
    flags = [f"--world_info={world}", f"--master_port={free_port()}", tmp_path / "rank.py", tmp_path / "out"]
    subprocess.run([sys.executable, "-m", "deepspeed.launcher.launch", *flags], check=True, timeout=120)
    assert [(tmp_path / f"out{rank}").read_text() for rank in (0, 1)] == ["--local_rank=0", "--local_rank=1"]


def test_ds_ssh_hands_the_hosts_to_pdsh(tmp_path, monkeypatch):
    (tmp_path / "hosts").write_text("a slots=2\nb slots=3\n")
    started = []
    monkeypatch.setattr(os, "execvp", lambda _, words: started.append(words))
    ssh_all.main(["-f", str(tmp_path / "hosts"), "ls", "-l"])
    assert started == [["pdsh", "-S", "-R", "ssh", "-w", "a,b", "ls", "-l"]]
    with pytest.raises(SystemExit):
        ssh_all.main(["-f", str(tmp_path / "none"), "ls"])


def test_the_checkpoint_engine_keeps_the_old_file_if_a_save_fails(tmp_path):
    engine = TorchCheckpointEngine()
    engine.save({"args": argparse.Namespace(a=1)}, tmp_path / "file")
    with pytest.raises(AttributeError, match="local object"):
        engine.save(lambda: None, tmp_path / "file")
    assert engine.load(tmp_path / "file")["args"].a == 1 and os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize("k, policy", [(1, "position"), (2, "position"), (2, "probs"), (3, "probs")])
def test_topkgating_against_a_loop(k, policy):
    logits = torch.randn(24, 4, generator=torch.Generator().manual_seed(k), requires_grad=True)
    scores = logits.softmax(1)
    capacity = math.ceil(24 * k * 0.75 / 4)
    mask = torch.zeros(24, 4, capacity)
    for expert in range(4):
        tokens = [token for token in range(24) if expert in scores[token].topk(k).indices]
        if policy == "probs":
            tokens.sort(key=lambda token, expert=expert: -scores[token, expert])
        for place, token in enumerate(sorted(tokens[:capacity])):
            mask[token, expert, place] = 1
    expected = mask * scores[:, :, None]
    expected = expected / expected.sum((1, 2), keepdim=True).clamp(min=1e-7)
    _, weights, chosen, counts = sharded_moe.topkgating(logits, k, 0.75, 1, drop_policy=policy)
    assert_close(weights, expected)
    assert torch.equal(chosen, mask.bool()) and counts.sum() == 24 * k and weights.requires_grad
    *_, experts, places, values, _ = sharded_moe.topkgating(logits, k, 0.75, 1, drop_policy=policy, sparse_routes=True)
    assert_close(weights[torch.arange(24), experts.long(), places.long()] * (experts >= 0), values)


@pytest.mark.parametrize("k", [1, 2])
def test_a_layer_with_a_router_of_its_own_equals_the_built_in_one(k):
    class Router(sharded_moe.TopKGate):
        def forward(self, tokens, used_token):
            if k == 1:
                return sharded_moe.top1gating(self.wg(tokens), 0.75, 1, use_rts=False)
            return sharded_moe.top2gating(self.wg(tokens), 0.75, 1, top2_2nd_expert_sampling=False)

    options = dict(k=k, capacity_factor=0.75, min_capacity=1, use_rts=False, top2_2nd_expert_sampling=False)
    built_in = deepspeed.moe.layer.MoE(5, nn.Linear(5, 5), 4, **options)
    for param in built_in.parameters():
        nn.init.normal_(param)
    own = sharded_moe.MOELayer(Router(5, 4), deepspeed.moe.experts.Experts(nn.Linear(5, 5), 4, "ep_size_1"), "", 1, 4)
    own.load_state_dict(built_in.deepspeed_moe.state_dict())
    tokens = torch.randn(2, 12, 5)
    assert_close((own(tokens), own.l_aux, own.exp_counts), built_in(tokens))


@pytest.mark.parametrize("most", [1 << 26, 1])
def test_evoformer_attention(most, monkeypatch):
    def rank():
        shapes = [(2, 3, 5, 2, 4)] * 3 + [(2, 3, 1, 1, 5), (2, 1, 2, 5, 5)]
        inputs = q, k, v, mask, pair = [torch.randn(shape, requires_grad=True) for shape in shapes]
        scores = torch.einsum("brqhd,brkhd->brhqk", q, k) / 2 + mask + pair
        expected = torch.einsum("brhqk,brkhd->brqhd", scores.softmax(-1), v)
        found = evoformer_attn.DS4Sci_EvoformerAttention(q, k, v, [mask, pair])
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (found, expected)))

    monkeypatch.setattr(evoformer_attn, "_MOST_SCORES", most)
    run_ranks(rank, world=1, start=False)


@pytest.mark.parametrize("decoupled", [True, False])
def test_a_sub_group_steps_and_rolls_back(decoupled):
    param = nn.Parameter(torch.linspace(-1, 1, 9))
    plain = nn.Parameter(param.detach().clone())
    optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam([param], lr=0.1, weight_decay=0.1, adamw_mode=decoupled)
    reference = (torch.optim.AdamW if decoupled else torch.optim.Adam)([plain], lr=0.1, weight_decay=0.1)
    for step in range(3):
        param.grad = plain.grad = torch.linspace(step + 1, 2, 9)
        optimizer.step_subgroup(7)
        if step == 1:
            optimizer.rollback_subgroup(7)
        else:
            reference.step()
    assert_close(param, plain)
    assert optimizer.state[7]["step"] == 2


def test_muon_update_is_the_optimizers_step():
    param = nn.Parameter(torch.zeros(6, 4))
    param.grad = torch.randn(6, 4)
    direction = original_muon.muon_update(param.grad, torch.zeros(6, 4))
    original_muon.Muon([param], lr=1).step()
    assert_close(param.data, -direction, atol=1e-4, rtol=0)
    for method in (original_muon.zeropower_via_gram_newtonschulz, original_muon.zeropower_via_newtonschulz5):
        assert (torch.linalg.svdvals(method(torch.diag(torch.tensor([1.0, 3, 9])), 5)) - 1).abs().max() < 0.4


def test_small_helpers(tmp_path):
    args = lr_schedules.add_tuning_arguments(argparse.ArgumentParser()).parse_args(["--warmup_max_lr", "0.5"])
    params = {}
    lr_schedules.override_params(args, params)
    assert len(params) == 21 and lr_schedules.get_lr_from_config({"type": "WarmupLR", "params": params}) == (0.5, "")
    scaler = CreateLossScaler(torch.half, 0, True, {"init_scale": 8, "scale_window": 2, "delayed_shift": 1})
    scales = [scaler.update_scale(overflow) or scaler.cur_scale for overflow in (True, False, False)]
    assert scales == [4, 4, 8] and CreateLossScaler(torch.bfloat16, 8, True, None).cur_scale == 1
    nested = {"a": (torch.ones(1), 3), "b": type("Own", (collections.OrderedDict,), {})(c=torch.zeros(1))}
    assert apply_to_tensors_only(lambda tensor: tensor.item() + 1, nested) == {"a": (2, 3), "b": {"c": 1}}
    model = nn.Sequential(nn.Linear(1, 1), nn.Embedding(1, 1))
    set_z3_leaf_modules(model, [nn.Embedding])
    assert list(map(deepspeed.utils.z3_leaf_parameter, model.parameters())) == [False, False, True]
    assert deepspeed.utils.z3_leaf_module(model[1])
    deepspeed.utils.logging.print_json_dist({"a": 1}, [0], tmp_path / "metrics")
    assert json.loads((tmp_path / "metrics").read_text()) == {"a": 1, "rank": 0}
    own = type("Own", (deepspeed.runtime.config_utils.DeepSpeedConfigModel,), {"__annotations__": {"n": int}, "n": 3})
    assert own(n="auto").n == 3


def test_helpers_that_span_ranks(tmp_path):
    def rank():
        comm = deepspeed.comm
        me = dist.get_rank()
        device = deepspeed.get_accelerator().current_device_name()
        mine = [torch.full((size,), me + 1.0, device=device) for size in (1, 2)]
        whole = [torch.empty(2 * size, device=device) for size in (1, 2)]
        comm.all_gather_coalesced(whole, mine, async_op=True).wait()
        comm.all_reduce_coalesced(mine)
        assert [each.tolist() for each in (*whole, *mine)] == [[1, 2], [1, 1, 2, 2], [3], [3, 3]]
        assert comm.initialize_mesh_device((1, 2), ("a", "b"))["b"].size() == comm.get_world_size_from_launcher() == 2

        groups = deepspeed.utils.groups
        groups._create_expert_and_data_parallel(2)
        assert groups._get_expert_parallel_rank("ep_size_2") == me
        groups.mpu = mpu = deepspeed._comm.grid.Grid.splitting_model(dist.group.WORLD)
        tokens = torch.arange(8.0, device=device).view(2, 4).requires_grad_()
        part = deepspeed.moe.mappings.drop_tokens(tokens, 1)
        assert torch.equal(part, tokens[:, 2 * me : 2 * me + 2])
        deepspeed.moe.mappings.gather_tokens(part * 2, 1).square().sum().backward()
        assert torch.equal(tokens.grad, 8 * tokens) and groups.get_tensor_model_parallel_src_rank() == 0
        groups.mpu = None

        tensors = [torch.full((1,), 3.0 + me, device=device)]
        assert runtime_utils.get_weight_norm(tensors, mpu=mpu) == 3
        assert runtime_utils.clip_tensors_by_global_norm(tensors, 1.0, mpu=mpu) == 5
        assert tensors[0].item() == pytest.approx((3 + me) / 5)
        tokens.grad[0, 0] = math.inf if me else 0
        assert runtime_utils.CheckOverflow([[tokens]]).check()

        parts = deepspeed.zero.partition_parameters
        with deepspeed.zero.Init():
            sharded = nn.Linear(3, 2)
            parts.shutdown_init_context()
            plain = nn.Linear(3, 2)
            parts.restore_init_context()
        params = runtime_utils.get_inactive_params([*sharded.parameters(), *plain.parameters()])
        assert list(map(id, params)) == list(map(id, sharded.parameters()))
        norm = runtime_utils.get_weight_norm(params)
        params[0].all_gather_coalesced(params).wait()
        assert norm == pytest.approx(torch.cat([sharded.weight.flatten(), sharded.bias]).norm().item())
        params[0].partition(params)
        assert sharded.weight.numel() == 0

        def pipeline(seed):
            layers = [deepspeed.pipe.LayerSpec(nn.Linear, 2, 2), torch.tanh, deepspeed.pipe.LayerSpec(nn.Linear, 2, 2)]
            return deepspeed.PipelineModule(layers, num_stages=2, seed_layers=True, base_seed=seed)

        first, second = pipeline(1), pipeline(9)
        first.save_state_dict(tmp_path, TorchCheckpointEngine())
        second.load_state_dir(tmp_path, TorchCheckpointEngine())
        assert_close(first.state_dict(), second.state_dict())

    run_ranks(rank)
    assert sorted(os.listdir(tmp_path)) == ["layer_00-model_states.pt", "layer_02-model_states.pt"]
