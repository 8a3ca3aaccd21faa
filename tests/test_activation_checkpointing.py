"""Checkpointed calls against the same calls without a checkpoint."""

import contextlib
import functools
import io
import re
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from ranks import run_ranks

from deepspeed._activations.rng import CudaRNGStatesTracker
from deepspeed._comm.streams import Streams
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.activation_checkpointing import checkpointing


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(checkpointing, "_settings", checkpointing._Settings())
    monkeypatch.setattr(checkpointing, "_tracker", CudaRNGStatesTracker())
    # Without a GPU, let host tensors take the way of device tensors.
    monkeypatch.setattr(Streams, "apart", True)


def in_a_child(test):
    """CUDA must not start in this process, from which other tests fork their ranks."""
    return functools.wraps(test)(lambda **given: run_ranks(lambda: test(**given), world=1, start=False)[0])


def draw(*shape):
    return torch.rand(*shape, device=get_accelerator().current_device_name())


def train(wrap, nested):
    checkpointing.model_parallel_cuda_manual_seed(5)
    tracker, weight = checkpointing.get_cuda_rng_tracker(), draw(6, 6).requires_grad_()

    def block(x, label, *, debug, shift):
        with tracker.fork():
            x = F.dropout(x @ weight, 0.3)
        return {label: F.dropout(x.tanh() * debug + shift, 0.3)}

    def pair(x):
        for _ in range(2):
            x = wrap(block, x, "out", debug=2, shift=x.t().sin())["out"]
        return x

    x = draw(6, 6)  # It needs no gradient, yet the weight must get its own.
    for _ in range(2):
        x = wrap(pair, x) if nested else pair(x)
    x.sum().backward(retain_graph=True)
    x.square().sum().backward()
    with tracker.fork():
        named = draw(3)
    return x, weight.grad, draw(3), named


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("in_cpu", [False, True])
@pytest.mark.parametrize("wrap", [checkpointing.checkpoint, checkpointing.non_reentrant_checkpoint])
@in_a_child
def test_results_gradients_and_random_streams_are_unchanged(wrap, in_cpu, nested):
    checkpointing.configure(None, checkpoint_in_cpu=in_cpu)
    plain = train(lambda function, *args, **kwargs: function(*args, **kwargs), nested)
    torch.testing.assert_close(train(wrap, nested), plain)


@pytest.mark.parametrize(
    "settings, input_is_freed",
    [
        ({}, False),
        ({"checkpoint_in_cpu": True}, True),
        ({"deepspeed_config": {"activation_checkpointing": {"cpu_checkpointing": True}}}, True),
        (
            {"deepspeed_config": {"activation_checkpointing": {"cpu_checkpointing": True}}, "checkpoint_in_cpu": False},
            False,
        ),
    ],
)
@in_a_child
def test_what_is_kept_until_backward(settings, input_is_freed):
    assert not checkpointing.is_configured()
    checkpointing.configure(None, **settings)
    leaf, storages = draw(4).requires_grad_(), []

    def block(x):
        hidden = x.exp()
        storages.extend(weakref.ref(tensor.untyped_storage()) for tensor in (x, hidden))
        return hidden.sin()

    result = checkpointing.checkpoint(block, x=leaf * 2)
    checkpointing.reset()
    assert checkpointing.is_configured()
    assert [storage() is None for storage in storages] == [input_is_freed, True]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaf) for y in (result, (leaf * 2).exp().sin())))


@in_a_child
def test_an_offloaded_input_that_its_call_overwrites_is_an_error():
    checkpointing.configure(None, checkpoint_in_cpu=True)
    result = checkpointing.checkpoint(lambda x: x.add_(1).sin(), draw(4).requires_grad_() * 2)
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


@in_a_child
def test_an_input_that_stays_on_the_device_and_is_overwritten_is_an_error():
    checkpointing.configure(None, checkpoint_in_cpu=True)
    mask = draw(4)
    result = checkpointing.checkpoint(lambda x, mask: x * (mask + 1), draw(4).requires_grad_(), mask)
    mask.zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


@in_a_child
def test_dropout_repeats_when_no_argument_is_on_the_device():
    x = (draw(64) + 1).requires_grad_()
    result = checkpointing.checkpoint(lambda: F.dropout(x, 0.5))
    result.sum().backward()
    assert torch.equal(x.grad != 0, result != 0)


@in_a_child
def test_profile_prints_both_passes():
    checkpointing.configure(None, {"activation_checkpointing": {"profile": True}})
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        checkpointing.checkpoint(torch.nn.Tanh(), draw(4).requires_grad_()).sum().backward()
    assert re.findall(r"Tanh time \(ms\) \| (\w+): \d", printed.getvalue()) == ["forward", "recomputation"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@in_a_child
def test_results_come_in_upstreams_shapes(mode):
    x = draw(2)
    with mode():
        assert checkpointing.checkpoint(lambda: (x,)) is x
        assert checkpointing.checkpoint(lambda: [None, 3]) == (None, 3)
        assert checkpointing.non_reentrant_checkpoint(lambda: [3]) == [3]


@in_a_child
def test_tensor_parallel_ranks_share_one_stream_and_not_the_other():
    def seeded(seed):
        get_accelerator().manual_seed(seed)
        return draw(4)

    for rank in range(2):
        checkpointing.configure(types.SimpleNamespace(get_model_parallel_rank=lambda rank=rank: rank))
        checkpointing.model_parallel_cuda_manual_seed(10)
        with checkpointing.get_cuda_rng_tracker().fork():
            own = draw(4)
        checkpointing.model_parallel_reconfigure_tp_seed(20)
        with checkpointing.get_cuda_rng_tracker().fork():
            again = draw(4)
        torch.testing.assert_close((draw(4), own, again), (seeded(10), seeded(2728 + rank), seeded(2738 + rank)))


@in_a_child
def test_misuse_of_the_tracker_is_named():
    tracker = checkpointing.get_cuda_rng_tracker()
    tracker.add("one", 1)
    with pytest.raises(ValueError, match="already"):
        tracker.add("one", 2)
    with pytest.raises(ValueError, match="Seed 1"):
        tracker.add("two", 1)
    with pytest.raises(ValueError, match="model_parallel_cuda_manual_seed"), tracker.fork():
        pass
