"""Upstream's path for names of `deepspeed._parallel.utils`."""

from deepspeed._parallel.norms import (
    CheckOverflow,
    clip_tensors_by_global_norm,
    get_global_norm_of_tensors,
    get_weight_norm,
)
from deepspeed._parallel.pipeline.partition import partition_balanced, partition_uniform
from deepspeed._parallel.utils import (
    DummyOptim,
    PartitionedTensor,
    clip_grad_norm_,
    empty_cache,
    get_global_norm,
    get_inactive_params,
    memory_status,
    move_to_device,
    see_memory_usage,
    set_random_seed,
)
from deepspeed.accelerator import get_accelerator

__all__ = [
    "CheckOverflow",
    "DummyOptim",
    "PartitionedTensor",
    "clip_grad_norm_",
    "clip_tensors_by_global_norm",
    "empty_cache",
    "get_accelerator",
    "get_global_norm",
    "get_global_norm_of_tensors",
    "get_inactive_params",
    "get_weight_norm",
    "memory_status",
    "move_to_device",
    "partition_balanced",
    "partition_uniform",
    "see_memory_usage",
    "set_random_seed",
]
