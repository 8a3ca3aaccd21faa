import math

import pytest
import torch

from deepspeed.ops import norm
from deepspeed.ops.norm import sum_of_squares

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def mixed():
    tensors = [(100 * torch.randn(size)).to(dtype) for dtype in DTYPES for size in (0, 1, 31, 32, 1000)]
    return [*tensors, torch.randn(8, 6)[::2, 1:], torch.tensor(3.0), torch.randn(4, requires_grad=True)]


def exact(tensors):
    return math.fsum(value**2 for tensor in tensors for value in tensor.flatten().tolist())


@pytest.fixture
def in_fp64(path, device):
    """False for the fallback on a GPU, which takes each tensor's norm in fp32."""
    return path != "fallback" or device.type == "cpu"


def test_equals_the_exact_sum(path, device):
    tensors = mixed()
    total = sum_of_squares(tensors)
    assert (total.shape, total.dtype, total.requires_grad) == ((), torch.float64, False)
    assert total.device == tensors[0].device
    assert total.item() == pytest.approx(exact(tensors), rel=1e-13 if device.type == "cpu" else 1e-6)
    assert sum_of_squares([torch.empty(0)]).item() == 0


def test_the_operations_used_on_cuda():
    tensors = mixed()
    assert norm._device_fallback(tensors).item() == pytest.approx(exact(tensors), rel=1e-5)


def test_stays_accurate_over_a_hundred_million_elements(in_fp64):
    tensor = torch.full((10**7,), 0.1)
    assert sum_of_squares([tensor] * 10).item() == pytest.approx(
        10**8 * tensor[0].item() ** 2, rel=1e-11 if in_fp64 else 1e-4
    )


def test_large_finite_values_do_not_look_like_overflow(in_fp64):
    largest = math.inf if in_fp64 else 1e18
    tensors = [torch.full((40,), min(largest, torch.finfo(dtype).max), dtype=dtype) for dtype in DTYPES[:3]]
    assert sum_of_squares(tensors).item() == pytest.approx(exact(tensors), rel=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_and_infinity_propagate(dtype, path):
    for index in (0, 37, 69):
        tensor = torch.ones(70, dtype=dtype)
        tensor[index] = -math.inf
        assert sum_of_squares([torch.ones(3), tensor]).item() == math.inf
        tensor[index] = math.nan
        assert sum_of_squares([torch.ones(3), tensor]).isnan()


def test_bad_input(path):
    with pytest.raises(ValueError, match="at least one"):
        sum_of_squares([])
    with pytest.raises(ValueError, match="one device"):
        sum_of_squares([torch.ones(2), torch.ones(2, device="meta")])
    released = torch.ones(2)
    released.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="released"):
        sum_of_squares([released])
