"""The source of the CUDA kernels, compiled for the CPU against cuda_on_cpu.h, gives the CPU kernels' results."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from ops.checks import (
    EDGE_SIZES,
    LEAN_FORMS,
    check_conversions,
    check_smallest_edits,
    many_sizes,
    stepped_in_buffers,
    stepped_lean,
)

from deepspeed.ops import native
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import FusedAdam
from deepspeed.ops.lion import FusedLion
from deepspeed.ops.norm import sum_of_squares
from deepspeed.ops.op_builder.builder import CSRC

HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    probe = ["c++", "-fsyntax-only", "-xc++", "-"]
    if not shutil.which("c++") or subprocess.run(probe, input=b"_Float16 x;", capture_output=True).returncode:
        pytest.skip("needs a C++ compiler that has _Float16")
    folder = shutil.copytree(CSRC, tmp_path_factory.mktemp("cuda") / "csrc") / "cuda"
    sources = list(folder.glob("*.cu"))
    for source in sources:
        source.write_text(re.sub(r"(\w.*)<<<(.*)>>>", r"EACH_THREAD(\2) \1", source.read_text()))
    for header in ("cuda_bf16.h", "cuda_fp16.h"):
        (folder / header).write_text(f'#include "{Path(__file__).with_name("cuda_on_cpu.h")}"')
    flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-ffp-contract=off", "-shared", "-fPIC", "-I.", "-xc++"]
    subprocess.run(["c++", *flags, *sources, "-o", "library.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "library.so"))


@pytest.fixture
def emulate(library, kernels, monkeypatch):
    """Once called, the work of the CPU kernels goes to the CUDA source."""

    def run(table, kernel, device, values):
        sums, function = torch.zeros(7, dtype=torch.float64), getattr(library, kernel)
        function.restype, is_norm = ctypes.c_char_p, kernel == "ds_sum_of_squares"
        rest = (ctypes.c_void_p(sums.data_ptr()), len(sums)) if is_norm else (native._at(values), None)
        assert function(native._at(table._words[device]), ctypes.c_int64(table._rows), 0, None, *rest) is None
        if is_norm:
            values[0] = sums.sum()

    return lambda: monkeypatch.setattr(native.Table, "_run", run)


@pytest.mark.parametrize("half", [None, *HALVES])
@pytest.mark.parametrize("grad_dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("optimizer", [FusedAdam, DeepSpeedCPUAdagrad, FusedLion])
def test_steps(optimizer, grad_dtype, half, emulate):
    expected = stepped_in_buffers(optimizer, "cpu", EDGE_SIZES, grad_dtype, half)
    emulate()
    assert torch.equal(stepped_in_buffers(optimizer, "cpu", EDGE_SIZES, grad_dtype, half), expected)


@pytest.mark.parametrize("optimizer", [FusedAdam, DeepSpeedCPUAdagrad, FusedLion])
def test_steps_that_round_stochastically(optimizer, emulate):
    expected = [stepped_lean(optimizer, "cpu", *form) for form in LEAN_FORMS]
    emulate()
    for form, bits in zip(LEAN_FORMS, expected, strict=True):
        assert torch.equal(stepped_lean(optimizer, "cpu", *form), bits), form


def test_thousands_of_tensors(emulate):
    arguments = (FusedAdam, "cpu", many_sizes(), torch.bfloat16, torch.bfloat16)
    expected = stepped_in_buffers(*arguments)
    emulate()
    assert torch.equal(stepped_in_buffers(*arguments), expected)


@pytest.mark.parametrize("half", HALVES)
def test_conversions(half, emulate):
    emulate()
    check_conversions(half)
    check_smallest_edits(half)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_norm(dtype, emulate):
    emulate()
    sizes = EDGE_SIZES + many_sizes()[:600]
    flat = torch.randn(sum(sizes)).to(dtype)
    for last in (1, torch.finfo(dtype).max, torch.inf, torch.nan):
        flat[-1] = last
        expected = flat.double().square().sum().item()
        assert sum_of_squares(flat.split(sizes)).item() == pytest.approx(expected, rel=1e-13, nan_ok=True)
