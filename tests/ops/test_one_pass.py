"""What the engine asks of a step: its own gradients, a factor, 16-bit copies, and the same bits however it is cut."""

import itertools

import pytest
import torch
from ranks import run_ranks
from torch.testing import assert_close

from deepspeed.ops import fallback
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import FusedAdam
from deepspeed.ops.lion import FusedLion
from deepspeed.ops.norm import sum_of_squares

HALVES = [torch.bfloat16, torch.float16]
OPTIMIZERS = [FusedAdam, DeepSpeedCPUAdagrad, FusedLion]


def same_bits(left, right):
    return torch.equal(left.view(torch.uint8), right.view(torch.uint8))


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("grad_dtype", [torch.float32, *HALVES])
def test_adopts_scales_updates_and_writes_back(half, grad_dtype, path):
    master, skipped = torch.randn(1003), torch.ones(3)
    skipped.grad = torch.ones(3)
    weight, expected = master.to(half), master.clone()
    ours = FusedAdam([master, skipped], lr=0.01, eps=0.1, weight_decay=0.1)
    theirs = torch.optim.AdamW([expected], lr=0.01, eps=0.1, weight_decay=0.1)
    for edited in ([], [0, 70, 1002], [500]):
        weight[edited] = 7.0
        expected[edited] = 7.0
        grad = torch.randn(1003).to(grad_dtype)
        before, expected.grad = grad.clone(), grad.float() * 0.3
        ours.step(grads={master: grad}, weights={master: weight}, grad_factor=0.3)
        theirs.step()
        assert_close(master, expected, rtol=1e-6, atol=1e-6)
        assert same_bits(weight, master.to(half)) and same_bits(grad, before)
    assert skipped.tolist() == [1, 1, 1] and skipped not in ours.state


def test_the_kernel_serves_what_it_should(kernels, monkeypatch):
    monkeypatch.delattr(fallback, "run")
    master = torch.randn(20)[3:]
    FusedAdam([master]).step(grads={master: torch.ones(17).half()}, weights={master: master.bfloat16()})
    assert master._version


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_factor_may_be_a_tensor(optimizer, path):
    results, grad = [], torch.randn(9)
    for factor in (-0.25, torch.tensor(-0.25, dtype=torch.float64)):
        results.append(torch.ones(9))
        optimizer(results[-1:]).step(grads={results[-1]: grad}, grad_factor=factor)
    assert same_bits(*results) and torch.equal(results[0] > 1, grad > 0)


def stepped(optimizer, half, size, cuts=()):
    generator = torch.Generator(torch.get_default_device()).manual_seed(1)
    master = torch.randn(size, generator=generator)
    weight = master.to(half)
    pieces = [slice(*ends) for ends in itertools.pairwise([0, *cuts, size])]
    params = [master[piece] for piece in pieces]
    instance = optimizer(params, lr=0.1, weight_decay=0.1)
    for _ in range(3):
        grad = torch.randn(size, generator=generator).to(half)
        weight[::97] *= 2
        instance.step(
            grads={param: grad[piece] for param, piece in zip(params, pieces, strict=True)},
            weights={param: weight[piece] for param, piece in zip(params, pieces, strict=True)},
            grad_factor=0.7,
        )
    states = [instance.state[param][key] for key in optimizer.STATES for param in params]
    return torch.cat([master, weight.float(), *states])


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_bits_do_not_depend_on_the_cuts(optimizer, half, path, monkeypatch):
    whole = stepped(optimizer, half, 3000)
    monkeypatch.setattr(fallback, "CPU_BATCH", 211)
    monkeypatch.setattr(fallback, "DEVICE_BATCH", 211)
    assert same_bits(whole, stepped(optimizer, half, 3000, [0, *itertools.accumulate(range(1, 70))]))


def _with_threads(threads):
    torch.set_num_threads(threads)
    result = stepped(FusedAdam, torch.bfloat16, 700_001, [5, 300_000])
    return result.numpy().tobytes(), sum_of_squares([result]).item()


def test_bits_do_not_depend_on_the_threads_of_a_forked_rank(kernels):
    assert run_ranks(_with_threads, 3, world=1, start=False) == [_with_threads(1)]


def released(size):
    tensor = torch.ones(size)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("role", "make", "message"),
    [
        ("grad", lambda: torch.ones(7), r"gradient has shape \(7,\)"),
        ("grad", lambda: torch.ones(8, device="meta"), "gradient .* on meta"),
        ("grad", lambda: torch.ones(8, dtype=torch.int32), "gradient of torch.int32"),
        ("grad", lambda: released(8), "storage of the gradient"),
        ("weight", lambda: torch.ones(8), "must be bf16 or fp16"),
        ("weight", lambda: torch.ones(0).half(), r"16-bit copy has shape \(0,\)"),
        ("exp_avg_sq", lambda: torch.ones(4), r"exp_avg_sq has shape \(4,\)"),
    ],
)
def test_bad_tensors_are_refused_before_anything_changes(role, make, message, path):
    good, bad = torch.ones(8), torch.ones(8)
    optimizer = FusedAdam([{"params": [good]}, {"params": [bad]}])
    given = {"grad": torch.ones(8), "weight": bad.half(), "exp_avg_sq": torch.zeros(8), role: make()}
    optimizer.state[bad] = {"step": 0, "exp_avg": torch.zeros(8), "exp_avg_sq": given["exp_avg_sq"]}
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step(grads={good: torch.ones(8), bad: given["grad"]}, weights={bad: given["weight"]})
    assert good.tolist() == bad.tolist() == [1] * 8 and optimizer.state[good]["step"] == 0


def test_state_that_is_partly_lost_is_not_restarted_in_silence():
    param = torch.ones(2)
    optimizer = FusedAdam([param])
    optimizer.state[param] = {"step": 5, "exp_avg": torch.ones(2)}
    with pytest.raises(ValueError, match="exp_avg_sq"):
        optimizer.step(grads={param: torch.ones(2)})
