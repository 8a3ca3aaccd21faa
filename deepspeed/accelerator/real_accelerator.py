"""Chooses the device type, once for the process."""

import functools
import os
import socket
from pathlib import Path

import torch

from deepspeed._utils.logging import warn_once

from .abstract_accelerator import DeepSpeedAccelerator
from .devices import CpuAccelerator, CudaAccelerator

_KINDS = {"cpu": CpuAccelerator, "cuda": CudaAccelerator}  # ROCm's torch calls AMD's GPUs "cuda" too.
_DEVICES = Path("/dev")
# A driver's device files show an accelerator even where torch is built without it.
_SUPPORTED_FILES = {"nvidia[0-9]*": "an NVIDIA GPU", "kfd": "an AMD GPU"}
_UNSUPPORTED_FILES = {
    "davinci[0-9]*": "an Ascend NPU",
    "accel/accel[0-9]*": "a Gaudi or another compute accelerator",
    "accel[0-9]*": "a TPU",
    "neuron[0-9]*": "a Trainium or Inferentia chip",
    "cambricon_dev[0-9]*": "a Cambricon MLU",
}


@functools.cache
def get_accelerator() -> DeepSpeedAccelerator:
    """The interface to this process's kind of device: CUDA if torch finds a GPU, and otherwise the CPU.

    The variable `DS_ACCELERATOR` chooses one outright.
    """
    # device_count() does not start CUDA, so a process may still fork after asking.
    name = os.environ.get("DS_ACCELERATOR") or ("cuda" if torch.cuda.device_count() else "cpu")
    if name not in _KINDS:
        raise ValueError(f"DS_ACCELERATOR={name} is not supported; use 'cuda' or 'cpu'")
    if name == "cuda" and not torch.cuda.device_count():
        raise RuntimeError("DS_ACCELERATOR=cuda is set, but torch finds no CUDA device")
    if name == "cpu" and (reason := unused_accelerator()):
        warn_once(f"Training on the CPU: {reason}. Set DS_ACCELERATOR=cpu if that is what you want", each_host=True)
    return _KINDS[name]()


def unused_accelerator() -> str | None:
    """For a process that has no GPU: what this machine has that it cannot use. None if the user has chosen the CPU."""
    masks = (os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"))
    if os.environ.get("DS_ACCELERATOR") or any(mask in ("", "-1", "NoDevFiles") for mask in masks):
        return None
    host = socket.gethostname()
    if device := _find_device(_SUPPORTED_FILES):
        return f"{host} has {device}, but torch {torch.__version__} cannot use it; ds_report says why"
    for kind in ("xpu", "mps", "npu", "hpu", "mlu", "musa", "sdaa"):  # A vendor's plug-in adds its module to torch.
        if hasattr(torch, kind) and getattr(torch, kind).is_available():
            return f"{host} has a device of torch's type {kind!r}, but only CUDA and ROCm GPUs are supported"
    if device := _find_device(_UNSUPPORTED_FILES):
        return f"{host} has {device}, but only CUDA and ROCm GPUs are supported"
    return None


def _find_device(files: dict[str, str]) -> str | None:
    """A scheduler denies access to the devices that it has not given to the job, so those do not count."""
    for pattern, device in files.items():
        if any(os.access(path, os.R_OK | os.W_OK) for path in _DEVICES.glob(pattern)):
            return device
    return None


def is_current_accelerator_supported() -> bool:
    """False if `DS_ACCELERATOR` names a device other than "cuda" and "cpu"."""
    return (os.environ.get("DS_ACCELERATOR") or "cpu") in _KINDS
