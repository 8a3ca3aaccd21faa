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


def test_equals_the_exact_sum(path):
    tensors = mixed()
    total = sum_of_squares(tensors)
    assert (total.shape, total.dtype, total.requires_grad) == ((), torch.float64, False)
    assert total.item() == pytest.approx(exact(tensors), rel=1e-13)
    assert sum_of_squares([torch.empty(0)]).item() == 0


def test_the_operations_used_on_cuda():
    tensors = mixed()
    assert norm._on_device(tensors).item() == pytest.approx(exact(tensors), rel=1e-5)
    assert norm._on_device([torch.empty(0)]).item() == 0


def test_stays_accurate_over_a_hundred_million_elements(path):
    tensor = torch.full((10**7,), 0.1)
    assert sum_of_squares([tensor] * 10).item() == pytest.approx(10**8 * tensor[0].item() ** 2, rel=1e-11)


def test_large_finite_values_do_not_look_like_overflow(path):
    tensors = [torch.full((40,), torch.finfo(dtype).max, dtype=dtype) for dtype in DTYPES[:3]]
    assert sum_of_squares(tensors).item() == pytest.approx(exact(tensors))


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
