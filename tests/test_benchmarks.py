"""The benchmarks run, at a tiny size, and notice a contender that fails or is wrong."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks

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


def test_the_headline_has_counted_modelled_and_timed_rows(tmp_path):
    case = "llama-lora-ckpt-2layers-128tokens"
    options = f"--cases {case} --workloads tiny-llama --contenders fsdp2 ours3 --warmup 2 --steps 1"
    done = script("run.py", options, "--output", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr

    headline = done.stdout.split("## Headline")[1].split("##")[0]
    kinds = re.findall(r"\| (counted|modelled|timed) \|", headline)
    assert kinds == ["counted", "counted", "counted", "modelled", "timed"]

    record = json.loads((tmp_path / "results.json").read_text())
    host = record["host"][case]
    clock = record["clock"][case]
    assert host["floor"]["collectives"] == 0
    for contender in ("fsdp2", "ours3"):
        for count in ("calls", "launches", "collectives"):
            assert host[contender][count] > host["floor"][count]
        assert clock[contender]["ms"] > clock[contender]["link_ms"] > 0
    assert clock["ours3"]["own_kernels_ms"] > 0, "kernels that bypass torch's dispatcher must not be free"
    (graphs,) = record["graphs"].values()
    assert graphs["fsdp2"]["graphs"] == 1
    for rows in (host, graphs, record["results"]["tiny-llama"]):
        assert rows["ours3"]["loss_equal"]


def test_the_virtual_clock_hides_a_collective_until_it_is_waited_for(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")

    def modelled_seconds():
        import virtual_clock
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
        matrix = torch.ones(64, 64)
        share = torch.ones(100)
        gathered = torch.empty(800)
        ends = []
        for overlaps in (True, False):
            clock = virtual_clock.VirtualClock(shrink=64)
            with clock.installed(), clock:
                work = dist.all_gather_into_tensor(gathered, share, async_op=True)
                if not overlaps:
                    work.wait()
                torch.mm(matrix, matrix)
                work.wait()
            ends.append(clock.now())
        return ends

    # At full size the matrices are 4,096 wide, and the rank receives seven shares of 100 x 64 x 64 floats.
    product = 2 * 4096**3 / 650e12
    gather = 20e-6 + 7 * 100 * 64**2 * 4 / 320e9
    (ends,) = run_ranks(modelled_seconds, world=1, start=False)
    assert ends == pytest.approx([max(product, gather), product + gather])


def test_a_misspelt_case_is_refused(tmp_path):
    done = script("run.py", "--cases llama-lorra --output", tmp_path)
    assert done.returncode == 2
    assert "'lorra' in 'llama-lorra' is not one of lora, ckpt" in done.stderr


def test_the_bookkeeping_of_a_rank_grows_slowly_with_the_ranks(tmp_path):
    done = script("scaling.py", "--only bookkeeping --layers 2 --ranks 8 100 --output", tmp_path)
    assert done.returncode == 0, done.stderr
    rows = {cells[0]: cells[1:] for line in done.stdout.splitlines() if (cells := line.strip("| ").split(" | "))}
    assert rows["Messages in an agreement"] == rows["Messages in an exchange"] == ["3", "7"]
    assert rows["Merges to close a settled plan"] == ["0", "0"]
    assert float(rows["Manifest, MB"][1]) < 0.1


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
