"""Filling a `zero.Init` model: from files, each rank reading its own ranges, or module by module from one rank."""

import json
import runpy
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from checkpoint import kit
from ranks import run_ranks
from safetensors.torch import save_file
from torch import nn

import deepspeed
from deepspeed.checkpoint import CheckpointError
from deepspeed.runtime.zero import GatheredParameters, Init, load_pretrained
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint


def reference():
    torch.manual_seed(0)
    return {name: tensor.clone() for name, tensor in kit.Net().state_dict().items()}


def empty(model=kit.Net, dtype="fp32", skip_init=True):
    torch.manual_seed(1 + dist.get_rank())
    with Init(config_dict_or_path=kit.config(3, dtype), skip_init=skip_init):
        return model()


def state_of(model):
    return kit.weights(nn.ModuleDict({"module": model}))


def trained(model):
    return kit.weights(kit.train(kit.make_engine(3, model=lambda: model), kit.STEPS))


def without(state, *names):
    return {name: tensor for name, tensor in state.items() if name not in names}


def write_index(folder, state, stem, suffix, save):
    folder.mkdir()
    places = {name: f"{stem}-{index % 2}.{suffix}" for index, name in enumerate(state)}
    for file in set(places.values()):
        save({name: state[name] for name in state if places[name] == file}, folder / file)
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": places}))


def test_every_kind_of_file_trains_as_plain_pytorch_does(tmp_path, transport):
    state = reference()
    save_file(without(state, "head.weight"), tmp_path / "model.safetensors")
    save_file(without(state, "embed.weight"), tmp_path / "other-tie.safetensors")
    save_file({n: t.double() if t.is_floating_point() else t for n, t in state.items()}, tmp_path / "wide.safetensors")
    torch.save({**state, "up.weight": state["up.weight"].t().contiguous().t()}, tmp_path / "strided.bin")
    torch.save(state, tmp_path / "old.bin", _use_new_zipfile_serialization=False)
    write_index(tmp_path / "shards", state, "model", "safetensors", save_file)
    write_index(tmp_path / "bins", state, "pytorch_model", "bin", torch.save)

    def body():
        for path in str(tmp_path), *sorted(tmp_path.iterdir()):
            model = empty()
            assert load_pretrained(model, path) == ([], [])
            kit.assert_same(state_of(model), state)
            kit.assert_near(trained(model), kit.oracle())

    run_ranks(body, world=3)


def test_every_kind_of_model(tmp_path):
    state, path = reference(), tmp_path / "model.safetensors"
    save_file(state, path)

    def on_meta():
        with torch.device("meta"):
            return kit.Net()

    def loading_itself():
        model = kit.Net()
        load_pretrained(model, path)
        return model

    def body():
        for model in kit.Net(), on_meta(), empty(skip_init=False):
            load_pretrained(model, path)
            kit.assert_same(state_of(model), state)
        for skip_init in False, True:
            kit.assert_same(state_of(empty(loading_itself, skip_init=skip_init)), state)
        model = empty(dtype="bf16")
        load_pretrained(model, path)
        kit.assert_same(state_of(model), {n: t if n == "order" else t.bfloat16() for n, t in state.items()})

    run_ranks(body)


@pytest.mark.parametrize("stage", range(4))
def test_loading_into_an_engine(tmp_path, stage):
    path = tmp_path / "model.safetensors"
    save_file(reference(), path)

    def body():
        for dtype in "fp32", "bf16":
            engine = kit.make_engine(stage, dtype, seed=1)
            load_pretrained(engine, path)
            kit.assert_near(kit.weights(kit.train(engine, kit.STEPS)), kit.oracle(), dtype)

    run_ranks(body)


