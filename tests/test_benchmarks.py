"""The benchmarks run, at a tiny size, and notice a contender that fails or is wrong."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
ON_CPU = {**os.environ, "DS_ACCELERATOR": "cpu"}

# A stand-in for upstream. Its stage 2 raises, and its stage 3 never updates.
BROKEN_PEER = """\
import torch

def init_distributed(backend):
    torch.distributed.init_process_group(backend)

def initialize(model, config, **_):
    if config["zero_optimization"]["stage"] == 2:
        raise RuntimeError("out of luck")
    model.backward, model.step, model.destroy = torch.Tensor.backward, model.zero_grad, model.zero_grad
    return [model]
"""


def script(name, options, *more):
    command = [sys.executable, ROOT / "benchmarks" / name, *options.split(), *more]
    return subprocess.run(command, env=ON_CPU, capture_output=True, text=True, timeout=550)


def results(folder):
    return json.loads((folder / "results.json").read_text())["results"]


def test_a_failure_or_a_wrong_loss_is_reported_and_the_rest_go_on(tmp_path):
    (tmp_path / "deepspeed/runtime").mkdir(parents=True)
    (tmp_path / "deepspeed/runtime/engine.py").touch()
    (tmp_path / "deepspeed/__init__.py").write_text(BROKEN_PEER)
    options = "--workloads tiny tiny-generate --contenders upstream2 upstream3 floor ddp fsdp2 ours3"
    done = script("run.py", f"{options} --warmup 2 --steps 1", "--upstream", tmp_path, "--output", tmp_path)
    assert done.returncode == 1, done.stderr
    trained, generated = results(tmp_path).values()

    assert "RuntimeError: out of luck" in trained["upstream2"]["failed"]
    assert trained["upstream3"]["loss_equal"] is False
    assert trained["ddp"]["losses"][2] < trained["ddp"]["losses"][0] - 0.1
    for rows, reference in ((trained, "ddp"), (generated, "floor")):
        for name in ("fsdp2", "ours3"):
            assert rows[name]["losses"] == pytest.approx(rows[reference]["losses"], abs=1e-4)
            assert rows[name]["loss_equal"] and rows[name]["ms"] > 0 and rows[name]["peak_mib"] > 0

    table = (tmp_path / "results.md").read_text()
    assert table in done.stdout
    assert "| upstream2 | failed |" in table and table.count("**differs**") == 1
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_a_simulated_rank_follows_the_zero_arithmetic(tmp_path):
    done = script("scaling.py", "--only ranks --layers 3 --ranks 64 1024 --steps 1 --output", tmp_path)
    assert done.returncode == 0, done.stderr
    lines = (tmp_path / "scaling.md").read_text().splitlines()
    rows = {cells[0]: cells[1:] for line in lines if (cells := line.strip("| ").split(" | "))}
    assert rows["Ranks"] == ["64", "1,024"]
    for label in ("All-gathers", "Reduce-scatters", "All-reduces"):
        assert rows[label][0] == rows[label][1] != "0"
    # Backward has no use for the embedding, which is a large part of so shallow a model.
    for label, least in (("Received in gathers", 0.75), ("Sent in reductions", 0.99), ("Memory between steps", 0.99)):
        for cell in rows[f"{label}, GB"]:
            found, expected = map(float, re.findall(r"[\d.]+", cell))
            assert least * expected <= found <= 1.01 * expected, label


def test_the_pipeline_and_the_experts_learn(tmp_path):
    options = "--workloads tiny-pipeline tiny-experts --contenders ddp ours1 ours2 --warmup 2 --steps 1"
    done = script("run.py", options, "--output", tmp_path)
    assert done.returncode == 0, done.stderr
    pipeline, experts = results(tmp_path).values()
    assert pipeline["ours1"]["loss_equal"] and 0 < pipeline["ours1"]["bubble"] < 1 and "idle share" in done.stdout
    assert experts["ours2"]["losses"][2] < experts["ours2"]["losses"][0] - 0.1


def test_the_parallel_workloads_compute_what_ddp_does(tmp_path):
    options = "--workloads tiny-tensor tiny-sequence tiny-tiled --contenders ddp ours2 --warmup 2 --steps 1"
    done = script("run.py", options, "--output", tmp_path)
    assert done.returncode == 0, done.stderr
    assert [rows["ours2"]["loss_equal"] for rows in results(tmp_path).values()] == [True] * 3
