"""Stochastic rounding of 16-bit parameters, and of moments in 16 and 8 bits."""

import copy
import io

import pytest
import torch
from ops.checks import LEAN_FORMS, LEAN_SIZE, lean_state, stepped_lean

from deepspeed.ops import fallback, native
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import FusedAdam
from deepspeed.ops.lion import FusedLion
from deepspeed.ops.rounding import counter_at, draws_for

BF16, FP16, EIGHT = torch.bfloat16, torch.float16, torch.uint8


def lean_optimizer(kind, param, moments, **options):
    optimizer = kind([param], **options)
    optimizer.state[param] = {key: lean_state(key, len(param), moments) for key in kind.STATES}
    return optimizer


def test_draws_are_murmurs_finalizer_of_consecutive_counters():
    known = {0: 0, 1: 0x514E28B7, 0xFFFFFFFF: 0x81F16F39}  # MurmurHash3 of no bytes, with these seeds.
    draws = draws_for(torch.empty(3), 0xFFFFFFFF).tolist()
    assert [draw & 0xFFFFFFFF for draw in draws] == [known[0xFFFFFFFF], known[0], known[1]]
    assert counter_at(5, 1) == 5 + known[1]


@pytest.mark.parametrize("dtype, start", [(BF16, 1.5), (BF16, -1.5), (FP16, 1.5), (FP16, -3e-6)])
def test_a_step_goes_to_a_neighbour_and_is_right_on_average(dtype, start, path):
    param = torch.full((40_000,), start, dtype=dtype)
    before = param[0].item()
    neighbour = (param[:1].view(torch.int16) + 1).view(dtype).item()
    gap = neighbour - before
    optimizer = lean_optimizer(FusedLion, param, torch.float32, lr=abs(gap) / 8)
    optimizer.step(grads={param: torch.full_like(param, -1 if gap > 0 else 1)}, counters={param: 7})
    assert set(param.tolist()) == {before, neighbour}
    assert (param == neighbour).float().mean().item() == pytest.approx(1 / 8, abs=0.007)  # Four deviations.


@pytest.mark.parametrize("dtype, moments", LEAN_FORMS[1:])
def test_small_updates_add_up_in_weights_and_moments(dtype, moments, kernels):
    """Rounded to nearest, the weight stays at 1.5, and the second moment stalls."""
    param, exact = torch.full((4096,), 1.5, dtype=dtype), torch.full((1,), 1.5, dtype=torch.float64)
    optimizer, oracle = lean_optimizer(FusedAdam, param, moments, lr=1e-4), torch.optim.Adam([exact], lr=1e-4)
    for step in range(600):
        exact.grad = torch.full_like(exact, 1.0 if step < 300 else 0.25)
        oracle.step()
        optimizer.step(grads={param: exact.grad.to(dtype).repeat(len(param))}, counters={param: 0})
    assert 1.5 - param.double().mean().item() == pytest.approx(1.5 - exact.item(), rel=0.03)
    for key in FusedAdam.STATES:
        assert optimizer.state[param][key].double().mean().item() == pytest.approx(
            oracle.state[exact][key].item(), rel=0.02
        )


@pytest.mark.parametrize("kind", [FusedAdam, DeepSpeedCPUAdagrad, FusedLion])
def test_the_fallback_and_every_cut_give_the_kernels_bits(kind, kernels, monkeypatch):
    expected = [stepped_lean(kind, "cpu", *form, cuts=[]) for form in LEAN_FORMS]
    for form, bits in zip(LEAN_FORMS, expected, strict=True):
        assert torch.equal(stepped_lean(kind, "cpu", *form), bits), form
    monkeypatch.setattr(native, "library", lambda: None)
    monkeypatch.setattr(fallback, "CPU_BATCH", 1001)
    for form, bits in zip(LEAN_FORMS, expected, strict=True):
        # torch's square root may be off in its last bit, which now and then tips a rounding.
        found, wanted = stepped_lean(kind, "cpu", *form).view(torch.float32), bits.view(torch.float32)
        differences = found != wanted
        if form[0] is torch.float32:
            differences[:LEAN_SIZE] = (found - wanted)[:LEAN_SIZE].abs() > 1e-6
        assert differences.float().mean() < 0.002, form


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_values_that_need_no_rounding_stay(dtype, path):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    param = values[~values.isinf()].clone()
    FusedLion([param], lr=0).step(grads={param: torch.zeros_like(param)}, counters={param: 1})
    torch.testing.assert_close(param, values[~values.isinf()], rtol=0, atol=0, equal_nan=True)


def test_an_outlier_neither_stops_its_neighbours_nor_throws_them(path):
    sizes = torch.tensor([1e4, 1, 0.5, 1e-3, 1e-6, 1e-12, 0, 1e-20]).repeat(64)
    param = torch.zeros(len(sizes))
    optimizer = lean_optimizer(FusedAdam, param, EIGHT, lr=1.0, eps=1e-30)
    for _ in range(10):
        optimizer.step(grads={param: sizes}, counters={param: 0})
    moved = -param.view(64, 8) / 10
    assert moved[:, :2].mean(dim=0).tolist() == pytest.approx([1, 1], rel=0.05)
    assert moved.min() >= 0 and moved.max() < 1.5 and not moved[:, 6].any()


@pytest.mark.parametrize("key", FusedAdam.STATES)
def test_an_8_bit_moment_acts_as_a_tensor(key):
    values = torch.randn(1003) * torch.rand(1003) ** 4 + 1e-3
    values = values.abs() if key == "exp_avg_sq" else values
    moment = lean_state(key, len(values), EIGHT).copy_(values)
    assert moment.codes.nbytes + moment.scales.nbytes == 1003 + 126
    plain = moment.clone()
    torch.testing.assert_close(plain.float(), values, rtol=2**-4, atol=1e-4)
    assert torch.equal(lean_state(key, len(values), EIGHT).copy_(plain), plain)
    for each in (moment, plain):
        each[5:20].mul_(2)
        each[:1000].view(10, 100)[:, 3] = 0.5
        each[-1].zero_()
    torch.testing.assert_close(moment.clone(), plain, rtol=0, atol=1e-4)
    torch.save(moment, file := io.BytesIO())
    for other in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(moment)):
        assert type(other) is torch.Tensor and other.tolist() == moment.tolist()


def test_bytes_without_scales_never_reach_a_kernel(kernels):
    tensors = [torch.zeros(16), torch.zeros(16, dtype=EIGHT)]
    columns = {"cpu": (native.FP32, native.BYTES, native.SCALES)}
    scales = [None, torch.zeros(1, dtype=EIGHT), torch.zeros(2), torch.zeros(2, dtype=EIGHT)]
    assert list(native.Table([each for last in scales for each in (*tensors, last)], columns).rejected) == [0, 1, 2]
