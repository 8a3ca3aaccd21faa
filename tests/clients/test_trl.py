"""TRL: SFT, DPO with its reference engine, and generation with the hooks taken off."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from clients.common import (
    BATCH,
    EOS,
    PAD,
    TIGHT,
    VOCABULARY,
    alone,
    arguments,
    assert_trained_alike,
    auto_config,
    examples,
    load,
    outcome,
    plain_steps,
    plain_training,
    tokens,
)
from datasets import Dataset
from ranks import run_ranks
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Trainer, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.models.utils import unwrap_model_for_generation

import deepspeed
from deepspeed.module_inject.layers import GatherReplacedLayerParams

ROWS, PROMPT = tokens(3 * BATCH), 3
LAYOUTS = pytest.mark.parametrize("stage, zero", [(2, {}), (3, TIGHT)], ids=["2", "3-tight"])


def tokenizer():
    """Each token is written as its number."""
    words = Tokenizer(models.WordLevel({f"<{i}>": i for i in range(VOCABULARY)}, unk_token=f"<{PAD}>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token=f"<{PAD}>", eos_token=f"<{EOS}>")


def texts(rows):
    return ["".join(f" <{token}>" for token in row) for row in rows.tolist()]


def completion_logps(model, rows):
    logits = model(input_ids=rows).logits[:, PROMPT - 1 : -1]
    return -F.cross_entropy(logits.transpose(1, 2), rows[:, PROMPT:], reduction="none")


@LAYOUTS
def test_sft(pretrained, tmp_path, stage, zero):
    def rank():
        args = arguments(tmp_path, auto_config(stage, zero=zero), SFTConfig)
        data = Dataset.from_dict({"input_ids": ROWS.tolist()})
        trainer = SFTTrainer(str(pretrained / "llama"), args, train_dataset=data, processing_class=tokenizer())
        trainer.train()
        return outcome(trainer)

    assert_trained_alike(run_ranks(rank), plain_training(pretrained / "llama", ROWS.split(BATCH)))


def test_sft_under_tensor_parallelism(pretrained, tmp_path):
    """Its loss reads the output layer's weight without calling the layer."""

    def rank():
        args = arguments(tmp_path, auto_config(2, tensor_parallel={"autotp_size": 2}), SFTConfig)
        data = Dataset.from_dict({"input_ids": ROWS.tolist()})
        trainer = SFTTrainer(str(pretrained / "llama"), args, train_dataset=data, processing_class=tokenizer())
        trainer.train()
        with GatherReplacedLayerParams(trainer.model.parameters()):
            return outcome(trainer)

    assert_trained_alike(run_ranks(rank, world=4), plain_training(pretrained / "llama", ROWS.split(BATCH)))


@LAYOUTS
def test_dpo(pretrained, tmp_path, stage, zero):
    rejected, beta = torch.cat([ROWS[:, :PROMPT], tokens(len(ROWS), seed=2)[:, PROMPT:]], 1), 0.3

    def rank():
        args = arguments(tmp_path, auto_config(stage, zero=zero), DPOConfig, beta=beta)
        columns = {"prompt": ROWS[:, :PROMPT], "chosen": ROWS[:, PROMPT:], "rejected": rejected[:, PROMPT:]}
        data = Dataset.from_dict({name: texts(rows) for name, rows in columns.items()})
        model, reference = load(pretrained / "llama"), load(pretrained / "llama")
        trainer = DPOTrainer(model, reference, args, train_dataset=data, processing_class=tokenizer())
        trainer.train()
        assert isinstance(trainer.ref_model, deepspeed.DeepSpeedEngine)
        return outcome(trainer)

    @alone
    def plain():
        reference = load(pretrained / "llama").requires_grad_(False)

        def reward(model, rows):
            rows = F.pad(rows, (0, 1), value=EOS)
            return beta * (completion_logps(model, rows) - completion_logps(reference, rows)).sum(1)

        def loss(model, pair):
            return -F.logsigmoid(reward(model, pair[0]) - reward(model, pair[1])).mean()

        return plain_steps(load(pretrained / "llama"), zip(ROWS.split(BATCH), rejected.split(BATCH), strict=True), loss)

    assert_trained_alike(run_ranks(rank), plain())


@pytest.mark.parametrize("gather, zero", [(True, {}), (False, TIGHT)])
def test_generates_between_updates(pretrained, tmp_path, gather, zero):
    def generate(model, rank):
        """The ranks stop at different lengths."""
        prompt = ROWS[rank : rank + 1, :PROMPT].to(model.device)
        return model.generate(prompt, max_new_tokens=3 + 4 * rank, do_sample=False).tolist()

    def rank():
        args, samples = arguments(tmp_path, auto_config(3, zero=zero)), []
        trainer = Trainer(load(pretrained / "llama"), args, train_dataset=examples(ROWS))

        class Sample(TrainerCallback):
            def on_step_end(self, *_, **__):
                with unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator, gather) as model:
                    assert any(module._forward_pre_hooks for module in model.modules()) != gather
                    samples.append(generate(model, dist.get_rank()))

        trainer.add_callback(Sample())
        trainer.train()
        assert trainer.model.lm_head.weight.numel() == 0
        return outcome(trainer) | {"samples": samples}

    @alone
    def plain_sample(state, rank):
        model = load(pretrained / "llama")
        model.load_state_dict(state, strict=False)
        return generate(model, rank)

    results, expected = run_ranks(rank), plain_training(pretrained / "llama", ROWS.split(BATCH))
    assert_trained_alike(results, expected)
    for index, result in enumerate(results):
        assert result["samples"] == [plain_sample(state, index) for state in expected["weights"]]


def test_grpo(pretrained, tmp_path):
    """Sampling is random, so plain PyTorch trains on the samples that the ranks drew."""

    def rank():
        seen = {}

        class Recording(GRPOTrainer):
            def compute_loss(self, model, inputs, *args, **kwargs):
                rows = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
                batch = [part.cpu() for part in (rows, inputs["completion_mask"], inputs["advantages"])]
                seen.setdefault(self.state.global_step, []).append(batch)
                return super().compute_loss(model, inputs, *args, **kwargs)

        def reward(completion_ids, **_):
            return [float(sum(ids)) for ids in completion_ids]

        settings = {"num_generations": 4, "max_completion_length": 5, "max_steps": 3, "loss_type": "grpo"}
        args = arguments(tmp_path, auto_config(3), GRPOConfig, **settings)
        data = Dataset.from_dict({"prompt": texts(ROWS[:, :PROMPT])})
        trainer = Recording(load(pretrained / "llama"), reward, args, data, processing_class=tokenizer())
        trainer.train()
        return outcome(trainer) | {"seen": seen}

    def loss(model, parts):
        total = 0
        for rows, mask, advantages in parts:
            logps = completion_logps(model, rows)
            total -= (advantages * ((logps - logps.detach()).exp() * mask).sum(1) / mask.sum(1)).mean()
        return total / len(parts)

    results = run_ranks(rank)
    batches = [results[0]["seen"][step] + results[1]["seen"][step] for step in range(3)]
    assert_trained_alike(results, plain_training(pretrained / "llama", batches, loss=loss))
