"""ds_report on machines that are broken in the usual ways. Their GPUs and tools are mocks."""

import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

from deepspeed import env_report
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.op_builder import ALL_OPS, builder

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.skipif(os.environ["DS_ACCELERATOR"] != "cpu", reason="the report starts CUDA")


@pytest.fixture
def report(capsys):
    """The facts, and the problems."""

    def run(**flags):
        env_report.main(**flags)
        return capsys.readouterr().out.partition("\nProblems\n")[::2]

    yield run
    get_accelerator.cache_clear()


@pytest.fixture
def tool(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def make(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)

    return make


@pytest.fixture
def nothing_built(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(builder, "PREBUILT", tmp_path / "none")
    monkeypatch.setattr(builder, "_loaded", {})


def test_it_lists_versions_and_ops_and_the_flags_hide_their_parts(report, monkeypatch):
    facts, problems = report()
    assert torch.__version__ in facts and "kernels" not in problems and "could not run" not in problems
    assert all(f"  {name:<21} ready" in facts for name in (*ALL_OPS, "async_io"))
    assert "cpu_adam" not in report(hide_operator_status=True)[0]
    monkeypatch.setenv("DS_ACCELERATOR", "tpu")
    get_accelerator.cache_clear()
    assert "DS_ACCELERATOR=tpu is not supported" in report()[1]
    assert "Remedy" not in "".join(report(hide_errors_and_warnings=True))


@pytest.mark.parametrize("script, said", [(None, "no C compiler"), ("echo 'stdint.h: gone'; exit 1", "stdint.h: gone")])
def test_a_compiler_that_is_missing_or_fails(report, nothing_built, tool, monkeypatch, script, said):
    monkeypatch.setenv("CC", "mycc")
    if script:
        tool("mycc", script)
    facts, problems = report()
    assert facts.count("runs on slower torch operations") == len(ALL_OPS)
    assert problems.count(said) == 1 and "install gcc" in problems


def test_a_cache_that_cannot_be_written_and_a_small_shm(report, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "file"))
    monkeypatch.setattr(env_report.shutil, "disk_usage", lambda _: (64 << 20, 0, 64 << 20))
    problems = report(hide_operator_status=True)[1]
    assert "set TORCH_EXTENSIONS_DIR" in problems and "64 MiB free" in problems and "--shm-size" in problems


@pytest.mark.parametrize(
    "script, built_for, said",
    [
        ("echo '| Driver Version: 535.1   CUDA Version: 12.2 |'", None, "torch is built without CUDA"),
        ("echo '| Driver Version: 535.1   CUDA Version: 12.2 |'", "13.0", "install torch for CUDA <= 12.2"),
        ("echo '| Driver Version: 535.1   CUDA Version: 12.2 |'", "12.8", "check CUDA_VISIBLE_DEVICES"),
        ("echo 'library version mismatch'; exit 18", "12.8", "library version mismatch"),
    ],
)
def test_a_gpu_that_torch_cannot_use(report, tool, monkeypatch, script, built_for, said):
    tool("nvidia-smi", script)
    monkeypatch.delenv("DS_ACCELERATOR")
    monkeypatch.setattr(torch.version, "cuda", built_for)
    assert said in report(hide_operator_status=True)[1]


@pytest.mark.parametrize("built, lacks", [(["sm_80", "sm_90a"], True), (["sm_80", "compute_90"], False)])
def test_a_gpu_without_nvcc_or_code_for_it(report, nothing_built, monkeypatch, built, lacks):
    gpu = types.SimpleNamespace(name="Mock", total_memory=24 << 30, major=12, minor=0)
    for name, value in {"is_available": True, "device_count": 1, "get_device_properties": gpu}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr("deepspeed.ops.op_builder.cuda.find_nvcc", lambda: None)
    monkeypatch.setenv("CC", "absent")
    facts, problems = report()
    assert "Mock, 24.0 GiB, sm_120" in facts and ("no code for sm_120" in problems) == lacks
    assert "nvcc was not found" in problems and "install the CUDA 12.8 toolkit" in problems


def test_the_command_survives_a_broken_torch_beside_upstream(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open shared object file')")
    for version, more in (("0.20.3", ""), (env_report.__version__, "Requires-Dist: hjson>=999\n")):
        (folder := tmp_path / f"deepspeed-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: deepspeed\nVersion: {version}\n{more}")
    (tmp_path / "deepspeed").mkdir()
    (tmp_path / "deepspeed/__init__.py").touch()
    command, env = [sys.executable, "-m", "deepspeed.env_report"], {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=True)
    assert done.stdout.count("libcudnn.so.9") == 1 and "C compiler" in done.stdout and not done.stderr
    assert "deepspeed 0.20.3 is installed too" in done.stdout and f"lies in {tmp_path / 'deepspeed'}" in done.stdout
    assert "pip install 'hjson>=999'" in done.stdout
