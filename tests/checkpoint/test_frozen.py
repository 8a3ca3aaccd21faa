"""Frozen parameters that the state dict omits, or that a forward makes anew."""

import pytest
import torch
import torch.distributed as dist
from checkpoint import forms, kit
from ranks import run_ranks
from torch import nn

import deepspeed
from deepspeed.checkpoint import CheckpointError
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint


def table(rows):
    return nn.Parameter((torch.arange(rows)[:, None] / torch.arange(1, 7)).sin(), requires_grad=False)


class Growing(nn.Module):
    def __init__(self, rows=4):
        super().__init__()
        self.positions, self.frozen, self.mix = table(rows), nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 6)

    def forward(self, x):
        if len(x) > len(self.positions):
            self.positions = table(len(x)).to(x.device)
        return (self.mix(self.frozen(x + self.positions[: len(x)])) - x).square().mean()


class HiddenGrowing(Growing):
    def state_dict(self, *args, **options):
        return {key: value for key, value in super().state_dict(*args, **options).items() if key != "positions"}


def step(engine, rows):
    engine.backward(loss := engine(torch.ones(rows, 6, device=engine.device)))
    engine.step()
    return loss.item()


@pytest.mark.parametrize("stage, model", [(0, Growing), (2, Growing), (2, HiddenGrowing)])
def test_a_run_resumes_whichever_ranks_have_grown_a_table(tmp_path, stage, model):
    def body():
        for lengths in (4, 9), (9, 4), (7, 9), (9, 9):
            unbroken = kit.make_engine(stage, model=model)
            step(unbroken, lengths[dist.get_rank()])
            unbroken.save_checkpoint(tmp_path)
            want = [step(unbroken, 11) for _ in range(2)]
            for engine in kit.make_engine(stage, seed=1, model=model), unbroken:
                engine.load_checkpoint(tmp_path)
                assert [step(engine, 11) for _ in range(2)] == want, lengths

    run_ranks(body)


@pytest.mark.parametrize("optimizer", [kit.adamw, None])
def test_a_table_that_only_the_constructor_made_must_have_the_saved_shape(tmp_path, optimizer):
    def body():
        kit.make_engine(0, model=Growing, optimizer=optimizer).save_checkpoint(tmp_path)
        with pytest.raises(CheckpointError, match="Wrong shape: positions"):
            kit.make_engine(0, model=lambda: Growing(5), optimizer=optimizer).load_checkpoint(tmp_path)

    run_ranks(body, world=1)


@pytest.mark.parametrize("stage, excludes", [(1, False), (2, True)])
def test_a_checkpoint_without_the_omitted_weights_loads(tmp_path, stage, excludes):
    def body():
        saved, engine = forms.make_engine("OnlyTrained", stage), forms.make_engine("OnlyTrained", 3, seed=1)
        saved.save_checkpoint(tmp_path, exclude_frozen_parameters=excludes)
        own = {name: tensor for name, tensor in kit.weights(engine).items() if "frozen" in name}
        engine.load_checkpoint(tmp_path)
        kit.assert_same(kit.weights(engine), kit.weights(saved) | own)

    run_ranks(body, world=1)


def test_omitted_weights_are_split_anew(tmp_path):
    def make_engine(seed, size):
        torch.manual_seed(seed)
        specs = [{"patterns": [r".*mix\.weight$"], "partition_type": "column"}]
        specs += [{"patterns": [r".*frozen\.weight$"], "partition_type": "row"}]
        section = {"autotp_size": size, "partition_config": {"use_default_specs": False, "layer_specs": specs}}
        model = forms.OnlyTrained()
        config = kit.config(2, tensor_parallel=section)
        return deepspeed.initialize(model=model, optimizer=kit.adamw(model), config=config)[0]

    def body():
        make_engine(0, 2).save_checkpoint(tmp_path / "0")
        for index, size in enumerate((2, 1, 2)):
            engine = make_engine(1, size)
            engine.load_checkpoint(tmp_path / str(index))
            engine.save_checkpoint(tmp_path / str(index + 1))

    run_ranks(body)
    torch.manual_seed(0)
    kit.assert_same(get_fp32_state_dict_from_zero_checkpoint(tmp_path / "3"), nn.Module.state_dict(forms.Plain()))
