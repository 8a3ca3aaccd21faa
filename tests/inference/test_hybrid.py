"""The hybrid engine, used as DeepSpeed-Chat uses it, against a plain model that trains on all ranks' batches."""

import copy
import gc
import pickle
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from inference.kit import assert_generates_alike, build, generate, prompts
from oracle import assert_same
from ranks import run_ranks
from torch import nn
from transformers.integrations import HfDeepSpeedConfig

import deepspeed
from benchmarks.counting import Counter
from deepspeed.runtime.hybrid_engine import DeepSpeedHybridEngine

SECTION = {
    "enabled": True,
    "max_out_tokens": 512,
    "inference_tp_size": 1,
    "release_inference_cache": False,
    "pin_parameters": True,
    "tp_gather_partition_size": 8,
}
TIGHT = {"param_persistence_threshold": 0, "prefetch_bucket_size": 3000, "max_live_parameters": 6000}


def sgd(model):
    return torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=0.1)


def hybrid(model, stage=3, zero=TIGHT, **section):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage, **zero},
        "hybrid_engine": SECTION | section,
    }
    return deepspeed.initialize(model=model, optimizer=sgd(model), config=config)[0]


def train(engine, plain, step):
    engine.train()
    ids = [prompts(100 * step + rank) for rank in range(dist.get_world_size())]
    engine.backward(engine(ids[dist.get_rank()], labels=ids[dist.get_rank()]).loss)
    engine.step()
    engine.eval()
    plain.zero_grad()
    plain(torch.cat(ids), labels=torch.cat(ids)).loss.backward()
    sgd(plain).step()


class LowRank(nn.Module):
    """A client's own adapter, which takes over the layer's weight and computes with bare parameters."""

    def __init__(self, layer):
        super().__init__()
        self.weight, self.bias = layer.weight.requires_grad_(False), layer.bias
        self.down = nn.Parameter(torch.full((layer.in_features, 2), 0.1))
        self.up = nn.Parameter(torch.zeros(2, layer.out_features))

    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias) + x @ self.down @ self.up


def adapted():
    model = build("qwen2")
    for layer in model.model.layers:
        layer.mlp.up_proj = LowRank(layer.mlp.up_proj).to(model.device)
    return model


def released(model):
    return not any(param.numel() for param in model.parameters())


def test_generation_follows_training(transport):
    def rank():
        me, offloaded = dist.get_rank(), TIGHT | {"offload_param": {"device": "cpu"}}
        for options in (
            {"stage": 2},
            {"zero": {"param_persistence_threshold": 40}, "inference_tp_size": 2},
            {"zero": offloaded, "release_inference_cache": True},
            {"pin_parameters": False},
        ):
            engine, plain = hybrid(adapted(), **options), adapted()
            assert type(engine) is DeepSpeedHybridEngine
            for step, target in enumerate((engine.module, engine)):
                train(engine, plain, step)
                with mock.patch.object(type(deepspeed.get_accelerator()), "empty_cache") as empty_cache:
                    assert_generates_alike(target, plain, me, 2 + me, synced_gpus="stage" not in options)
                assert empty_cache.called == ("release_inference_cache" in options)

    run_ranks(rank)


def test_one_gather_serves_all_tokens(monkeypatch):
    monkeypatch.setenv("DS_TRANSPORT", "collectives")

    def cost(engine, length):
        transport = engine.sharding.coordinator.transport
        with Counter() as counter, mock.patch.object(transport, "unanimous", wraps=transport.unanimous) as votes:
            generate(engine.module, length=length)
        gc.collect()
        assert released(engine)
        return dict(counter.calls), counter.bytes["all_gather"], votes.call_count, counter.held

    def rank():
        lora = peft.get_peft_model(build("qwen2"), peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
        engines = [hybrid(build("qwen2")), hybrid(lora), hybrid(build("qwen2"), pin_parameters=False)]
        keep_alive = HfDeepSpeedConfig(engines[0].config)  # With it, transformers syncs the ranks unless told not to.
        assert keep_alive.is_zero3()
        for engine in engines[:2]:
            size = 4 * sum(param.ds_numel for param in engine.parameters())
            calls, moved, votes, held = cost(engine, 1)
            assert set(calls) == {"all_gather"} and size <= moved < 1.3 * size and votes == 1 and held < size / 20
            assert cost(engine, 2 + dist.get_rank())[:3] == (calls, moved, votes)
        assert cost(engines[2], 3)[1] > 2 * size

    run_ranks(rank)


def test_odd_moments_to_generate():
    def rank():
        me, engine, plain = dist.get_rank(), hybrid(adapted()), adapted()
        if me == 0:  # The other rank serves the gather from its forward.
            assert_generates_alike(engine, plain)
        train(engine, plain, 0)

        with pytest.raises(ValueError, match="no_such_option"):
            generate(engine, no_such_option=1)
        assert released(engine)

        ids = prompts(7)
        loss = engine(ids, labels=ids).loss
        assert_generates_alike(engine, plain, me)
        engine.backward(loss)
        engine.step()
        plain.zero_grad()
        plain(ids, labels=ids).loss.backward()
        sgd(plain).step()

        engine.offload_states()
        for model in (engine.module, plain):
            model.model.norm.weight.data.mul_(2)
        assert_generates_alike(engine, plain, me)

        with deepspeed.zero.GatheredParameters(engine.parameters()):
            assert_generates_alike(engine, plain, me)
            copies = copy.deepcopy(engine.module), pickle.loads(pickle.dumps(engine.module))
        before = generate(plain)
        train(engine, plain, 1)
        for each in copies:
            assert_same(generate(each), before, atol=2e-4)

        engine.destroy()
        again = hybrid(engine.module)
        train(again, plain, 2)
        assert_generates_alike(again, plain, me)
        assert released(again)

    run_ranks(rank)
