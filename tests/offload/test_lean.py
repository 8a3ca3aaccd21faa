"""Masters and moments of fewer than 32 bits, at every stage and in every kind of memory."""

import copy
import itertools
import logging

import pytest
import torch
import torch.distributed as dist
from offload.kit import PLACES, on
from ranks import run_ranks
from storages import live_bytes
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import deepspeed
from deepspeed._sharding import ZeRORuntimeException
from deepspeed.accelerator import get_accelerator
from deepspeed.checkpoint.cli import main as ds_checkpoint
from deepspeed.ops.adam import FusedAdam
from deepspeed.ops.lamb import FusedLamb
from deepspeed.ops.lion import FusedLion
from deepspeed.ops.muon import Muon
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state, safe_set_full_optimizer_state
from deepspeed.utils.logging import logger

_MASTERS = {"enabled": True, "bf16_master_weights_and_grads": True}
_EIGHT = {"data_types": {"quantized_optimizer_states": True}}
FORMS = {
    "fp32": {"bf16": {"enabled": True}},
    "bf16 masters": {"bf16": _MASTERS},
    "fp16 masters": {"fp16": {"enabled": True, "loss_scale": 64, "fp16_master_weights_and_grads": True}},
    "bf16": {"bf16": {**_MASTERS, "bf16_optimizer_states": True}},
    "8 bits": {"bf16": _MASTERS, **_EIGHT},
    "only 8 bits": {"bf16": {"enabled": True}, **_EIGHT},
}
LR = 1e-3


class Slopes(nn.Module):
    """Its gradients are the same on every rank and whatever the weights, so all layouts must give the same bits."""

    def __init__(self, shapes=((260, 270), (3, 7), (50, 41))):
        super().__init__()
        self.weights = nn.ParameterList(torch.full(shape, 1.5) for shape in shapes)

    def forward(self, step):
        generator = torch.Generator().manual_seed(step)
        slopes = [torch.randint(1, 9, each.shape, generator=generator) / 8 for each in self.weights]
        return sum((each * slope.to(each)).float().sum() for each, slope in zip(self.weights, slopes, strict=True))


def adam(params):
    return FusedAdam(params, lr=LR)


def torch_adam(params):
    return torch.optim.AdamW(params, lr=LR, weight_decay=0)


def hooked_adam(params):
    optimizer = torch_adam(params)
    optimizer.register_step_pre_hook(lambda *_: None)
    return optimizer


class Subclassed(torch.optim.SGD):
    pass


def make_engine(form, folder, stage=2, state="none", params="none", optimizer=adam, model=None, ratio=1.0):
    place = {"nvme_path": str(folder / "swap")}
    zero = {
        "stage": stage,
        "sub_group_size": 1,
        "param_persistence_threshold": 100,
        "offload_optimizer": {"device": state, "ratio": ratio, **place},
        "offload_param": {"device": params, **place},
    }
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0, "zero_optimization": zero, **FORMS[form]}
    model = model or Slopes()
    return deepspeed.initialize(model=model, optimizer=optimizer(model.parameters()), config=config)[0]


def train(engine, steps):
    for step in steps:
        engine.backward(engine(step))
        engine.step()
    return engine


def state_of(engine, keys=FusedAdam.STATES):
    """A row for the masters, and one for each state."""
    params = list(engine.module.parameters())
    rows = [[safe_get_full_fp32_param(param) for param in params]]
    rows += [[safe_get_full_optimizer_state(param, key) for param in params] for key in keys]
    return torch.stack([torch.cat([each.flatten().cpu() for each in row]) for row in rows])


def plain_weights(optimizer, steps):
    model = Slopes()
    optimizer = optimizer(model.parameters())
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def assert_follows(weights, expected, label):
    """Each rounding errs by less than 2^-7, and the errors cancel. To nearest, no weight would have moved."""
    assert (weights - expected).abs().max() < 4 * 2**-7, label
    assert (weights - 1.5).mean().item() == pytest.approx((expected - 1.5).mean().item(), rel=0.03), label


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """What one rank has after three steps in each form. It saves after two."""
    folder = tmp_path_factory.mktemp("alone")

    def main():
        logger.setLevel(logging.ERROR)
        found = {}
        for form in FORMS:
            engine = train(make_engine(form, folder, stage=1), range(2))
            engine.save_checkpoint(folder / form)
            found[form] = state_of(engine), state_of(train(engine, [2]))
        return found

    return folder, run_ranks(main, world=1)[0]


