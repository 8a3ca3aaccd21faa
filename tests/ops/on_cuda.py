"""What only a GPU can show. test_cuda.py runs this file."""

import threading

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
from torch.testing import assert_close

from deepspeed._utils.logging import logger, warn_once
from deepspeed.ops import fallback, native
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import FusedAdam
from deepspeed.ops.lion import FusedLion
from deepspeed.ops.norm import sum_of_squares
from deepspeed.ops.op_builder import builder, cuda

OPTIMIZERS = [FusedAdam, DeepSpeedCPUAdagrad, FusedLion]
HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture
def only_kernels(monkeypatch):
    if not cuda.CUDAKernelsBuilder().is_compatible():
        pytest.skip("needs nvcc")
    monkeypatch.delattr(fallback, "run")


@pytest.mark.parametrize("half", [None, *HALVES])
@pytest.mark.parametrize("grad_dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_bits_are_those_of_the_cpu(optimizer, grad_dtype, half, only_kernels):
    assert torch.equal(
        *(stepped_in_buffers(optimizer, device, EDGE_SIZES, grad_dtype, half) for device in ("cuda", "cpu"))
    )


@pytest.mark.parametrize("form", LEAN_FORMS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_stochastic_rounding_gives_the_bits_of_the_cpu(optimizer, form, only_kernels):
    assert torch.equal(*(stepped_lean(optimizer, device, *form) for device in ("cuda", "cpu")))


def test_thousands_of_tensors(only_kernels):
    sizes = many_sizes()
    results = [
        stepped_in_buffers(FusedAdam, device, sizes, torch.bfloat16, torch.bfloat16) for device in ("cuda", "cpu")
    ]
    assert torch.equal(*results)
    for dtype in (torch.float32, *HALVES):
        flat = torch.randn(sum(sizes), device="cuda").to(dtype)
        total = sum_of_squares(flat.split(sizes))
        assert_close(total, flat.double().square().sum(), rtol=1e-13, atol=0)
        assert total == sum_of_squares(flat.split(sizes))


@pytest.mark.parametrize("half", HALVES)
def test_conversions(half, device, only_kernels):
    check_conversions(half)
    check_smallest_edits(half)


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("optimizer", [FusedAdam, FusedLion])
def test_16_bit_parameters_and_state_are_computed_in_fp32(optimizer, half, device, only_kernels):
    param = torch.randn(5000).to(half)
    wide = param.float()
    ours, theirs = optimizer([param], lr=0.1), optimizer([wide], lr=0.1)
    for _ in range(3):
        grad = torch.randn_like(param)
        ours.step(grads={param: grad}), theirs.step(grads={wide: grad})
        states = [(ours.state[param][key], theirs.state[wide][key]) for key in optimizer.STATES]
        for narrow, exact in [(param, wide), *states]:
            assert torch.equal(narrow, exact.to(half))
            exact.copy_(narrow)


def test_more_elements_than_32_bits_can_count(device, only_kernels):
    size, period = 2**32 + 2**20, 2**20
    if torch.cuda.mem_get_info()[0] < 7 * size:
        pytest.skip("needs 28 GiB of free GPU memory")
    small, small_grad = torch.randn(2, period).bfloat16()
    param, grad = small.repeat(size // period), small_grad.repeat(size // period)
    assert_close(sum_of_squares([grad]), small_grad.double().square().sum() * (size // period), rtol=1e-12, atol=0)
    FusedLion([small, param], lr=0.5).step(grads={small: small_grad, param: grad})
    assert all(torch.equal(rows, small.expand_as(rows)) for rows in param.view(-1, period).split(256))
    del param, grad
    torch.cuda.empty_cache()


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_work_is_queued_on_the_current_stream_and_the_host_does_not_wait(optimizer, path):
    def train(delay):
        params, grads = list(torch.ones(3, 1000)), list(torch.zeros(3, 1000).bfloat16())
        instance, weights = optimizer(params, lr=0.1), {param: param.bfloat16() for param in params}
        torch.cuda._sleep(delay)
        torch._foreach_add_(grads, 2)
        factor = sum_of_squares(grads).rsqrt()
        instance.step(grads=dict(zip(params, grads, strict=True)), weights=weights, grad_factor=factor)
        return torch.stack(
            [*params, *weights.values(), *(state[optimizer.STATES[0]] for state in instance.state.values())]
        )

    stream = torch.cuda.Stream()
    expected = train(0)
    with torch.cuda.stream(stream):
        train(0)  # A first use loads code and allocates, which may wait.
        result = train(10**9)
        assert not stream.query()
    stream.synchronize()
    assert torch.equal(result, expected) and (expected[:3] < 1).all()


def test_one_group_may_span_devices_from_any_thread(only_kernels):
    devices = [*(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cpu"]
    start, grad = torch.randn(2, 3000)
    params = [*(start.to(device, copy=True) for device in devices), start.pin_memory()]
    grads = {param: grad.to(param.device) for param in params}
    optimizer, factor, after = FusedAdam(params, lr=0.1), torch.tensor(0.5, device="cuda"), []

    def step():
        optimizer.step(grads=grads, grad_factor=factor)
        after.extend([[sum_of_squares([param]) for param in params], torch.cuda.current_device()])

    thread = threading.Thread(target=step)
    thread.start(), thread.join()
    totals, current = after
    assert current == 0 and not torch.equal(params[-1], start)
    for param, total in zip(params, totals, strict=True):
        assert torch.equal(param.cpu(), params[-1])
        assert_close(total, param.double().square().sum())
    with pytest.raises(ValueError, match="gradient .* on cpu"):
        optimizer.step(grads={params[0]: grad})


def test_without_nvcc_everything_runs_with_one_warning(device, monkeypatch, tmp_path):
    warnings = []
    monkeypatch.setattr(cuda, "find_nvcc", lambda: None)
    monkeypatch.setattr(builder, "PREBUILT", tmp_path)
    monkeypatch.setattr(native, "cuda_library", native.cuda_library.__wrapped__)
    monkeypatch.setattr(logger, "warning", warnings.append)
    warn_once.cache_clear()
    param = torch.ones(4)
    for optimizer in (FusedAdam, FusedLion):
        optimizer([param], lr=0.25).step(grads={param: torch.ones(4)})
    assert sum_of_squares([param]).item() == pytest.approx(1.0)
    assert len(warnings) == 1 and "nvcc was not found" in warnings[0]
