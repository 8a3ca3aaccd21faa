"""ds_plan: its figures against measured runs, the config that it writes, and what it says of bad input."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from offload.kit import needs_cpu
from ranks import run_ranks

import deepspeed
from deepspeed._planning import cli
from deepspeed._planning.estimates import FORMS, Choice
from deepspeed._planning.job import Cluster, Job
from deepspeed._planning.models import build_model, load_config
from deepspeed._planning.trace import trace
from deepspeed.runtime.config import parse_config

TINY = {"hidden_size": 128, "intermediate_size": 800, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY |= {"num_hidden_layers": 3, "vocab_size": 1000}
# 2 x 32000 x 4096 in the embeddings, and 2 x (4 x 4096^2 + 3 x 4096 x 11008 + 2 x 4096) + 4096 in the rest.
WIDE, WIDE_SIZE = {"model_type": "llama", "num_hidden_layers": 2}, "666,914,816"

pytestmark = needs_cpu  # The command runs a backward in this process, if only on the meta device.


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder. Returns what it printed, and then its error."""
    monkeypatch.chdir(tmp_path)

    def run(options, config=WIDE, source="config.json"):
        if config:
            Path(source).write_text(json.dumps(config))
        try:
            cli.main([source, *options.split()])
        except SystemExit as stop:
            return "".join(capsys.readouterr()) + str(stop.code)
        return capsys.readouterr().out

    return run


def written():
    return json.loads(Path("ds_config.json").read_text())


def rows_of(text):
    """By stage and offload, the seconds and the mesh."""
    found = re.findall(r"^(\d) +(none|optimizer=cpu) +(?:[\d.,]+ +){6}([\d.,]+)  (.+?)  ", text, re.MULTILINE)
    return {(int(stage), offload): (float(seconds), mesh) for stage, offload, seconds, mesh in found}


def test_the_peak_is_what_the_allocator_measures():
    compare = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/planning.py"))["compare"]
    llama = {"model_type": "llama", **TINY}
    tied = llama | {"tie_word_embeddings": True}
    mixtral = llama | {"model_type": "mixtral", "num_hidden_layers": 2, "num_local_experts": 4}
    two = Cluster(2)
    cases = [
        (llama, Job(two, 2, 96, precision="fp32", tensor=2), Choice(2)),
        (tied, Job(two, 1, 48, 2, "fp32", checkpointing=True), Choice(1)),
        (tied, Job(two, 1, 16, form=FORMS["8bit"]), Choice(3, "cpu")),
        (mixtral, Job(two, 1, 16, precision="fp32", expert=2), Choice(3)),
        (mixtral, Job(two, 1, 16, precision="fp32", expert=2), Choice(3, "cpu", "cpu")),
    ]
    for values, job, choice in cases:
        predicted, measured = compare(values, job, choice)
        assert predicted == pytest.approx(measured, rel=0.02), job


def test_a_slow_network_gets_hybrid_sharding_and_the_time_follows_the_bytes(plan):
    options = "--gpu_memory 80 --num_gpus 8 --num_nodes 2 --gradient_accumulation_steps 4 --tflops 1 --force"
    fast = rows_of(plan(f"{options} --network 3200Gb"))
    # A token meets each weight but the embedding's in 6 operations. Attention has 7 causal products, at half the rate.
    size = int(WIDE_SIZE.replace(",", ""))
    compute = 4 * 2048 * (6 * (size - 32000 * 4096) + 2 * 14 * 2048 * 4096) / 1e12
    assert fast[3, "none"] == (pytest.approx(compute, rel=0.01), "shard 16")
    assert "shard_size" not in written()["zero_optimization"]
    slow = rows_of(plan(f"{options} --network 10MB"))
    # Each node sends the other all gradients once, and only the last backward can hide some of that.
    wire = 2 * size / (0.88 * 10e6)
    seconds, mesh = slow[3, "none"]
    assert mesh == "replicate 2 x shard 8" and wire + compute * 3 / 4 < seconds < wire + compute
    assert parse_config(written()).zero_config.shard_size == 8


def test_a_mixture_on_slow_links_gets_its_experts_divided(plan):
    mixtral = {"model_type": "mixtral", "num_hidden_layers": 2}
    text = plan("--gpu_memory 24 --num_gpus 4 --gpu_link 10GB --seq_len 256", mixtral)
    assert ", expert 4." in text and parse_config(written()).expert_parallel.autoep_size == 4