def test_every_form_follows_plain_adam(alone):
    expected = plain_weights(torch_adam, range(3))
    for form, (_, state) in alone[1].items():
        assert_follows(state[0], expected, form)
        torch.testing.assert_close(state[1:], alone[1]["fp32"][1][1:], rtol=0.3, atol=0)


def in_every_layout(saved, expected, folder):
    layouts = itertools.cycle(
        [(1,), (3,), (2, "cpu"), (3, "nvme", "nvme"), (3, "none", "cpu"), (1, "nvme"), (3, "cpu", "cpu")]
    )
    for form, count in {"8 bits": 7, "bf16": 2, "bf16 masters": 2, "fp16 masters": 1, "only 8 bits": 2}.items():
        for index, layout in enumerate(itertools.islice(layouts, count)):
            engine = make_engine(form, folder, *layout, optimizer=torch_adam if index % 2 else adam)
            assert torch.equal(state_of(train(engine, range(3))), expected[form][1]), (form, layout)
            engine.save_checkpoint(folder / "again", f"{form} {index}")
            engine.load_checkpoint(saved / form)
            assert torch.equal(state_of(train(engine, [2])), expected[form][1]), (form, layout)
            engine = make_engine(form, folder, *layout)
            engine.load_checkpoint(folder / "again")
            assert torch.equal(state_of(engine), expected[form][1]), (form, layout)


@pytest.mark.parametrize("place, world", PLACES[-1:])
def test_every_layout_and_every_resume_gives_the_same_bits(place, world, alone, tmp_path):
    run_ranks(on, place, in_every_layout, *alone, tmp_path, world=world)


def between_forms(saved, expected, folder):
    pairs = [("fp32", form) for form in list(FORMS)[1:]] + [(form, "fp32") for form in list(FORMS)[1:]]
    for source, target in [*pairs, ("8 bits", "bf16"), ("bf16", "8 bits"), ("fp16 masters", "bf16")]:
        engine = make_engine(target, folder, stage=3)
        engine.load_checkpoint(saved / source)
        found, wanted = state_of(engine), expected[source][0]
        is_exact = target == "fp32" or (source, target) == ("8 bits", "bf16")
        torch.testing.assert_close(found[0], wanted[0], rtol=0 if is_exact else 2**-8, atol=0)
        torch.testing.assert_close(found[1:], wanted[1:], rtol=0 if is_exact else 2**-4, atol=0)
        moments = train(engine, [2]).optimizer.state.values()
        narrow = target in ("bf16", "8 bits", "only 8 bits")
        assert {each["exp_avg"].dtype for each in moments} == {torch.bfloat16 if narrow else torch.float32}
    if dist.get_rank() == 0:
        ds_checkpoint(["convert", str(saved / "8 bits"), str(folder / "upstream"), "--to", "upstream"])
    dist.barrier()
    engine = make_engine("8 bits", folder)
    engine.load_checkpoint(folder / "upstream")
    assert torch.equal(state_of(engine), expected["8 bits"][0])


def test_checkpoints_move_between_forms(alone, tmp_path):
    run_ranks(on, "device", between_forms, *alone, tmp_path)


def other_optimizers(folder):
    cases = [
        ("8 bits", lambda params: FusedLion(params, lr=LR), (2,)),
        ("8 bits", hooked_adam, (3, "none", "cpu")),
        ("8 bits", lambda params: torch.optim.AdamW(params, lr=LR, amsgrad=True), (2, "nvme")),
        ("bf16", lambda params: torch.optim.SGD(params, lr=LR, momentum=0.5), (1,)),
        ("bf16", lambda params: torch.optim.Adagrad(params, lr=LR), (3, "cpu")),
        ("bf16", lambda params: FusedLamb(params, lr=LR), (2, "nvme")),
        ("bf16", lambda params: Muon(params, lr=30 * LR, weight_decay=0.02), (3,)),
        ("fp16 masters", lambda params: Subclassed(params, lr=LR / 4), (3, "none", "cpu")),
        ("bf16 masters", lambda params: torch.optim.Adafactor(params, lr=LR), (2,)),
    ]
    for index, (form, optimizer, layout) in enumerate(cases):
        engine = train(make_engine(form, folder, *layout, optimizer=optimizer), range(2))
        engine.save_checkpoint(folder / str(index))
        weights = state_of(train(engine, [2]), keys=())[0]
        assert_follows(weights, plain_weights(optimizer, range(3)), index)
        states = [value for state in engine.optimizer.state.values() for value in state.values()]
        dtypes = {value.dtype for value in states if torch.is_tensor(value) and value.numel() > 1}
        assert dtypes <= {torch.float32 if "masters" in form else torch.bfloat16}, index
        engine = make_engine(form, folder, *layout, optimizer=optimizer)
        engine.load_checkpoint(folder / str(index))
        assert torch.equal(state_of(train(engine, [2]), keys=())[0], weights), index


