"""Chooses the device type, once for the process."""

import functools
import os

import torch

from .abstract_accelerator import DeepSpeedAccelerator
from .devices import CpuAccelerator, CudaAccelerator

_KINDS = {"cpu": CpuAccelerator, "cuda": CudaAccelerator}


@functools.cache
def get_accelerator() -> DeepSpeedAccelerator:
    # device_count() does not start CUDA, so a process may still fork after asking.
    name = os.environ.get("DS_ACCELERATOR") or ("cuda" if torch.cuda.device_count() else "cpu")
    if name not in _KINDS:
        raise ValueError(f"DS_ACCELERATOR={name} is not supported; use 'cuda' or 'cpu'")
    if name == "cuda" and not torch.cuda.device_count():
        raise RuntimeError("DS_ACCELERATOR=cuda is set, but torch finds no CUDA device")
    return _KINDS[name]()


def is_current_accelerator_supported() -> bool:
    return (os.environ.get("DS_ACCELERATOR") or "cpu") in _KINDS
