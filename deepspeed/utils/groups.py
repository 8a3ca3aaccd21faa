"""The process grid: the client's `mpu` if the latest engine was given one, else all ranks as data-parallel."""

from typing import Any

import torch.distributed as dist

from deepspeed.comm import get_world_group

mpu: Any = None


def data_parallel_group(grid: Any) -> dist.ProcessGroup:
    return get_world_group() if grid is None else grid.get_data_parallel_group()


def _get_data_parallel_group() -> dist.ProcessGroup:
    return data_parallel_group(mpu)


def _get_data_parallel_world_size() -> int:
    return _get_data_parallel_group().size()


def _get_data_parallel_rank() -> int:
    return _get_data_parallel_group().rank()


def _get_model_parallel_world_size() -> int:
    return 1 if mpu is None else mpu.get_model_parallel_world_size()
