"""Checkpoints move in from the real upstream, and back out to it."""

import shutil

import pytest
import torch
from checkpoint import forms, kit, peer
from ranks import run_ranks

from deepspeed.checkpoint import CheckpointError, ds_to_universal
from deepspeed.checkpoint.cli import main as ds_checkpoint
from deepspeed.checkpoint.torchfile import TorchFile
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint, load_state_dict_from_zero_checkpoint

pytestmark = peer.needs_peer

LAYOUTS = {
    **{f"{stage}-{dtype}": {"stage": stage, "dtype": dtype} for stage in range(4) for dtype in ("fp32", "bf16")},
    **{f"{stage}-fp16": {"stage": stage, "dtype": "fp16"} for stage in (0, 2, 3)},
    "round-robin": {"stage": 2, "zero": {"round_robin_gradients": True}},
    "aligned": {"stage": 2, "dtype": "bf16", "zero": {"parameter_alignment": True}},
    "sub-groups": {"stage": 3, "zero": {"sub_group_size": 20}},
    "offload": {"stage": 2, "zero": {"offload_optimizer": {"device": "cpu"}}},
    "fp32-accumulation": {"stage": 1, "dtype": "bf16", "data_types": {"grad_accum_dtype": "fp32"}},
}
UNIVERSAL = {"checkpoint": {"load_universal": True}}
CONVERTED = ("2-fp32", "2-bf16", "3-fp32", "sub-groups")


def dtype_of(name):
    return LAYOUTS[name].get("dtype", "fp32")


def assert_resumed(record, name, want):
    assert (record["step"], record["epoch"]) == (2, 7), name
    # At stage 0 in fp16, upstream's own steps stray from PyTorch's, with or without a checkpoint.
    rtol, atol = (0, 1e-5) if dtype_of(name) == "fp32" else (2**-7, 2e-2 if name == "0-fp16" else 4e-3)
    torch.testing.assert_close(
        record["after"], want, rtol=rtol, atol=atol, check_dtype=False, msg=f"{name}: {{}}".format
    )
    assert dtype_of(name) != "fp16" or record["scale"] == 32, name  # It doubles once, if its window carried over.


@pytest.fixture(scope="module")
def exchange(tmp_path_factory):
    """Upstream starts slowly, so one run of it saves all of its checkpoints and loads all of ours."""
    root = tmp_path_factory.mktemp("exchange")

    def save_ours():
        for name, layout in LAYOUTS.items():
            engine = kit.train(kit.make_engine(**layout), 2)
            engine.save_checkpoint(root / "ours" / name, client_state={"epoch": 7})
        engine = kit.make_engine(3, optimizer=lambda net: kit.adamw(net, DeepSpeedCPUAdam))
        kit.train(engine, 2).save_checkpoint(root / "ours/kernel", client_state={"epoch": 7})

    run_ranks(save_ours, world=3)
    jobs = {}

    def export(job, name, layout, *options):
        ds_checkpoint(["convert", str(root / "ours" / name), str(root / job), *options])
        jobs[job] = "load", {"folder": root / job, "engine": {"seed": 1, **layout}}

    for name, layout in LAYOUTS.items():
        jobs[name] = "save", {"folder": root / name, "engine": layout, "universal": name in CONVERTED}
        export(f"export {name}", name, layout, "--to=upstream", "--world_size=2")
    for stage in range(4):
        export(f"restaged {stage}", "kernel", {"stage": stage}, "--to=upstream", "--world_size=2", f"--stage={stage}")
    for stage in 1, 2, 3:  # From this layout upstream loads no frozen weights, so the seed has to give it those.
        export(f"universal {stage}", "3-fp32", {"stage": stage, "seed": 0, **UNIVERSAL}, "--to=universal")
    for name in "2-fp32", "3-fp32":
        jobs[f"fp32 {name}"] = "to_fp32", {"folder": root / f"export {name}"}
    jobs["later"] = "save", {"folder": root / "later", "engine": {"stage": 3}, "step": 3}
    for name, run in forms.RUNS.items():
        jobs[name] = "form", {"folder": root / name, **run}
        if name in ("Wrapped-2", "Wrapped-3", "Nested-3", "OnlyTrained-2", "OnlyTrained-3"):
            jobs[f"fp32 {name}"] = "to_fp32", {"folder": root / name}
    return root, peer.run_jobs(root, jobs)


@pytest.mark.parametrize("stage, world", [(3, 3), (1, 1)])
def test_we_resume_from_upstream_at_another_stage_and_size(exchange, stage, world):
    root, records = exchange

    def body():
        for name, options in [*((name, {}) for name in LAYOUTS), *((name, UNIVERSAL) for name in CONVERTED)]:
            engine = kit.make_engine(stage, dtype_of(name), seed=1, **options)
            path, client_state = engine.load_checkpoint(root / name)
            assert ("/universal/" in path) == bool(options)
            kit.assert_same(kit.weights(engine), records[name]["before"])
            record = {"step": engine.global_steps, **client_state}
            record["after"] = kit.weights(kit.train(engine, kit.STEPS))
            assert_resumed({**record, "scale": engine.optimizer.cur_scale}, name, records[name]["after"])

    run_ranks(body, world=world)


