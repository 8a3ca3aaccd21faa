"""Upstream's import paths: the pickles that name them, and the clients that replace names under them.

The files of fixtures/pickles were written with `torch.save` by the first release, and never change.
"""

import importlib
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ranks import run_ranks
from torch import nn

import deepspeed

PICKLES = Path(__file__).parent / "fixtures" / "pickles"


def load(name):
    return torch.load(PICKLES / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize("name", ["stage3", "experts", "tiled"])
def test_a_module_that_an_earlier_release_saved_whole_still_computes(name):
    def rank():
        saved = load(name)
        module = saved["module"]
        module.load_state_dict(module.state_dict())
        output = module(saved["input"])
        torch.testing.assert_close(output[0] if name == "experts" else output, saved["output"])

    run_ranks(rank, world=1)


def test_objects_that_an_earlier_release_saved_keep_their_values():
    saved = load("client_state")
    assert isinstance(saved["config"], deepspeed.DeepSpeedConfig) and saved["config"].zero_config.stage == 2
    assert isinstance(saved["inference"], deepspeed.DeepSpeedInferenceConfig)
    assert saved["scaler"].cur_scale == 2**16
    assert saved["scheduler"].warmup_num_steps == 7
    assert saved["specs"][0].build().out_features == 3
    assert saved["enums"][2] is deepspeed.zero.ZeroParamStatus.AVAILABLE
    assert isinstance(saved["error"], deepspeed.DeepSpeedConfigError)


def test_old_pickles_load_in_a_program_that_has_imported_nothing_of_ours():
    program = "import sys, torch\nfor path in sys.argv[1:]: torch.load(path, weights_only=False)"
    subprocess.run([sys.executable, "-c", program, *PICKLES.glob("*.pt")], check=True, cwd=Path(__file__).parents[1])


@pytest.mark.parametrize(
    "path",
    [
        "moe.layer.MoE",
        "moe.sharded_moe.TopKGate",
        "runtime.config.DeepSpeedConfig",
        "runtime.fp16.loss_scaler.DynamicLossScaler",
        "runtime.fp16.loss_scaler.LossScaler",
        "runtime.lr_schedules.WarmupDecayLR",
        "runtime.pipe.module.LayerSpec",
        "runtime.zero.config.ZeroStageEnum",
        "runtime.zero.offload_config.OffloadDeviceEnum",
    ],
)
def test_new_pickles_hold_upstreams_names(path):
    module, _, name = f"deepspeed.{path}".rpartition(".")
    data = pickle.dumps(getattr(importlib.import_module(module), name), protocol=2)
    assert [text for opcode, text, _ in pickletools.genops(data) if opcode.name == "GLOBAL"] == [f"{module} {name}"]


def test_a_client_may_replace_the_pipelines_schedule():
    def rank():
        from deepspeed.runtime.pipe import schedule

        made = []

        class Noted(schedule.TrainSchedule):
            def __init__(self, *args):
                super().__init__(*args)
                made.append(args)

        schedule.TrainSchedule = Noted
        model = deepspeed.PipelineModule([nn.Linear(2, 2)], num_stages=1, loss_fn=nn.MSELoss())
        config = {"train_batch_size": 1, "optimizer": {"type": "SGD", "params": {"lr": 0.1}}}
        engine, *_ = deepspeed.initialize(model=model, config=config)
        engine.train_batch(iter([(torch.ones(1, 2), torch.ones(1, 2))]))
        return made

    assert run_ranks(rank, world=1) == [[(1, 1, 0)]]


def test_a_client_may_replace_a_name_in_the_engines_module():
    def rank():
        entered = []
        original = deepspeed.runtime.engine.autocast_if_enabled

        def noted(engine):
            entered.append(engine)
            return original(engine)

        deepspeed.runtime.engine.autocast_if_enabled = noted
        config = {"train_batch_size": 1, "torch_autocast": {"enabled": True, "dtype": "bf16"}}
        engine, *_ = deepspeed.initialize(model=nn.Linear(2, 2), config=config)
        engine(torch.ones(1, 2))
        assert entered == [engine]

    run_ranks(rank, world=1)
