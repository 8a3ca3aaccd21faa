"""The CUDA kernels: compiled wherever nvcc is, and run wherever a GPU is."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from deepspeed.ops.op_builder import BuildError, FusedAdamBuilder, FusedLionBuilder, cuda, toolchain

HERE = Path(__file__).parent


@pytest.mark.skipif(not toolchain.find_nvcc(), reason="needs nvcc")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_kernels_compile(architecture, tmp_path, monkeypatch):
    # A kernel that keeps its arrays in local memory is still right, but several times slower.
    strict = "--Werror=all-warnings -Xptxas=--warn-on-local-memory-usage,--warn-on-spills"
    monkeypatch.setenv("NVCC_APPEND_FLAGS", f"{os.environ.get('NVCC_APPEND_FLAGS', '')} {strict}")
    cuda.CUDAKernelsBuilder()._compile(tmp_path / "kernels.so", architecture, verbose=False)
    library = ctypes.CDLL(str(tmp_path / "kernels.so"))
    for name in ("ds_adam", "ds_adagrad", "ds_lion", "ds_adam_lean", "ds_sum_of_squares", "ds_check_device"):
        assert hasattr(library, name)


def test_cuda_home_chooses_the_nvcc(tmp_path, monkeypatch):
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.touch(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert toolchain.find_nvcc() == [str(nvcc)]


@pytest.mark.parametrize("builder", [FusedAdamBuilder, FusedLionBuilder])
def test_the_fused_ops_need_nvcc_only_where_there_is_a_gpu(builder, kernels, monkeypatch, capsys):
    monkeypatch.setattr(cuda, "find_nvcc", lambda: None)
    monkeypatch.setattr(cuda.CUDAKernelsBuilder, "is_installed", lambda self: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert builder().is_compatible() and hasattr(builder().load(), "ds_adam")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert not builder().is_compatible(verbose=True)
    assert f"{builder.NAME}: nvcc was not found" in capsys.readouterr().out


def test_a_torch_for_other_gpus_gets_no_cuda_kernels(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(BuildError, match="no NVIDIA GPU"):
        cuda.CUDAKernelsBuilder().load()


@pytest.mark.gpu
@pytest.mark.skipif(os.environ["DS_ACCELERATOR"] != "cuda", reason="needs a CUDA device")
def test_the_ops_on_a_gpu():
    """Every test that takes `path`, and those of on_cuda.py. They get a process, as this one must not start CUDA."""
    names = ("test_optimizers.py", "test_one_pass.py", "test_lean.py", "test_norm.py", "on_cuda.py")
    files = [HERE / name for name in names]
    command = [sys.executable, "-m", "pytest", "-q", "-rfEs", "-p", "no:cacheprovider", "-k", "path or on_cuda.py"]
    subprocess.run([*command, *files], env={**os.environ, "DS_TEST_OPS_DEVICE": "cuda"}, check=True)
