"""Whole weights out of a live engine or a checkpoint, and the commands."""

import errno
import json
import resource
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from checkpoint import kit
from ranks import run_ranks
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from deepspeed.checkpoint import ds_to_universal
from deepspeed.checkpoint.cli import main as ds_checkpoint
from deepspeed.checkpoint.utils import clone_tensors_for_torch_save, get_model_ckpt_name_for_rank
from deepspeed.utils import zero_to_fp32

GATHER = {"stage3_gather_16bit_weights_on_model_save": True}


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    root = tmp_path_factory.mktemp("saves")

    def body():
        for stage in range(4):
            for dtype in "fp32", "bf16":
                engine = kit.train(kit.make_engine(stage, dtype), kit.STEPS)
                engine.save_checkpoint(root / f"{stage}-{dtype}", "checkpoint", {"epoch": 7})

    run_ranks(body, world=3)
    return root


def read_shards(folder):
    (index,) = folder.glob("*.index.json")
    places, load = json.loads(index.read_text())["weight_map"], load_file if "safe" in index.name else torch.load
    assert {path.name for path in folder.iterdir()} == {index.name, *places.values()}
    return {name: load(folder / file)[name] for name, file in places.items()}


@pytest.mark.parametrize("stage", range(4))
def test_fp32_weights_with_frozen_and_tied_ones(saves, stage):
    for dtype in "fp32", "bf16":
        state = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(saves / f"{stage}-{dtype}")
        kit.assert_near(state, kit.oracle(), dtype)
        assert list(state) == list(kit.oracle()) and state["head.weight"] is state["embed.weight"]
        assert {tensor.dtype for tensor in state.values()} == {torch.float32, torch.int64}
        assert not torch.equal(state["up.weight"], state["up.weight"].bfloat16().float())  # The master, not its copy.


def test_the_functions_of_zero_to_fp32(saves, tmp_path):
    folder, want = saves / "3-fp32", kit.oracle()
    lazy = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(str(folder), "checkpoint", True, lazy_mode=True)
    kit.assert_near({n: t.contiguous() for n, t in lazy.items()}, {n: t for n, t in want.items() if "frozen" not in n})
    kit.assert_near(zero_to_fp32.load_state_dict_from_zero_checkpoint(kit.Net(), folder).state_dict(), want)
    for safe in False, True:
        output = tmp_path / str(safe)
        for size in "5GB", 100, "300B":  # Each export replaces the files of the one before.
            zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(folder, output, size, safe)
        kit.assert_near(read_shards(output), want)
    assert torch.load(get_model_ckpt_name_for_rank(folder / "checkpoint", "00"))["epoch"] == 7


def test_the_script_in_the_checkpoint_folder(saves, tmp_path):
    subprocess.run([sys.executable, "zero_to_fp32.py", ".", tmp_path], cwd=saves / "2-fp32", check=True)
    kit.assert_near(torch.load(tmp_path / "pytorch_model.bin"), kit.oracle())