@pytest.mark.parametrize("name", LAYOUTS)
def test_upstream_resumes_from_our_export(exchange, name):
    assert_resumed(exchange[1][f"export {name}"], name, kit.oracle())


@pytest.mark.parametrize("job", [*(f"restaged {stage}" for stage in range(4)), "universal 1", "universal 2"])
def test_upstream_resumes_at_another_stage(exchange, job):
    assert_resumed(exchange[1][job], "3-fp32", kit.oracle())


def test_upstream_loads_our_universal_export_at_stage_3(exchange):
    """It then gives every group the first group's options, so its further steps differ from PyTorch's."""
    kit.assert_near(exchange[1]["universal 3"]["before"], kit.oracle(2))


def test_each_sides_converter_reads_the_others_checkpoints(exchange):
    root, records = exchange
    for name in LAYOUTS:
        got, want = get_fp32_state_dict_from_zero_checkpoint(root / name), records[name]["before"]
        kit.assert_same({key: tensor.to(want[key].dtype) for key, tensor in got.items()}, want)
        assert got["head.weight"] is got["embed.weight"] and got["up.weight"].dtype == torch.float32
    for name in "2-fp32", "3-fp32":
        kit.assert_near(records[f"fp32 {name}"], kit.oracle(2))


def test_our_universal_converter_reads_upstreams_checkpoint(exchange, tmp_path):
    folders = ["--input_folder", str(exchange[0] / "3-fp32/global_step2"), "--output_folder", str(tmp_path / "new")]
    ds_to_universal.main(ds_to_universal.parse_arguments(folders))

    def body():
        engine = kit.make_engine(2, seed=1, **UNIVERSAL)
        engine.load_checkpoint(tmp_path)
        return kit.weights(kit.train(engine, kit.STEPS))

    kit.assert_near(run_ranks(body)[0], kit.oracle())


def test_damage_to_upstreams_files_is_named(exchange, tmp_path):
    name = "zero_pp_rank_1_mp_rank_00_optim_states.pt"

    def flip(path):
        masters = TorchFile(path).content["optimizer_state_dict"]["fp32_flat_groups"][0]
        with open(path, "r+b") as file:
            file.seek(masters.extents[0].offset)
            file.write(b"four")

    def make_stale(path):
        shutil.copy(exchange[0] / "later/global_step3" / name, path)

    damages = [flip, make_stale, lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-99])]
    for index, damage in enumerate(damages):
        damage(shutil.copytree(exchange[0] / "3-fp32/global_step2", tmp_path / str(index)) / name)
        with pytest.raises(SystemExit, match=name):
            ds_checkpoint(["verify", str(tmp_path / str(index))])

    def body():
        engine = kit.make_engine(2, seed=1)
        before = kit.everything(engine)
        for index in range(len(damages)):
            with pytest.raises(CheckpointError, match=name):
                engine.load_checkpoint(tmp_path / str(index))
        kit.assert_same(kit.everything(engine), before)

    run_ranks(body)


def test_weights_load_without_upstreams_optimizer_files_and_its_tag_can_be_reused(exchange, tmp_path):
    root, records = exchange
    folder = shutil.copytree(root / "2-fp32", tmp_path / "copy")
    for path in folder.glob("global_step2/*optim_states.pt"):
        path.unlink()

    def body():
        engine = kit.make_engine(3, seed=1)
        with pytest.raises(CheckpointError, match="optim_states.pt is missing"):
            engine.load_checkpoint(folder)
        engine.load_checkpoint(folder, load_module_only=True)
        kit.assert_same(kit.weights(engine), records["2-fp32"]["before"])
        engine.save_checkpoint(folder, "global_step2", {"epoch": 8})
        assert engine.load_checkpoint(folder)[1]["epoch"] == 8

    run_ranks(body)
    assert not list(folder.glob("global_step2/mp_rank_*"))


@pytest.mark.parametrize("writer", [".", "ours"])
def test_what_the_engine_does_not_take_is_returned(exchange, writer):
    def body():
        engine, folder = kit.make_engine(2), exchange[0] / writer / "2-fp32"
        counters = engine.load_checkpoint(folder, load_module_only=True)[1]
        scheduler = engine.load_checkpoint(folder, load_lr_scheduler_states=False)[1]["lr_scheduler"]
        return counters["global_steps"], counters["skipped_steps"], scheduler["last_epoch"]

    assert run_ranks(body, world=1)[0] == (2, 0, 2)


