"""Helpers that clients import from this path: gradient norms across model-parallel ranks, and memory."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.slot import slot_of
from deepspeed.utils.logging import print_dist
from deepspeed.utils.timer import SynchronizedWallClockTimer


def counts_in_norm(param: torch.Tensor, mpu: Any) -> bool:
    """A parameter that tensor-parallel ranks do not split is the same on all of them, and only the first counts it."""
    if getattr(param, "model_parallel", False) or getattr(param, "tensor_model_parallel", False):
        return True
    getters = ("get_tensor_model_parallel_rank", "get_slice_parallel_rank", "get_model_parallel_rank")
    return next(getattr(mpu, name) for name in getters if hasattr(mpu, name))() == 0


@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor], max_norm: float, norm_type: float = 2, mpu: Any = None
) -> torch.Tensor:
    """torch's function of that name, with the norm taken over `mpu`'s model-parallel group."""
    params = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if any((slot := slot_of(param)) and slot.bucket and not slot.bucket.in_place for param in params):
        raise RuntimeError('ZeRO holds these gradients, not `.grad`; set "gradient_clipping" in the config instead')
    grads = [p.grad for p in params if p.grad is not None and (mpu is None or counts_in_norm(p, mpu))]
    norm = torch.nn.utils.get_total_norm(grads, norm_type).float()
    if mpu is not None:
        largest = math.isinf(norm_type)
        total = (norm if largest else norm**norm_type).to(get_accelerator().current_device_name())
        dist.all_reduce(total, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, mpu.get_model_parallel_group())
        norm = total if largest else total ** (1 / norm_type)
    torch.nn.utils.clip_grads_with_norm_(params, max_norm, norm)
    return norm


def see_memory_usage(message: str, force: bool = False) -> None:
    """With `force`, print the device's and the host's memory on rank 0, and start a new peak."""
    if force:
        host = psutil.virtual_memory()
        used = f"host: {(host.total - host.available) / 2**20:.0f} of {host.total / 2**20:.0f}"
        print_dist(f"{message}: {SynchronizedWallClockTimer.memory_usage()} | {used}", [0])
        get_accelerator().reset_peak_memory_stats()


def move_to_device(item: Any, device: Any, criterion_func: Callable[[Any], bool] | None = None) -> Any:
    """Move the tensors in nested containers, or else what `criterion_func` picks."""
    wanted = criterion_func or torch.is_tensor
    return tree_map(lambda leaf: leaf.to(device) if wanted(leaf) else leaf, item, is_leaf=wanted)