def test_lightnings_converter(saves, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch.utilities.deepspeed")
    result = lightning.convert_zero_checkpoint_to_fp32_state_dict(saves / "3-fp32", tmp_path / "model.pt")
    kit.assert_near(result["state_dict"], kit.oracle())
    assert result["epoch"] == 7


def test_the_data_files_are_safetensors(saves):
    files = [load_file(path) for path in sorted(saves.glob("3-fp32/checkpoint/*.safetensors"))]
    pieces = [file["weight/up.weight"] for file in files if "weight/up.weight" in file]
    torch.testing.assert_close(torch.cat(pieces), kit.oracle()["up.weight"].flatten())


def test_inspect_and_verify(saves, capsys):
    ds_checkpoint(["inspect", str(saves / "3-bf16"), "--json", "--tensors"])
    summary = json.loads(capsys.readouterr().out)
    assert [summary[key] for key in ("zero_stage", "data_parallel_size", "global_steps")] == [3, 3, kit.STEPS]
    assert (summary["trained_elements"], summary["frozen_elements"]) == (139, 30)
    assert summary["tensors"]["head.weight"] == {"shape": [7, 5], "dtype": "bfloat16", "kind": "tied to embed.weight"}
    ds_checkpoint(["inspect", str(saves / "0-fp32/checkpoint"), "--tensors"])
    ds_checkpoint(["verify", str(saves / "0-fp32"), "--tag", "checkpoint"])
    text = capsys.readouterr().out
    assert "AdamW" in text and "frozen.bias" in text and text.endswith("is intact\n")


def test_convert_to_plain_weights(saves, tmp_path):
    ds_checkpoint(["convert", str(saves / "1-fp32"), str(tmp_path), "--dtype", "bf16"])
    state = load_file(tmp_path / "model.safetensors")
    kit.assert_near(state, kit.oracle(), "bf16")
    assert {tensor.dtype for tensor in state.values()} == {torch.bfloat16, torch.int64}


def test_conversions_resume_here_too(saves, tmp_path):
    source = str(saves / "2-fp32/checkpoint")
    for stage in range(4):
        for world in 5, 3:
            options = ["--to=upstream", f"--stage={stage}", f"--world_size={world}"]
            ds_checkpoint(["convert", source, str(tmp_path / str(stage)), *options])
        ds_checkpoint(["verify", str(tmp_path / str(stage))])
    ds_to_universal.main(
        ds_to_universal.parse_arguments(["--input_folder", source, "--output_folder", f"{tmp_path}/u"])
    )
    assert (tmp_path / "latest_universal").read_text() == "u"

    def body():
        for folder in "0", "1", "2", "3", "u":
            engine = kit.make_engine(3, seed=1)
            assert engine.load_checkpoint(tmp_path / folder)[1]["epoch"] == 7
            kit.assert_near(kit.weights(kit.train(engine, 6)), kit.oracle(6))

    run_ranks(body)


@pytest.mark.parametrize(
    "arguments, problem",
    [
        ("inspect {out}", "no checkpoint"),
        ("verify {saved} --tag other", r"no checkpoint tagged 'other'.*\['checkpoint'\]"),
        ("convert {saved} {out} --max_shard_size lots", "max_shard_size"),
        ("convert {saved} {out} --dtype int8", "not a floating-point dtype"),
        ("convert {saved} {out} --stage 2", "--stage does not apply"),
        ("convert {saved} {out} --to upstream --world_size 0", "on 0 ranks"),
        ("convert {saved} {saved} --to upstream", "is the checkpoint that is being converted"),
        ("convert {saved} {other} --to universal", "holds more than an earlier export"),
    ],
)
def test_bad_commands_end_with_one_line_and_write_nothing(saves, tmp_path, arguments, problem):
    before = sorted(saves.rglob("*"))
    with pytest.raises(SystemExit, match=f"^error: .*{problem}"):
        ds_checkpoint(arguments.format(saved=saves / "2-fp32", other=saves / "1-fp32", out=tmp_path / "out").split())
    assert sorted(saves.rglob("*")) == before and not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_conversion_takes_no_more_memory_for_a_model_ten_times_the_size(tmp_path):
    width, shard = 512, 4 << 20

    def save(layers):
        def stack():
            return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))

        engine = kit.make_engine(3, model=stack)
        engine.backward(engine(torch.ones(1, width, device=engine.device)).sum())
        engine.step()
        engine.save_checkpoint(tmp_path / str(layers))

    def convert(layers, *options):
        with kit.peak_growth() as growth:
            ds_checkpoint(["convert", str(tmp_path / str(layers)), str(tmp_path / f"{layers}{options[0]}"), *options])
        return growth[0]

    run_ranks(lambda: [save(layers) for layers in (8, 80)])
    limit = f"--max_shard_size={shard}"
    for options in ["--to=safetensors", limit], ["--to=torch", limit], ["--to=universal"]:
        small, large = (run_ranks(convert, layers, *options, world=1, start=False)[0] for layers in (8, 80))
        assert large < small + 2 * shard, options


@pytest.mark.parametrize("stage", range(4))
def test_a_live_engines_weights(tmp_path, stage):
    def body():
        engine = kit.train(kit.make_engine(stage, "bf16", zero=GATHER), 2)
        want, state = kit.weights(engine), engine._zero3_consolidated_16bit_state_dict()
        assert engine.save_16bit_model(tmp_path / "new") is True
        assert engine.save_16bit_model(str(tmp_path), "trained.safetensors", exclude_frozen_parameters=True) is True
        kit.train(engine, 3)
        kit.assert_same(torch.load(tmp_path / "new/pytorch_model.bin"), want)
        kit.assert_same(load_file(tmp_path / "trained.safetensors"), {n: want[n] for n in want if "frozen" not in n})
        if dist.get_rank():
            assert state is None
        else:
            kit.assert_same(state, want)
            assert state["head.weight"] is state["embed.weight"]

    run_ranks(body)