def test_a_prefix_on_either_side(tmp_path):
    state = reference()
    save_file(state, tmp_path / "bare.safetensors")
    prefixed = {f"policy.{name}": tensor for name, tensor in state.items()}
    save_file({**prefixed, "value.weight": torch.ones(1)}, tmp_path / "prefixed.safetensors")

    def body():
        inner, outer = empty(), empty(lambda: nn.ModuleDict({"policy": kit.Net()}))
        load_pretrained(inner, tmp_path / "prefixed.safetensors", prefix="policy.")
        load_pretrained(outer, tmp_path / "bare.safetensors", prefix="policy")
        kit.assert_same(state_of(inner), state)
        kit.assert_same(state_of(outer.policy), state)
        with pytest.raises(CheckpointError, match="prefix 'actor' no name matches"):
            load_pretrained(inner, tmp_path / "prefixed.safetensors", prefix="actor")

    run_ranks(body)


def test_what_does_not_fit_is_named_before_anything_changes(tmp_path):
    state = reference()
    odd = {**without(state, "up.bias"), "spare": torch.ones(1), "down.weight": state["down.weight"].view(9, 5)}
    save_file(odd, tmp_path / "odd.safetensors")
    save_file(state, tmp_path / "only-on-0.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "only-on-0.safetensors").read_bytes()[:-1])
    (tmp_path / "text.bin").write_text("version 1\noid sha256:00\nsize 100\n")
    torch.save([torch.ones(1)], tmp_path / "list.bin")
    write_index(tmp_path / "gap", state, "model", "safetensors", save_file)
    (tmp_path / "gap/model-1.safetensors").unlink()
    (tmp_path / "escape.json").write_text(json.dumps({"weight_map": {"shift": "../odd.safetensors"}}))

    def body():
        model = empty(skip_init=False)
        before = state_of(model)
        for name, problem in {
            "odd.safetensors": r"down.weight \(saved \[9, 5\], here \[5, 9\]\). Missing keys: up.bias. Unex.*: spare",
            f"only-on-{dist.get_rank()}.safetensors": "no file or folder .*only-on-1",
            "cut.safetensors": "cut.safetensors is damaged: it is truncated",
            "text.bin": "text.bin is damaged",
            "list.bin": "does not hold a state dict",
            "gap": "model-1.safetensors",
            "escape.json": "outside its folder",
            ".": "has none of model.safetensors",
        }.items():
            with pytest.raises((CheckpointError, FileNotFoundError), match=problem):
                load_pretrained(model, tmp_path / name)
        with pytest.raises(CheckpointError, match="Wrong shape"):
            load_pretrained(model, tmp_path / "odd.safetensors", strict=False)
        with GatheredParameters(model.up.weight, modifier_rank=0), pytest.raises(CheckpointError, match="Load outside"):
            load_pretrained(model, tmp_path / "only-on-0.safetensors")
        kit.assert_same(state_of(model), before)

    run_ranks(body)


def test_a_weight_left_unloaded_is_an_error_until_it_is_filled(tmp_path):
    state = reference()
    save_file({**without(state, "up.weight"), "spare": torch.ones(1)}, tmp_path / "model.safetensors")

    def partly_loaded():
        model = empty()
        assert load_pretrained(model, tmp_path, strict=False) == (["up.weight"], ["spare"])
        return model

    def body():
        for use in (
            lambda engine: kit.train(engine, 1),
            lambda engine: engine.save_checkpoint(tmp_path),
            lambda engine: engine._zero3_consolidated_16bit_state_dict(),
        ):
            with pytest.raises(RuntimeError, match="never loaded: .*weight"):
                use(kit.make_engine(3, model=partly_loaded))
        with pytest.raises(RuntimeError, match="never loaded: .*weight"):
            partly_loaded()(kit.batch(0))
        for stage in 0, 2:
            with pytest.raises(RuntimeError, match="never loaded: .*weight"):
                kit.train(kit.make_engine(stage, model=partly_loaded), 1)
        model = partly_loaded()
        with GatheredParameters(model.up.weight, modifier_rank=0):
            if dist.get_rank() == 0:
                model.up.weight.data.copy_(state["up.weight"])
        kit.assert_near(trained(model), kit.oracle())

    run_ranks(body)


def test_an_empty_model_can_be_filled_by_a_checkpoint(tmp_path):
    def body():
        kit.train(kit.make_engine(2), 2).save_checkpoint(tmp_path)
        engine = kit.make_engine(3, model=empty)
        engine.load_checkpoint(tmp_path)
        kit.assert_near(kit.weights(kit.train(engine, kit.STEPS)), kit.oracle())

    run_ranks(body)


def test_filling_module_by_module_from_one_rank(transport):
    def fill(module, state, prefix=""):
        with GatheredParameters(list(module.parameters(recurse=False)), modifier_rank=0):
            if dist.get_rank() == 0:
                module._load_from_state_dict(state, prefix, {}, True, [], [], [])
        for name, child in module.named_children():
            fill(child, state, f"{prefix}{name}.")

    def body():
        for skip_init in False, True:
            model, state = empty(skip_init=skip_init), reference()
            fill(model, state if dist.get_rank() == 0 else {})
            model.shift.copy_(state["shift"])
            model.order.copy_(state["order"])
            kit.assert_same(state_of(model), state)
            kit.assert_near(trained(model), kit.oracle())

    run_ranks(body, world=3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name, save", [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_a_rank_reads_and_holds_only_its_share_and_draws_no_numbers(tmp_path, name, save):
    def stack(width=1024):
        return nn.Sequential(*(nn.Linear(width, width) for _ in range(24)))

    def body():
        empty(lambda: stack(2))
        process, generator = psutil.Process(), torch.manual_seed(0).get_state()
        read = process.io_counters().read_chars
        with kit.peak_growth() as growth:
            with Init(skip_init=True):
                model = stack()
            load_pretrained(model, tmp_path)
        assert torch.equal(generator, torch.get_rng_state())
        return process.io_counters().read_chars - read, growth[0]

    run_ranks(lambda: save(stack().state_dict(), tmp_path / name), world=1)
    size = (tmp_path / name).stat().st_size
    for read, held in run_ranks(body, world=4):
        assert 0.24 * size < read < 0.27 * size
        assert held < 0.45 * size or deepspeed.get_accelerator().device_name() != "cpu"


@pytest.fixture(scope="module")
def language_models(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    root, sizes = tmp_path_factory.mktemp("models"), {"vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0}
    sizes |= {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    for name, more in {"gpt2": {}, "llama": {"intermediate_size": 24}}.items():
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **sizes, **more))
        model.save_pretrained(root / name, max_shard_size="20KB")
    return transformers, root


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_transformers_models_give_the_outputs_of_from_pretrained(language_models, name):
    transformers, folder = language_models[0], language_models[1] / name

    def body():
        ids, device = torch.arange(10)[None], deepspeed.get_accelerator().current_device_name()
        for kind in transformers.AutoModelForCausalLM, transformers.AutoModel:
            model = empty(lambda kind=kind: kind.from_config(transformers.AutoConfig.from_pretrained(folder)))
            missing, unexpected = load_pretrained(model, folder, strict=kind is not transformers.AutoModel)
            assert not missing and set(unexpected) <= {"lm_head.weight"}
            engine = kit.make_engine(3, model=model.eval, optimizer=None)
            torch.testing.assert_close(engine(ids.to(device))[0].cpu(), kind.from_pretrained(folder)(ids)[0])

    run_ranks(body)


def test_the_critic_example(language_models, tmp_path, capfd):
    import tokenizers

    transformers, folder = language_models[0], language_models[1] / "llama"
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)

    def body():
        sys.argv[1:] = ["--model", str(folder), "--output", str(tmp_path), "--steps", "3"]
        runpy.run_path(str(Path(__file__).parents[2] / "examples/critic.py"), run_name="__main__")

    run_ranks(body, start=False)
    assert "step 3: value loss" in capfd.readouterr().out
    state = get_fp32_state_dict_from_zero_checkpoint(tmp_path)
    assert state.pop("value_head.weight").abs().min() > 0
    pretrained = transformers.AutoModel.from_pretrained(folder).state_dict()
    torch.testing.assert_close(state, {f"backbone.{n}": t for n, t in pretrained.items()}, rtol=0, atol=1e-3)
