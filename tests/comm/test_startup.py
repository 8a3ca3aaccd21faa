"""What start-up makes of starters and devices that this machine lacks. Their variables and files are simulated."""

import os
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks

import deepspeed
from deepspeed._comm import startup
from deepspeed._utils.logging import logger, warn_once
from deepspeed.accelerator import real_accelerator
from deepspeed.launcher import hardware
from deepspeed.launcher.errors import LaunchError
from deepspeed.launcher.job import Node


def test_a_process_of_an_unknown_starter_runs_alone_only_when_told_to():
    def main():
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]
        os.environ.update(PMI_RANK="1", PMI_SIZE="2")
        for discovery in (True, False):
            with pytest.raises(RuntimeError, match="PMI_RANK=1 shows"):
                deepspeed.init_distributed(auto_mpi_discovery=discovery)
        deepspeed.init_distributed(rank=0, world_size=1)
        return dist.get_world_size()

    assert run_ranks(main, world=1, start=False) == [1]


@pytest.fixture
def devices(tmp_path, monkeypatch):
    """An empty /dev on a machine where torch finds no GPU, and the user has chosen nothing."""
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(real_accelerator, "_DEVICES", tmp_path)
    monkeypatch.setattr(hardware, "_DEVICES", tmp_path)
    monkeypatch.setattr(hardware, "_installed_gpus", hardware._installed_gpus.__wrapped__)
    return tmp_path


def warnings_of_choosing():
    warn_once.cache_clear()
    with mock.patch.object(logger, "warning") as warning:
        assert real_accelerator.get_accelerator.__wrapped__().device_name() == "cpu"
    return [call.args[0] for call in warning.call_args_list]


@pytest.mark.parametrize("file, name", [("nvidia0", "NVIDIA"), ("kfd", "AMD"), ("davinci3", "Ascend"), (None, "'xpu'")])
def test_an_accelerator_that_goes_unused_is_named(devices, monkeypatch, file, name):
    assert warnings_of_choosing() == []
    if file:
        (devices / file).touch()
    else:
        monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    [warning] = warnings_of_choosing()
    assert name in warning and "DS_ACCELERATOR=cpu" in warning
    os.environ.update(RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="1")
    monkeypatch.setattr(startup, "get_accelerator", real_accelerator.get_accelerator.__wrapped__)
    with pytest.raises(RuntimeError, match=name):
        deepspeed.init_distributed()
    for choice in ({"DS_ACCELERATOR": "cpu"}, {"CUDA_VISIBLE_DEVICES": ""}):
        with mock.patch.dict(os.environ, choice):
            assert warnings_of_choosing() == []


@pytest.mark.parametrize("driver", ["kfd", "nvidia0"])
def test_the_launcher_asks_torch_where_nvidia_smi_does_not_answer(devices, driver):
    (devices / "nvidia-smi").write_text("#!/bin/sh\necho Failed to initialize NVML; exit 255\n")
    (devices / "nvidia-smi").chmod(0o755)
    (devices / "torch.py").write_text("class cuda:\n    device_count = lambda: 8\n")
    os.environ["PYTHONPATH"] = str(devices)
    assert hardware.gpu_count({}) == 0
    (devices / driver).touch()
    assert hardware.gpu_count({}) == 8
    env = {"HIP_VISIBLE_DEVICES": "4,5,6"}
    expected = ("HIP_VISIBLE_DEVICES", "4,5") if driver == "kfd" else ("CUDA_VISIBLE_DEVICES", "0,1")
    assert (hardware.mask_name(env), hardware.device_mask(Node("here", [0, 1]), env)) == expected
    (devices / "torch.py").write_text("raise ImportError")
    with pytest.raises(LaunchError, match="DS_ACCELERATOR=cpu"):
        hardware.gpu_count({})


@pytest.mark.parametrize(
    "settings, named, bound",
    [({"LOCAL_RANK": "1"}, None, 1), ({"LOCAL_RANK": "1"}, 3, 3), ({"LOCAL_RANK": "1"}, 0, None), ({}, None, None)],
)
def test_nccl_is_tied_to_the_device_only_when_that_is_certain(monkeypatch, settings, named, bound):
    gpus = types.SimpleNamespace(device_count=lambda: 4, communication_backend_name=lambda: "nccl")
    gpus.device_name = lambda index=None: "cuda" if index is None else f"cuda:{index}"
    gpus.set_device = lambda index: setattr(gpus, "current_device", lambda: index)
    gpus.set_device(0)
    monkeypatch.setattr(os, "environ", {"RANK": "1", "WORLD_SIZE": "2", **settings})
    monkeypatch.setattr(startup, "get_accelerator", lambda: gpus)
    monkeypatch.setattr(startup, "_named_index", None)
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.10.0+cu128"))
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    if named is not None:
        startup.select_device(named)
    with mock.patch.object(dist, "init_process_group") as start:
        deepspeed.init_distributed(verbose=False)
    assert start.call_args.kwargs["device_id"] == (None if bound is None else torch.device("cuda", bound))
    assert os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] == "1"