class HeadOnly(kit.Net):
    """Lists only a part of itself, under another name, as value-head wrappers do."""

    def state_dict(self, *args, **kwargs):
        return {f"value.{name}": value for name, value in self.down.state_dict(*args, **kwargs).items()}


def test_no_export_drops_a_trained_weight_that_the_state_dict_lacks(tmp_path):
    def wrapped():
        net = kit.Net()
        net.up = checkpoint_wrapper(net.up)
        return net

    def body():
        for stage, model in (2, wrapped), (2, HeadOnly), (3, HeadOnly):
            engine = kit.train(kit.make_engine(stage, model=model, zero=GATHER), 2)
            state = engine._zero3_consolidated_16bit_state_dict()
            if dist.get_rank() == 0:
                kit.assert_near(state, kit.oracle(2))
                assert list(state) == list(kit.oracle(2))
        engine.save_16bit_model(tmp_path)
        engine.save_checkpoint(tmp_path)

    run_ranks(body)
    want = kit.oracle(2)
    kit.assert_near(torch.load(tmp_path / "pytorch_model.bin"), want)
    parts = ("embed", "up", "down", "frozen")
    saved = {name.replace("down", "value"): want[name] for name in want if name.startswith(parts)}
    kit.assert_near(zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(tmp_path), saved)


def test_safetensors_leave_out_only_the_names_that_from_pretrained_ties_again(tmp_path):
    transformers = pytest.importorskip("transformers")
    kind, sizes = transformers.GPT2LMHeadModel, {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 9}

    def body():
        for declared in True, False:
            model = kind(transformers.GPT2Config(**sizes, tie_word_embeddings=declared))
            model.lm_head.weight = model.transformer.wte.weight
            engine = kit.make_engine(3, model=lambda model=model: model, optimizer=None, zero=GATHER)
            engine.save_16bit_model(tmp_path, "model.safetensors")
            model.config.save_pretrained(tmp_path)
            assert ("lm_head.weight" in load_file(tmp_path / "model.safetensors")) != declared
            kit.assert_same(kind.from_pretrained(tmp_path).state_dict(), kit.weights(engine))

    run_ranks(body, world=1)


def test_extra_state_that_needs_pickle_does_not_stop_an_export(tmp_path):
    class WithObject(kit.Net):
        def get_extra_state(self):
            return range(3)

    run_ranks(lambda: kit.make_engine(3, model=WithObject).save_checkpoint(tmp_path), world=1)
    with kit.warnings() as warnings:
        kit.assert_same(zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(tmp_path), kit.oracle(0))
    assert "left out: _extra_state" in warnings[0]


def test_an_export_that_older_safetensors_would_hide_warns(saves, tmp_path):
    with kit.warnings() as warnings:
        for safe in True, False:
            zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(saves / "2-fp32", tmp_path, safe_serialization=safe)
    assert len(warnings) == 1 and "also holds safetensors" in warnings[0]


def test_save_16bit_model_keeps_the_old_file_when_it_cannot_write(tmp_path):
    def body():
        assert kit.make_engine(3).save_16bit_model(tmp_path) is False and not list(tmp_path.iterdir())
        engine, names = kit.make_engine(3, zero=GATHER), ["model.safetensors", "pytorch_model.bin"]
        old = [engine.save_16bit_model(tmp_path, name) and (tmp_path / name).read_bytes() for name in names]
        kit.train(engine, 1)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        for name in names:
            with pytest.raises(OSError) as failure:
                engine.save_16bit_model(tmp_path, name)
            assert failure.value.errno == errno.EFBIG
        assert [path.read_bytes() for path in sorted(tmp_path.iterdir())] == old

    run_ranks(body)


def test_clones_have_storage_of_their_own():
    flat = torch.arange(100.0)
    clones = clone_tensors_for_torch_save({"views": [flat[:2], (flat[2:5], "text")]})
    assert clones["views"][0].untyped_storage().nbytes() == 8
    assert clones["views"][1][0].tolist() == [2, 3, 4] and clones["views"][1][1] == "text"
