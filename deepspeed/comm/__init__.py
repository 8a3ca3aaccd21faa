"""Stands in for torch.distributed: any name that is not defined here is torch's own."""

import os
from typing import Any

import torch.distributed as dist

from .startup import init_distributed

__all__ = ["get_all_ranks_from_group", "get_global_rank", "get_local_rank", "get_world_group", "init_distributed"]

# Newer torch warns about the names on the left, which clients still use.
_RENAMED = {
    "all_gather_into_tensor": "all_gather_single",
    "reduce_scatter_tensor": "reduce_scatter_single",
}


def __getattr__(name: str) -> Any:
    if name.startswith("__") or not hasattr(dist, name):
        raise AttributeError(f"module 'deepspeed.comm' has no attribute {name!r}")
    return getattr(dist, _RENAMED.get(name, name), None) or getattr(dist, name)


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def get_world_group() -> dist.ProcessGroup:
    if dist.group.WORLD is None:
        raise RuntimeError("there is no process group yet: call deepspeed.init_distributed() first")
    return dist.group.WORLD


def get_global_rank(group: dist.ProcessGroup | None = None, group_rank: int = 0) -> int:
    return dist.get_global_rank(group or get_world_group(), group_rank)


def get_all_ranks_from_group(group: dist.ProcessGroup | None = None) -> list[int]:
    return dist.get_process_group_ranks(group or get_world_group())
