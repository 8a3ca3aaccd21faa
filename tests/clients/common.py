"""Tiny models, their data, and the one-process PyTorch loop that every client is compared with."""

import functools
import os

import torch
import torch.nn.functional as F
import transformers
from accelerate import PartialState
from ranks import run_ranks
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import deepspeed

ON_CPU = os.environ["DS_ACCELERATOR"] == "cpu"
VOCABULARY, LENGTH, PAD, EOS = 61, 8, 0, 1
# With a large epsilon, Adam's result depends on the gradient's scale and not on its rounding.
ADAM = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.0}
CLIP = 1.5
MICRO, ACCUMULATION, RANKS = 2, 2, 2
BATCH = MICRO * ACCUMULATION * RANKS
# Too little room for the model, so that stage 3 gathers and releases all the time.
TIGHT = {"stage3_max_live_parameters": 0, "stage3_max_reuse_distance": 0}

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": None}
_DECODER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, **_TOKENS}
CONFIGS = {
    "llama": transformers.LlamaConfig(tie_word_embeddings=True, **_DECODER),
    "mixtral": transformers.MixtralConfig(num_key_value_heads=1, num_local_experts=16, **_DECODER),
    "t5": transformers.T5Config(
        d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, dropout_rate=0.0, decoder_start_token_id=PAD, **_TOKENS
    ),
}


def model_class(config):
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def load(folder):
    return model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder)


def alone(function):
    """Run in a process of its own, so that the one that forks the ranks starts no threads and keeps no state."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        return run_ranks(lambda: function(*args, **kwargs), world=1, start=False)[0]

    return call


def tokens(count, seed=0):
    return torch.randint(2, VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(seed))


def examples(rows):
    return [{"input_ids": row, "labels": row} for row in rows]


def language_loss(model, rows):
    if model.config.is_encoder_decoder:
        return model(input_ids=rows, labels=rows).loss
    return F.cross_entropy(model(input_ids=rows).logits[:, :-1].flatten(0, 1).float(), rows[:, 1:].flatten())


def weights(model):
    """Collective for a sharded model."""
    with deepspeed.zero.GatheredParameters(model.parameters()):
        return {name: param.detach().cpu().clone() for name, param in model.named_parameters()}


def plain_steps(model, batches, loss=language_loss, rate=lambda step: 1.0, optimizer=None):
    """Train on whole batches. Returns the loss, the norm before clipping and the weights of each step."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), **ADAM)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    history = {"loss": [], "grad_norm": [], "weights": []}
    for batch in batches:
        value = loss(model.train(), batch)
        value.backward()
        history["grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        history["loss"].append(value.item())
        history["weights"].append({name: param.detach().clone() for name, param in model.named_parameters()})
    return history


@alone
def plain_training(folder, batches, **options):
    return plain_steps(load(folder), batches, **options)


@alone
def saved_weights(folder):
    return {name: param.detach() for name, param in load(folder).named_parameters()}


def assert_same(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


def auto_config(stage, **more):
    """A config as users of transformers write it, which leaves every value that it can to the client."""
    zero = {"stage": stage, "reduce_bucket_size": "auto"}
    if stage == 3:
        zero |= {"stage3_prefetch_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"}
        zero |= {"stage3_gather_16bit_weights_on_model_save": True}
    batch = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    precision = {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    return {**dict.fromkeys(batch, "auto"), **precision, "zero_optimization": zero | more.pop("zero", {}), **more}


def start_accelerate():
    """With no device to detect, Accelerate counts one process unless it is told the backend."""
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(**({"backend": "gloo"} if ON_CPU else {}))


def arguments(folder, config, kind=transformers.TrainingArguments, **more):
    """Make these before the model: they are what makes `from_pretrained` build it under `zero.Init`."""
    start_accelerate()
    settings = {
        "output_dir": str(folder),
        "deepspeed": config,
        "use_cpu": ON_CPU,
        "accelerator_config": {"use_configured_state": True},
        "per_device_train_batch_size": MICRO,
        "per_device_eval_batch_size": MICRO,
        "gradient_accumulation_steps": ACCUMULATION,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "learning_rate": ADAM["lr"],
        "adam_beta1": ADAM["betas"][0],
        "adam_beta2": ADAM["betas"][1],
        "adam_epsilon": ADAM["eps"],
        "max_grad_norm": CLIP,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "bf16": False,
    }
    return kind(**settings | more)


def logged(trainer, key):
    return [float(entry[key]) for entry in trainer.state.log_history if key in entry]


def outcome(trainer):
    engine = trainer.model_wrapped
    assert isinstance(engine, deepspeed.DeepSpeedEngine) and engine.dp_world_size == RANKS
    return {key: logged(trainer, key) for key in ("loss", "grad_norm")} | {"weights": weights(trainer.model)}


def assert_trained_alike(outcomes, expected, tolerance=2e-5):
    for result in outcomes:
        assert_same(result["weights"], expected["weights"][-1], tolerance)
        for key in ("loss", "grad_norm"):
            assert_same(result[key], expected[key], 10 * tolerance)