def assert_goes_on(exchange, name, **changes):
    """From other first weights, the run has the losses that upstream had after its save."""
    root, records = exchange
    engine = forms.make_engine(**{**forms.RUNS[name], "seed": 1, **changes})
    with kit.warnings() as warnings:
        engine.load_checkpoint(root / name)
    assert forms.losses(engine) == pytest.approx(records[name], rel=1e-5), (name, changes)
    assert not warnings, (name, changes)


def test_keys_that_are_not_the_parameters_names(exchange):
    def body():
        for stage in 1, 2, 3:
            assert_goes_on(exchange, f"Wrapped-{stage}")
            assert_goes_on(exchange, f"Wrapped-{stage}", model="Plain", stage=0)
            assert_goes_on(exchange, f"Prefixed-{stage}")

    run_ranks(body)


def test_megatrons_nested_state_dict(exchange):
    def body():
        for saved, stage in (0, 0), (0, 3), (2, 2), (3, 3), (3, 1):
            assert_goes_on(exchange, f"Nested-{saved}", stage=stage)

    run_ranks(body)


def test_the_weights_of_a_nested_state_dict_load_without_the_optimizers_files(exchange, tmp_path):
    root, records = exchange
    folder = shutil.copytree(root / "Nested-2", tmp_path / "copy", ignore=shutil.ignore_patterns("*optim_states.pt"))

    def body():
        engine = forms.make_engine("Nested", 2, seed=1)
        engine.load_checkpoint(folder, load_optimizer_states=False)
        return forms.losses(engine, 1)

    assert run_ranks(body, world=1)[0] == pytest.approx(records["Nested-2"][:1], rel=1e-5)


@pytest.mark.parametrize("name", ["Wrapped-2", "Wrapped-3", "Nested-3"])
def test_the_converter_gives_each_weight_once_under_upstreams_name(exchange, name):
    root, records = exchange
    got = get_fp32_state_dict_from_zero_checkpoint(root / name)
    got.pop("language_model" if name == "Nested-3" else "block.shift")  # It has the buffer, which upstream loses.
    kit.assert_same(got, records[f"fp32 {name}"])


def test_the_converter_fills_a_model_whose_keys_are_not_its_parameters_names(exchange):
    root, records = exchange
    model = load_state_dict_from_zero_checkpoint(forms.Wrapped(), root / "Wrapped-3")
    kit.assert_same(dict(model.named_parameters(remove_duplicate=False)), records["fp32 Wrapped-3"])


def test_optimizer_state_that_finds_no_parameter_is_named(exchange):
    class Moved(forms.Prefixed):
        """It has the keys that were saved, from a module tree that has changed."""

        def __init__(self):
            super().__init__()
            self.output = self._modules.pop("head")

        def state_dict(self, *args, **options):
            return {key.replace("output", "head"): t for key, t in super().state_dict(*args, **options).items()}

    def body():
        forms.MODELS["Moved"] = Moved
        with kit.warnings() as warnings:
            forms.make_engine("Moved", 2).load_checkpoint(exchange[0] / "Prefixed-2")
        return "".join(warnings)

    assert "has state for head.bias" in run_ranks(body, world=1)[0]


@pytest.mark.parametrize("stages", [1, 2])
def test_a_tied_layer_gets_the_copies_that_were_trained(exchange, stages):
    def body():
        for name in "pipeline-0", "pipeline-1":
            assert_goes_on(exchange, name, stages=stages)

    run_ranks(body)


@pytest.mark.parametrize("name", ["config-0", "config-2", "cut-0", "cut-2"])
def test_experts_that_upstream_grouped_otherwise(exchange, name):
    """Its default cuts a group of experts at a size, for which `group_size` stands. Ours cuts none."""

    def body():
        assert_goes_on(exchange, name)
        for ep_size in 1, 2:
            assert_goes_on(exchange, name, group_size=None, ep_size=ep_size)

    run_ranks(body)


@pytest.mark.parametrize("stage", [2, 3])
def test_frozen_weights_that_the_state_dict_omits_are_restored_and_saved(exchange, tmp_path, stage):
    name = f"OnlyTrained-{stage}"
    root, records = exchange

    def body():
        assert_goes_on(exchange, name)
        engine = forms.make_engine(**forms.RUNS[name], seed=1)
        engine.load_checkpoint(root / name)
        engine.save_checkpoint(tmp_path / name)
        assert_goes_on((tmp_path, records), name, stage=5 - stage)

    run_ranks(body)
    ds_checkpoint(["convert", str(tmp_path / name), str(tmp_path / "export"), "--to=upstream"])
    for folder in root / name, tmp_path / name, tmp_path / "export":
        kit.assert_same(get_fp32_state_dict_from_zero_checkpoint(folder), records[f"fp32 {name}"])