@pytest.mark.parametrize(
    "options, expected",
    [
        ("--gpu_memory 8GB --seq_len 8", "--optimizer_state 16bit"),
        ("--gpu_memory 12GB --seq_len 4096 --micro_batch 8 --host_memory 2GB", "--micro_batch"),
        ("--gpu_memory 12GB --seq_len 32768 --num_gpus 4 --precision fp16", "--sequence_parallel"),
    ],
)
def test_each_listed_change_gives_what_it_promises(plan, options, expected):
    remedies = re.findall(r"^ +([\d,]+)  (\d) +.+? ([\d.]+)  (--.*)$", plan(options), re.MULTILINE)
    assert any(expected in more for *_, more in remedies), remedies
    paces = [int(pace.replace(",", "")) for pace, *_, more in remedies if "--num_nodes" not in more]
    assert paces == sorted(paces, reverse=True)
    for _, stage, gib, more in remedies:
        assert re.search(rf"^{stage} .* {gib} .*recommended", plan(f"{options} {more} --force"), re.MULTILINE), more
        assert any(parse_config(written()).lean_keys) == ("--optimizer_state" in more)


def test_smaller_gpus_get_higher_stages_and_then_offload(plan):
    found = []
    for memory in (12, 5, 3.4, 2.4, 1.4, 1.15):
        text = plan(f"--num_gpus 4 --gpu_memory {memory}GB --reserve 0 --seq_len 64 --force")
        rows = [line for line in text.splitlines() if re.match(r"\d  ", line)]
        fits = [float(re.findall(r"\d+\.\d\d", row)[3]) <= memory for row in rows]
        assert fits == ["GPU" not in row for row in rows] and "recommended" in rows[fits.index(True)]
        zero = parse_config("ds_config.json").zero_config
        found.append((zero.stage, bool(zero.offload_optimizer) + bool(zero.offload_param)))
    assert found == [(0, 0), (1, 0), (3, 0), (1, 1), (3, 1), (3, 2)]


def test_the_written_config_trains_as_plain_pytorch_does(plan, tmp_path):
    options = "--num_gpus 2 --precision fp32 --seq_len 8 --reserve 0 --gpu_memory 8MB --nvme_path swap"
    assert "offload optimizer=nvme" in plan(f"{options} --host_memory 16MB", {"model_type": "llama", **TINY})

    def rank():
        def model():
            torch.manual_seed(0)
            return transformers.AutoModelForCausalLM.from_config(load_config("config.json"))

        plain, ids = model(), torch.arange(16).view(2, 8)
        optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-5, weight_decay=0)
        engine = deepspeed.initialize(model=model(), config="ds_config.json")[0]
        mine = ids.chunk(2)[torch.distributed.get_rank()]
        for _ in range(2):
            engine.backward(engine(mine, labels=mine).loss)
            engine.step()
            plain(ids, labels=ids).loss.backward()
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return [each(ids, labels=ids).loss.item() for each in (engine, plain, model())]

    ours, plain, untrained = run_ranks(rank)[0]
    assert ours == pytest.approx(plain, abs=1e-4) and ours < untrained - 1e-2


def test_trainer_fills_in_its_settings(plan):
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

    plan("--gpu-memory 80 --micro-batch 3 --seq_len 8 --trainer")

    def rank():
        config = HfTrainerDeepSpeedConfig("ds_config.json")
        settings = {"per_device_train_batch_size": 3, "learning_rate": 0.25, "max_grad_norm": 2.0}
        arguments = transformers.TrainingArguments("out", bf16=True, use_cpu=True, **settings)
        config.trainer_config_process(arguments)
        config.trainer_config_finalize(arguments, build_model(load_config("."), torch.bfloat16), 10)
        return config.config

    config = parse_config(run_ranks(rank, world=1)[0])
    assert (config.optimizer.params["lr"], config.gradient_clipping) == (0.25, 2.0)


@pytest.mark.parametrize(
    "options, advice",
    [
        ("--gpu_memory 8GB --micro_batch 64", "try --gradient_checkpointing or a smaller --micro_batch"),
        ("--gpu_memory 1.5GB --seq_len 8", "Use larger GPUs"),
        ("--gpu_memory 8GB --seq_len 8 --host_memory 4GB", "give a folder with --nvme_path"),
        ("--gpu_memory 8GB --seq_len 8 --host_memory 1GB --nvme_path swap", "of host memory even with NVMe"),
    ],
)
def test_when_nothing_fits_it_says_why_and_writes_nothing(plan, options, advice):
    text = plan(options)
    assert "error: nothing fits" in text and advice in text and "yes" not in text
    assert not Path("ds_config.json").exists()


