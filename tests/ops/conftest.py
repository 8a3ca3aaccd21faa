import os

import pytest
import torch

from deepspeed.ops import native
from deepspeed.ops.op_builder import CPUAdamBuilder
from deepspeed.ops.op_builder.cuda import CUDAKernelsBuilder


@pytest.fixture
def kernels():
    if not CPUAdamBuilder().is_compatible():
        pytest.skip("needs a C compiler")
    assert native.library() is not None


@pytest.fixture
def device():
    """Where new tensors go. It is a GPU only in the process that test_cuda.py starts, which forks no ranks."""
    with torch.device(os.environ.get("DS_TEST_OPS_DEVICE", "cpu")) as device:
        yield device


@pytest.fixture(params=["kernel", "kernel without dlpack", "fallback"], ids=lambda name: f"path={name}")
def path(request, monkeypatch, device):
    """Runs a test in each of the ways that the device's tensors can be served."""
    if request.param == "fallback":
        monkeypatch.setattr(native, "library", lambda: None)
    else:
        request.getfixturevalue("kernels")
        if device.type == "cuda" and not CUDAKernelsBuilder().is_compatible():
            pytest.skip("needs nvcc")
        assert device.type == "cpu" or native.cuda_library(0) is not None
    if request.param == "kernel without dlpack":
        monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)
    native._describer.cache_clear()
    yield request.param
    native._describer.cache_clear()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
