"""PEFT under ZeRO-3."""

import functools
import types

import peft
import pytest
import torch
import torch.distributed as dist
from clients.common import (
    BATCH,
    ON_CPU,
    TIGHT,
    alone,
    arguments,
    assert_same,
    assert_trained_alike,
    auto_config,
    examples,
    load,
    outcome,
    plain_steps,
    saved_weights,
    tokens,
    weights,
)
from peft.tuners.trainable_tokens import layer as tokens_layer
from ranks import run_ranks
from transformers import Trainer

import deepspeed

ROWS = tokens(3 * BATCH)
TRAINED_TOKENS = [3, 30, 31, 60]  # Row 30 lies across the boundary between the two ranks' shards.
_lora = functools.partial(peft.LoraConfig, r=2, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
ADAPTERS = {
    "lora": _lora,
    "dora": lambda: _lora(use_dora=True),
    "modules_to_save": lambda: _lora(modules_to_save=["norm"]),
    "tokens": lambda: peft.TrainableTokensConfig(token_indices=TRAINED_TOKENS),
    "lora+tokens": lambda: _lora(trainable_token_indices=TRAINED_TOKENS),
}


class TorchWithoutCuda(types.ModuleType):
    """PEFT's trainable tokens ask for a CUDA device by name. Its module gets this in place of `torch`."""

    cuda = types.SimpleNamespace(current_device=lambda: 0)
    device = staticmethod(lambda *_: torch.device("cpu"))

    def __getattr__(self, name):
        return getattr(torch, name)


@pytest.fixture(autouse=True)
def cpu_for_tokens(monkeypatch):
    if ON_CPU:
        monkeypatch.setattr(tokens_layer, "torch", TorchWithoutCuda("torch"))


def make_trainer(source, folder, adapter, zero, **settings):
    args = arguments(folder, auto_config(3, zero=zero), **settings)
    base = load(source)
    torch.manual_seed(0)
    return Trainer(peft.get_peft_model(base, ADAPTERS[adapter]()), args, train_dataset=examples(ROWS))


@alone
def plain(source, adapter):
    base = load(source)
    torch.manual_seed(0)
    model = peft.get_peft_model(base, ADAPTERS[adapter]())
    history = plain_steps(model, ROWS.split(BATCH))
    return history | {"logits": model(input_ids=ROWS).logits.detach(), "merged": weights(model.merge_and_unload())}


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_trains_saves_and_merges(pretrained, tmp_path, adapter):
    source = pretrained / "llama"
    zero = {} if adapter == "tokens" else TIGHT  # The next test has tokens with too little room.

    def rank():
        trainer = make_trainer(source, tmp_path, adapter, zero)
        trainer.train()
        trainer.save_model(tmp_path / "adapter")
        result = outcome(trainer)
        with deepspeed.zero.GatheredParameters(trainer.model.parameters()):
            if dist.get_rank() == 0:
                trainer.model.save_pretrained(tmp_path / "gathered")
        with deepspeed.zero.GatheredParameters(trainer.model.parameters(), modifier_rank=0):
            merged = trainer.model.merge_and_unload()
            merged.save_pretrained(tmp_path / "merged")
        return result | {"merged": weights(merged), "logits": merged(ROWS.to(merged.device)).logits.detach().cpu()}

    @alone
    def reloaded(folder):
        return peft.PeftModel.from_pretrained(load(source), folder)(input_ids=ROWS).logits.detach()

    results, expected = run_ranks(rank), plain(source, adapter)
    assert_trained_alike(results, expected)
    for merged in (results[0]["merged"], results[1]["merged"], saved_weights(tmp_path / "merged")):
        assert_same(merged, expected["merged"])
    for logits in (results[1]["logits"], reloaded(tmp_path / "adapter"), reloaded(tmp_path / "gathered")):
        assert_same(logits, expected["logits"], 1e-4)


@pytest.mark.parametrize("name, zero", [("llama", {"stage3_param_persistence_threshold": 0, **TIGHT}), ("mixtral", {})])
def test_trainable_tokens_change_only_their_rows(pretrained, tmp_path, name, zero):
    """Llama's embeddings are tied to its head here, and Mixtral's are not."""

    def rank():
        trainer = make_trainer(pretrained / name, tmp_path, "tokens", zero)
        trainer.train()
        result = outcome(trainer)
        return result | {"merged": weights(trainer.model.merge_and_unload())}  # With no gather around the merge.

    results, expected = run_ranks(rank), plain(pretrained / name, "tokens")
    assert_trained_alike(results, expected)
    key = "model.embed_tokens.weight"
    for result in results:
        assert_same(result["merged"], expected["merged"])
        changed = (result["merged"][key] != saved_weights(pretrained / name)[key]).any(1).nonzero().flatten()
        assert changed.tolist() == TRAINED_TOKENS


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_resumes_with_gradient_checkpointing(pretrained, tmp_path, reentrant):
    def rank(checkpoint):
        settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
        settings |= {"save_strategy": "steps", "save_steps": 2}
        trainer = make_trainer(pretrained / "llama", tmp_path, "lora", TIGHT, **settings)
        trainer.model.enable_input_require_grads()
        trainer.train(resume_from_checkpoint=checkpoint)
        return outcome(trainer)

    results = run_ranks(rank, None) + run_ranks(rank, str(tmp_path / "checkpoint-2"))
    assert_trained_alike(results, plain(pretrained / "llama", "lora"))


def test_a_saved_adapter_loads_into_a_sharded_model_and_merges(pretrained, tmp_path):
    @alone
    def save():
        model = peft.get_peft_model(load(pretrained / "llama"), _lora(init_lora_weights=False))
        model.save_pretrained(tmp_path / "adapter")
        return weights(model.merge_and_unload())

    def rank():
        _args = arguments(tmp_path, auto_config(3))
        return weights(
            peft.PeftModel.from_pretrained(load(pretrained / "llama"), tmp_path / "adapter").merge_and_unload()
        )

    expected = save()
    assert_same(run_ranks(rank), [expected, expected])
