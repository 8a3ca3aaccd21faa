"""Upstream's checkpoints of pipelines, experts and tensor parallelism resume here, in its layout and in others.

Upstream 0.20.3 wrote the files on four ranks; parallel_runs.py says how. The oracle is torch's AdamW in one process.
"""

import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checkpoint import parallel_runs as runs
from checkpoint.parallel_runs import LAST_STEP, RUNS, SAVED_STEP
from ranks import run_ranks

from deepspeed.checkpoint import CheckpointError
from deepspeed.checkpoint.cli import main as ds_checkpoint
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

UNIVERSAL = {"checkpoint": {"load_universal": True}}
PATTERNS = {"megatron": runs.PATTERNS, "experts": {"tp_replicated_parameter_patterns": [".*"]}}
ANY_LAYOUT = {name: run for name, run in RUNS.items() if name != "experts-across-slices"}  # It has no patterns.
TABLE = "tied_modules.ends.table"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("upstream")
    with tarfile.open(Path(__file__).parent / "fixtures/upstream-0.20.3.tar.xz") as archive:
        archive.extractall(root, filter="data")
    return root


@pytest.fixture(scope="module")
def oracles():
    """The weights of each kind of model after each step."""

    def states(kind):
        model = runs.Whole(runs.layers_of(kind, seed=0))
        for layer in model.modules():
            getattr(layer, "set_deepspeed_parallelism", lambda: None)()
        optimizer = runs.optimizer_for(model)
        for step in range(LAST_STEP):
            tokens, labels = runs.batch(step)
            runs.loss_fn(model(tokens), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield step + 1, {key: tensor.clone() for key, tensor in model.state_dict().items()}

    return run_ranks(lambda: {run["kind"]: dict(states(run["kind"])) for run in RUNS.values()}, world=1)[0]


def assert_weights(folder, name, want):
    got = get_fp32_state_dict_from_zero_checkpoint(folder)
    got, want = (
        {k: t[: runs.VOCABULARY] if k.endswith("table") else t for k, t in each.items()} for each in (got, want)
    )
    tolerance = 0.02 if RUNS[name].get("bf16") else 1e-5
    torch.testing.assert_close(got, want, rtol=0, atol=tolerance, msg=f"{name}: {{}}".format)


def resume(saved, oracles, out, name, **changes):
    """From other first weights, on to the last step."""
    run = {**RUNS[name], **changes}
    lacks_frozen = "checkpoint" in changes and run["kind"] == "megatron"  # A pipeline's universal form has none.
    engine = runs.make_engine(seed=0 if lacks_frozen else 1, **run)
    _, client_state = engine.load_checkpoint(saved / name, load_module_strict=not lacks_frozen)
    assert (client_state["epoch"], engine.global_steps) == (7, SAVED_STEP), name
    runs.save(runs.train(engine, LAST_STEP), out, PATTERNS.get(run["kind"]))
    if dist.get_rank() == 0:
        assert_weights(out, name, oracles[run["kind"]][LAST_STEP])


def test_every_run_resumes_in_one_process(saved, oracles, tmp_path):
    def body():
        for name, run in ANY_LAYOUT.items():
            stages = 1 if "stages" in run else None
            if name != "experts-0":
                resume(saved, oracles, tmp_path, name, stages=stages, slices=1, ep_sizes=(1, 1))
        # Nothing says which of its layers was divided among four ranks, and which among two.
        with pytest.raises(CheckpointError, match="only by position"):
            resume(saved, oracles, tmp_path, "experts-0", ep_sizes=(1, 1))
        resume(saved, oracles, tmp_path, "pipeline-1", stages=None, stage=3)
        resume(saved, oracles, tmp_path, "megatron-1", stages=1, slices=1, **UNIVERSAL)

    run_ranks(body, world=1)


def test_runs_resume_in_their_own_layouts_and_in_others(saved, oracles, tmp_path):
    layouts = [
        ("pipeline-0", {}),
        ("pipeline-0", {"stages": 2, "stage": 1}),
        ("pipeline-1", {"stages": 4, "stage": 0}),
        ("megatron-1", {}),
        ("megatron-0", {"stages": 1, "slices": 4, "stage": 2}),
        ("megatron-1", UNIVERSAL),
        ("experts-0", {}),
        ("experts-2", {"ep_sizes": (4, 2), "stage": 3}),
        ("experts-across-slices", {}),
        ("staged-experts-0", {}),
        ("autotp-2", {}),
        ("autotp-3", {"slices": 4, "stage": 1}),
        ("autotp-2", {"stage": 3, **UNIVERSAL}),
    ]

    def body():
        for name, changes in layouts:
            resume(saved, oracles, tmp_path / RUNS[name]["kind"], name, **changes)
        # Our own save has Megatron's patterns too, so its split can change again.
        engine = runs.make_engine("megatron", 1, seed=1, stages=1, slices=4)
        engine.load_checkpoint(tmp_path / "megatron")
        runs.save(engine, tmp_path / "again", runs.PATTERNS)

    run_ranks(body, world=4)
    assert_weights(tmp_path / "again", "megatron-1", oracles["megatron"][LAST_STEP])


def test_the_tools_give_the_whole_model(saved, oracles):
    for name, run in ANY_LAYOUT.items():
        ds_checkpoint(["verify", str(saved / name)])
        want = oracles[run["kind"]][SAVED_STEP]
        if name == "pipeline-0":  # No file has the name of its tied layer.
            want = {**want, "0.table": want[TABLE][: runs.VOCABULARY]}
            del want[TABLE]
        if name != "megatron-0":
            assert_weights(saved / name, name, want)


def test_files_of_older_releases_and_damaged_ones(saved, oracles, tmp_path):
    def changed(name, pattern, change):
        folder = shutil.copytree(saved / name, tmp_path / str(len(list(tmp_path.iterdir()))) / name)
        for path in folder.glob(f"global_step2/{pattern}"):
            change(path)
        return folder.parent

    def without(key):
        return lambda path: torch.save(
            {k: v for k, v in torch.load(path, weights_only=False).items() if k != key}, path
        )

    def flip(path):
        data = path.read_bytes()
        at = data.index(torch.load(path)["down"].numpy().tobytes())
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])

    older = changed("megatron-1", "mp_rank_*", without("checkpoint_parallel_dimensions"))
    faults = [
        ("megatron-1", "mp_rank_*", without("universal_checkpoint_info"), "only the client knows"),
        ("pipeline-1", "layer_04-*", flip, "layer_04-model_states.pt is damaged"),
        ("pipeline-1", "layer_04-*", Path.unlink, "Missing keys: 4.gain"),
        ("pipeline-1", "*rank_1_mp_rank_01*", Path.unlink, "rank_1_mp_rank_01_optim_states.pt is missing"),
        ("experts-2", "layer_1_expert_3_*", Path.unlink, "lacks files of experts"),
    ]
    faults = [(name, changed(name, *how) / name, message) for name, *how, message in faults]

    def body():
        resume(older, oracles, tmp_path / "out", "megatron-1", stages=1, slices=1)
        for name, folder, message in faults:
            engine = runs.make_engine(RUNS[name]["kind"], 1)
            with pytest.raises(CheckpointError, match=message):
                engine.load_checkpoint(folder)

    run_ranks(body, world=1)
