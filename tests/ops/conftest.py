import pytest
import torch

from deepspeed.ops import native
from deepspeed.ops.op_builder import CPUAdamBuilder


@pytest.fixture
def kernels():
    if not CPUAdamBuilder().is_compatible():
        pytest.skip("needs a C compiler")
    assert native.library() is not None


@pytest.fixture(params=["kernel", "kernel without dlpack", "twin"])
def path(request, monkeypatch):
    """Runs a test in each of the ways that CPU tensors can be served."""
    if request.param == "twin":
        monkeypatch.setattr(native, "library", lambda: None)
    else:
        request.getfixturevalue("kernels")
    if request.param == "kernel without dlpack":
        monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)
    native._describer.cache_clear()
    yield request.param
    native._describer.cache_clear()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