def test_a_file_is_replaced_only_when_asked(plan):
    Path("ds_config.json").write_text("mine")
    options = "--gpu_memory 80 --activation_memory 1GB"
    assert "pass --force" in plan(options) and Path("ds_config.json").read_text() == "mine"
    assert "Wrote" in plan(f"{options} --force") and written()["bf16"] == {"enabled": True}
    assert "Wrote" in plan(options)  # It would not change.
    assert "the model's own config" in plan(f"{options} --force --output config.json")
    assert "cannot write nowhere/x.json" in plan(f"{options} --output nowhere/x.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_folder_or_a_file_as_an_editor_saved_it(plan, encoding):
    Path("my model").mkdir()
    text = '{\r\n  "model_type": "llama", // cut down\r\n  "num_hidden_layers": 2,\r\n}'
    Path("my model/config.json").write_bytes(text.encode(encoding))
    assert WIDE_SIZE in plan("--gpu_memory 80 --activation_memory 0", None, "my model")


def test_a_models_own_code_runs_only_when_trusted(plan, monkeypatch, tmp_path):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    Path("own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = {
        **WIDE,
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"},
    }
    assert "pass --trust_remote_code" in plan("--gpu_memory 80", config, "small.json")
    assert f"Own: {WIDE_SIZE}" in plan("--gpu_memory 80 --seq_len 8 --trust_remote_code", config, "small.json")


@pytest.mark.parametrize(
    "options, config, source, message",
    [
        ("", None, "missing.json", "missing.json does not exist"),
        ("", None, ".", "has no config.json"),
        ("", {"zero_optimization": {}}, "a.json", 'has no "model_type"'),
        ("", {"model_type": "lama"}, "a.json", "lama"),
        ("", {**WIDE, "hidden_size": "wide"}, "a.json", "hidden_size"),
        ("", {**WIDE, "num_hidden_layers": -1}, "a.json", "-1 as the number of layers"),
        ("", {"model_type": "whisper"}, "a.json", "with --activation_memory"),
        ("--num_gpus 0", WIDE, "a.json", "'0' is not a whole number"),
        ("--gpu_memory 81920", WIDE, "a.json", "add the unit"),
        ("--network 100", WIDE, "a.json", "100Gb, in bits"),
        ("--precision fp16 --optimizer_state 16bit", WIDE, "a.json", "one of fp32, masters, 8bit"),
        ("--offload_activations", WIDE, "a.json", "needs --gradient_checkpointing"),
        ("--num_gpus 4 --tensor_parallel 3", WIDE, "a.json", "must divide --num_gpus"),
        ("--num_gpus 64 --tensor_parallel 64", WIDE, "a.json", "cannot split"),
        ("--num_gpus 2 --sequence_parallel 2 --attention eager", WIDE, "a.json", "fused attention"),
        ("--gpu_memory 1GB", WIDE, "a.json", "--reserve"),
    ],
)
def test_bad_input_is_named(plan, options, config, source, message):
    text = plan(f"--gpu_memory 80 {options}", config, source)
    assert "error" in text and message in text and not Path("ds_config.json").exists()


@pytest.mark.parametrize("kind", ["mixtral", "bert", "t5", "vit"])
def test_other_kinds_of_model_are_traced(kind):
    config = transformers.AutoConfig.for_model(kind, **{**TINY, "num_hidden_layers": 1})
    model = build_model(config, torch.float16)
    one, two, three = (trace(model, Job(micro_batch=64 * batch, seq_len=128)).peak for batch in (1, 2, 3))
    assert two - one == pytest.approx(three - two, rel=0.01) and two > 1.9 * one > 64 * 128 * 128 * 2


@pytest.mark.parametrize(
    "more",
    [
        {"attn_implementation": "flash_attention_2"},
        {"_attn_implementation": "flash_attention_2"},
        {"architectures": ["LlamaForSequenceClassification"]},
    ],
)
def test_a_config_needs_neither_its_kernel_nor_a_padding_token(plan, more):
    text = plan("--gpu_memory 80 --seq_len 8 --micro_batch 2", WIDE | more)
    assert "sdpa attention" in text and "Wrote" in text


def test_a_head_that_the_file_unties_is_counted(plan):
    sizes = []
    for tied in (True, False):
        text = plan("--gpu_memory 80 --activation_memory 0 --force", {"model_type": "t5", "tie_word_embeddings": tied})
        sizes.append(int(re.search(r"([\d,]+) parameters", text)[1].replace(",", "")))
    assert sizes[1] - sizes[0] == 32128 * 512


def test_eager_attention_keeps_the_scores():
    def peak(attention):
        config = transformers.AutoConfig.for_model("llama", **TINY)
        return trace(build_model(config, torch.float32, attention), Job(seq_len=4096)).peak

    scores = 3 * 4 * 4096**2 * 4  # Layers, heads, pairs of tokens, bytes.
    assert peak("sdpa") < scores / 2 and peak("eager") > scores
