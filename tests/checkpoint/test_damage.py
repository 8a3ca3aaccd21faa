import json
import shutil

import pytest
import torch.distributed as dist
from checkpoint import kit
from ranks import run_ranks

from deepspeed.checkpoint import CheckpointError, manifest
from deepspeed.checkpoint.cli import main as ds_checkpoint
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint


def flip(fraction):
    def damage(path, stale):
        data = bytearray(path.read_bytes())
        data[int((len(data) - 1) * fraction)] ^= 1
        path.write_bytes(data)

    return damage


DAMAGES = {
    **{f"flip at {fraction}": flip(fraction) for fraction in (0, 0.3, 0.6, 0.9, 1)},
    "cut": lambda path, stale: path.write_bytes(path.read_bytes()[:-1]),
    "empty": lambda path, stale: path.write_bytes(b""),
    "extended": lambda path, stale: path.write_bytes(path.read_bytes() + b"0"),
    "absent": lambda path, stale: path.unlink(),
    "stale": lambda path, stale: shutil.copy(*stale.glob(path.name.partition("-")[0] + "*"), path),
}


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")

    def body():
        engine = kit.make_engine(3)
        for step in 1, 2:
            kit.train(engine, step).save_checkpoint(folder, client_state={"step": step})

    run_ranks(body)
    return folder


@pytest.mark.parametrize("stage, world", [(3, 2), (1, 3)])
def test_any_damage_to_any_file_is_named_on_every_rank_and_changes_nothing(saves, tmp_path, stage, world):
    cases = []
    for path in sorted((saves / "global_step2").iterdir()):
        for kind, damage in DAMAGES.items():
            if path.name.endswith("model_states.pt") or (kind == "stale" and path.name.startswith("stage")):
                continue  # No load needs the one, and the other is the same in every save.
            copy = shutil.copytree(path.parent, tmp_path / f"{len(cases)} {kind}" / "tag")
            damage(copy / path.name, saves / "global_step1")
            # With a stale manifest, it is the other files that do not match.
            named = "-gen" if (kind, path.name) == ("stale", "manifest.json") else path.name
            cases.append((copy.parent, named))
            with pytest.raises(SystemExit, match=named):
                ds_checkpoint(["verify", str(copy)])

    def body():
        engine = kit.train(kit.make_engine(stage, seed=1), 1)
        before = kit.everything(engine)
        for folder, named in cases:
            with pytest.raises(CheckpointError, match=named):
                engine.load_checkpoint(folder, "tag")
        kit.assert_same(kit.everything(engine), before)

    assert len(cases) == 49
    run_ranks(body, world=world)


def test_nothing_to_load(saves, tmp_path):
    def body():
        engine = kit.make_engine(2)
        with kit.warnings() as warnings:
            for arguments in (tmp_path,), (tmp_path / "absent",), (saves, "other"):
                assert engine.load_checkpoint(*arguments) == (None, None)
        assert len(warnings) == (3 if dist.get_rank() == 0 else 0)
        assert engine.load_checkpoint(saves / "global_step1")[1]["step"] == 1
        with pytest.raises(ValueError, match="latest_universal"):
            kit.make_engine(2, checkpoint={"load_universal": True}).load_checkpoint(tmp_path)
        assert kit.make_engine(2, checkpoint={"load_universal": True}).load_checkpoint(saves)[1]["step"] == 2

    run_ranks(body)


@pytest.mark.parametrize("text, problem", [("", "empty"), ("gone", "'gone', which is missing"), ("../x", "outside")])
def test_a_bad_latest_is_an_error(tmp_path, text, problem):
    (tmp_path / "latest").write_text(text)
    with pytest.raises((CheckpointError, ValueError), match=problem):
        get_fp32_state_dict_from_zero_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["../global_step1/rank00000-gen1.safetensors", "/rank00000-gen1.safetensors", ".."])
def test_a_manifest_cannot_name_a_file_outside_its_folder(saves, tmp_path, name):
    path = shutil.copytree(saves, tmp_path / "copy") / "global_step2/manifest.json"
    (own,) = path.parent.glob("rank00000-*")
    content = json.loads(path.read_text().replace(own.name, name))["content"]
    path.write_bytes(manifest.seal(json.dumps(content).encode()))
    with pytest.raises(CheckpointError, match="manifest.json is damaged: .* should match pattern"):
        get_fp32_state_dict_from_zero_checkpoint(tmp_path / "copy")


def test_unknown_fields_are_passed_over_and_a_later_version_is_refused(saves, tmp_path):
    path = shutil.copytree(saves / "global_step2", tmp_path / "tag") / "manifest.json"
    content = json.loads(path.read_text().replace('"kind":', '"later":1,"kind":'))["content"]
    path.write_bytes(manifest.seal(json.dumps({**content, "later": 1}).encode()))
    kit.assert_same(*map(get_fp32_state_dict_from_zero_checkpoint, (path.parent, saves)))
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 99}))
    with pytest.raises(CheckpointError, match="version 99.*upgrade"):
        get_fp32_state_dict_from_zero_checkpoint(path.parent)
