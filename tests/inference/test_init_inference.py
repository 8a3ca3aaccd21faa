"""`init_inference` against the plain model."""

import json
import os
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from inference.kit import CONFIGS, assert_generates_alike, blank, build, generate, prompts
from oracle import assert_same, device
from ranks import run_ranks
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

import deepspeed
from deepspeed._comm.host import RanksOutOfStep
from deepspeed.checkpoint.errors import CheckpointError
from deepspeed.inference.config import DeepSpeedInferenceConfig, default_inference_config


def elements(model):
    return sum(param.numel() for param in model.parameters())


def split(model, **options):
    return deepspeed.init_inference(model, **{"dtype": torch.float32, "mp_size": 2, **options})


def test_one_process_casts_and_starts_no_group():
    def alone():
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"):
            del os.environ[name]
        for given, dtype in (({}, torch.half), ({"dtype": "bf16"}, torch.bfloat16), ({"dtype": None}, torch.float32)):
            model, plain = build("llama"), build("llama")
            for param in plain.parameters():  # As from_pretrained does, which leaves the rotary table in fp32.
                param.data = param.data.to(dtype)
            engine = deepspeed.init_inference(model, replace_with_kernel_inject=True, max_tokens=2, **given)
            assert isinstance(engine, deepspeed.InferenceEngine) and engine.module is model
            assert engine.config is model.config and engine.dtype is dtype and not dist.is_initialized()
            assert_same(generate(engine), generate(plain))

        norm = deepspeed.init_inference(nn.BatchNorm1d(2).eval(), dtype=torch.bfloat16)
        assert norm.running_mean.dtype is torch.bfloat16 and norm.num_batches_tracked.dtype is torch.long
        t5 = deepspeed.init_inference(build("t5"))
        assert all((p.dtype is torch.float32) == (".wo." in name) for name, p in t5.named_parameters())

        with mock.patch("deepspeed._inference.engine.select_device", return_value=torch.device("meta")):
            for stays in (False, True):
                assert deepspeed.init_inference(nn.Linear(1, 1), keep_module_on_host=stays).weight.is_cpu == stays

        with pytest.raises(RuntimeError, match="profile_model_time"):
            engine.model_times()
        engine.profile_model_time()
        generate(engine, length=3)
        times = engine.model_times()
        assert len(times) == 3 and min(times) > 0 and engine.model_times() == []
        engine.compile("eager")
        assert engine.is_compiled and engine.module._compiled_call_impl
        with pytest.raises(ValueError, match="tp_size is 2, which does not divide the 1 rank"):
            split(build("llama"))

    run_ranks(alone, world=1, start=False)


def test_only_what_transformers_keeps_in_fp32_escapes_the_cast(tmp_path):
    def alone():
        build("t5").save_pretrained(tmp_path)
        expected = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path, dtype=torch.half).to(device())
        with deepspeed.OnDevice(torch.half):
            empty = blank("t5")
        loaded = deepspeed.init_inference(empty, checkpoint=tmp_path).module
        wrapped = deepspeed.init_inference(nn.Sequential(build("t5"))).module[0]
        for model in (loaded, wrapped):
            torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)

        own = nn.Linear(2, 2)  # In fp32, its table would promote the activations, which the next layer refuses.
        own.register_buffer("inv_freq", torch.ones(2))
        assert deepspeed.init_inference(own).inv_freq.dtype is torch.half

    run_ranks(alone, world=1)


def test_split_families_generate_the_plain_tokens():
    def rank():
        for name in CONFIGS:
            engine, plain = split(build(name)), build(name)
            assert elements(engine) < 0.9 * elements(plain), name
            assert_generates_alike(engine, plain)

    run_ranks(rank)