@pytest.mark.parametrize("place, world", PLACES[-1:])
def test_other_optimizers_lose_no_update_and_resume_exactly(place, world, tmp_path):
    run_ranks(on, place, other_optimizers, tmp_path, world=world)


def by_hand(expected, folder):
    for form in ("8 bits", "bf16 masters"):
        engine = train(make_engine(form, folder), range(2))
        weights, optimizer = copy.deepcopy((engine.module.state_dict(), engine.optimizer.state_dict()))
        first = engine.module.weights[0]
        safe_set_full_optimizer_state(first, torch.full(first.shape, 0.75), "exp_avg")
        assert set(safe_get_full_optimizer_state(first, "exp_avg").flatten().tolist()) == {0.75}
        engine.module.load_state_dict(weights)
        engine.optimizer.load_state_dict(optimizer)
        engine.offload_states()
        assert torch.equal(state_of(train(engine, [2])), expected[form][1]), form
    engines = [make_engine("8 bits", folder, optimizer=hooked_adam) for _ in range(2)]
    for step in range(2):
        for engine in engines:
            train(engine, [step])
        engines[0].offload_states()
    assert torch.equal(*map(state_of, engines))


@pytest.mark.parametrize("place, world", PLACES[-1:])
def test_state_can_be_read_written_and_offloaded(place, world, alone, tmp_path):
    run_ranks(on, place, by_hand, alone[1], tmp_path, world=world)


class LargestFloat(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if torch.is_tensor(each) and each.dtype is torch.float32:
                self.numel = max(self.numel, each.numel())
        return result


def count_bytes(folder):
    for form, optimizer, most in (("bf16", adam, 8.05), ("8 bits", torch_adam, 6.3), ("fp16 masters", adam, 12.05)):
        before = live_bytes()
        engine = make_engine(form, folder, stage=3, optimizer=optimizer, model=Slopes([(512, 512)] * 2))
        engine.backward(engine(0))
        with LargestFloat() as watch:
            engine.step()
        assert watch.numel < 100 or form == "fp16 masters"
        engine.backward(engine(1))
        engine.empty_partition_cache()
        assert most - 0.1 < (live_bytes() - before) / 512**2 <= most, form
        engine.destroy()
        del engine


@pytest.mark.skipif(get_accelerator().device_name() != "cpu", reason="it counts the host's tensors too")
def test_bytes_for_each_parameter(tmp_path):
    run_ranks(on, "device", count_bytes, tmp_path)


def refusals(folder):
    class ScheduleFree(torch.optim.SGD):
        train = eval = lambda self: None

    with pytest.raises(ZeRORuntimeException, match="quantized_optimizer_states is for .* is SGD"):
        make_engine("8 bits", folder, optimizer=torch.optim.SGD)
    with pytest.raises(ZeRORuntimeException, match="bf16_optimizer_states .* Subclassed"):
        make_engine("bf16", folder, optimizer=Subclassed)
    with pytest.raises(ZeRORuntimeException, match="ScheduleFree .*bf16_master_weights_and_grads"):
        make_engine("bf16 masters", folder, optimizer=ScheduleFree)
    with pytest.raises(ValueError, match="fp16_master_weights_and_grads needs zero_optimization.stage 1"):
        DeepSpeedConfig({"train_batch_size": 1, **FORMS["fp16 masters"]})


def test_what_cannot_be_right_is_refused(tmp_path):
    run_ranks(on, "device", refusals, tmp_path, world=1)
