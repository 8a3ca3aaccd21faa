"""Upstream's path for names of `deepspeed._parallel.utils`."""

from deepspeed._parallel.pipeline.partition import partition_balanced, partition_uniform
from deepspeed._parallel.utils import (
    PartitionedTensor,
    clip_grad_norm_,
    get_global_norm,
    move_to_device,
    see_memory_usage,
    set_random_seed,
)
from deepspeed.accelerator import get_accelerator

__all__ = [
    "PartitionedTensor",
    "clip_grad_norm_",
    "get_accelerator",
    "get_global_norm",
    "move_to_device",
    "partition_balanced",
    "partition_uniform",
    "see_memory_usage",
    "set_random_seed",
]