def test_ways_to_generate_when_split():
    def rank():
        engine, plain = split(build("llama")), build("llama")
        with torch.inference_mode():
            assert_generates_alike(engine.module, plain, num_beams=2)
        assert_generates_alike(engine.module, plain, cache_implementation="static", disable_compile=True)

        torch.manual_seed(0)
        expected = generate(plain, do_sample=True, eos_token_id=[3, 4, 5], length=8)
        torch.manual_seed(dist.get_rank())
        assert_same(generate(engine, do_sample=True, eos_token_id=[3, 4, 5], length=8), expected, atol=2e-4)

        words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(37)}, "w0"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
        pipe = transformers.pipeline("text-generation", plain, tokenizer=tokenizer, device=device())
        texts = []
        for pipe.model in (plain, engine, engine.module):
            texts.append(pipe("w5 w9", max_new_tokens=4, do_sample=False)[0]["generated_text"])
        assert len(set(texts)) == 1 and texts[0].count("w") == 6

        with pytest.raises(RanksOutOfStep, match="same batch"):
            engine(prompts(dist.get_rank()))

    run_ranks(rank)


def test_groups_serve_their_own_prompts():
    def rank():
        engine, plain = deepspeed.init_inference(build("gpt2"), {"tp": {"tp_size": 2}}, dtype="fp32"), build("gpt2")
        copy = engine.get_data_parallel_rank()
        assert copy == dist.get_rank() // 2
        assert_generates_alike(engine, plain, seed=copy, length=2 + copy)
        mpu = types.SimpleNamespace(get_model_parallel_group=lambda: engine.mp_group)
        for given in ({"mpu": mpu}, {"tensor_parallel": {"tp_group": engine.mp_group}}):
            assert elements(split(build("gpt2"), mp_size=1, **given)) == elements(engine) < elements(plain)
        assert elements(split(build("gpt2"), tp={"enabled": False})) == elements(plain)
        with pytest.raises(ValueError, match="tp_size is 4, but the given group has 2"):
            split(plain, mp_size=4, mpu=mpu)

        own = nn.Linear(2, 2)  # As Megatron's, it has split itself.
        own.weight.tensor_model_parallel = True
        torch.manual_seed(dist.get_rank())
        assert elements(split(own, tensor_parallel={"mpu": mpu}, moe_experts=[1], moe_type="standard")) == 6
        drawn = torch.rand(2, device=device())
        torch.manual_seed(2 * copy)
        assert_same(drawn, torch.rand(2, device=device()))

    run_ranks(rank, world=4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen, self.narrow = nn.Linear(4, 10), nn.Linear(10, 4)

    def forward(self, x):
        return x + self.narrow(self.widen(x).tanh())


def test_injection_policy_names_the_row_layers():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(Block(), Block(), nn.Linear(4, 4)).to(device())

    def rank():
        specs = [{"patterns": ".*widen"}, {"patterns": ".*narrow", "partition_type": "row"}]
        for given in ({"injection_policy": {Block: "narrow"}}, {"tp": {"partition_config": {"layer_specs": specs}}}):
            engine, x = split(make(), **given), torch.randn(3, 4).to(device())
            assert [tuple(p.shape) for p in engine.module[1:].parameters() if p.dim() > 1] == [(5, 4), (4, 5), (4, 4)]
            assert_same(engine(x), make()(x), atol=1e-6)
        for name, rows in (("gpt2", ("attn.c_proj", "mlp.c_proj")), ("t5", ("SelfAttention.o", "DenseReluDense.wo"))):
            model = build(name)
            block = next(type(each) for each in model.modules() if type(each).__name__.endswith("Block"))
            assert_generates_alike(split(model, injection_policy={block: rows}), build(name))
        for policy, words in (({Block: "shrink"}, "no such layer in a Block"), ({Block: Block}, "must map a class")):
            with pytest.raises(ValueError, match=words):
                split(make(), injection_policy=policy)
        with pytest.raises(ValueError, match="neither a tp_plan nor a layer spec"):
            split(make())

    run_ranks(rank)


def test_a_meta_model_loads_its_slices(tmp_path):
    def meta(name):
        with deepspeed.OnDevice(torch.bfloat16):
            return blank(name)

    def save():
        for name in ("qwen2", "gptj"):
            build(name).save_pretrained(tmp_path / name, max_shard_size="20KB")
        entries = list(build("qwen2").state_dict().items())
        for half in (0, 1):
            torch.save(dict(entries[half::2]), tmp_path / f"{half}.bin")
        (tmp_path / "list.json").write_text(json.dumps(listing | {"base_dir": str(tmp_path)}))

    def rank():
        for size, name, given in (
            (2, "qwen2", {"checkpoint": tmp_path / "qwen2"}),
            (2, "gptj", {"checkpoint": str(tmp_path / "gptj")}),
            (2, "qwen2", {"checkpoint": tmp_path / "list.json"}),
            (1, "qwen2", {"checkpoint": listing, "base_dir": tmp_path}),
        ):
            engine = split(meta(name), mp_size=size, **given)
            assert_generates_alike(engine, build(name))
            assert elements(engine) == elements(split(build(name), mp_size=size))

        with pytest.raises(ValueError, match="meta device, so init_inference needs a `checkpoint`"):
            split(meta("qwen2"))
        with pytest.raises(CheckpointError, match="lacks some of the model's weights"):
            split(meta("qwen2"), checkpoint=tmp_path / "0.bin")
        with pytest.raises(NotImplementedError, match="split already"):
            split(meta("qwen2"), checkpoint=listing | {"parallelization": "tp"})
        model = Block()
        model.register_buffer("table", torch.ones(2, device="meta"), persistent=False)
        with pytest.raises(ValueError, match="the buffer table is on the meta device"):
            split(model, checkpoint=tmp_path / "0.bin")
        with pytest.raises(CheckpointError, match="is a training checkpoint"):
            split(meta("qwen2"), checkpoint=Path(__file__).parents[1] / "checkpoint/fixtures/version1")
        with deepspeed.zero.Init():
            model = Block()
        with pytest.raises(ValueError, match="partitioned by ZeRO-3"):
            split(model)

    listing = {"type": "ds_model", "checkpoints": ["0.bin", "1.bin"], "version": 1.0}
    run_ranks(save, world=1, start=False)
    run_ranks(rank)


@pytest.mark.parametrize(
    "given, words",
    [
        ({"dtype": torch.int8}, "dtype: int8 asks for quantization"),
        ({"dtype": "fp64"}, 'dtype: must be "fp32"'),
        ({"quant": {"weight": {"post_init_quant": {"fc": {}}}}}, "quant.weight.post_init_quant is"),
        ({"moe": {"ep_size": 2}}, "moe.ep_size is 2"),
        ({"save_mp_checkpoint_path": "out"}, "save_mp_checkpoint_path is"),
        ({"tp_size": 2}, "did you mean tensor_parallel.tp_size"),
        ({"mp_size": 0}, "mp_size: .* greater than 0"),
        ({"mp_size": 2, "tp": {"tp_size": 4}}, "different sizes"),
        ({"config": {"mp_size": 2}, "mp_size": 4}, "mp_size is 2 in `config`, but 4"),
    ],
)
def test_a_bad_config_is_refused_by_name(given, words):
    with pytest.raises(deepspeed.DeepSpeedConfigError, match=words):
        deepspeed.init_inference(nn.Identity(), **given)


def test_defaults_load_and_older_names_count():
    assert DeepSpeedInferenceConfig(**json.loads(json.dumps(default_inference_config()))) == DeepSpeedInferenceConfig()
    config = DeepSpeedInferenceConfig(mp_size=2, kernel_inject=True, max_tokens=9, moe=False)
    assert (config.tensor_parallel.tp_size, config.replace_with_kernel_inject, config.max_out_tokens) == (2, True, 9)
