"""The process grid: the client's `mpu` if the latest engine was given one, else all ranks as data-parallel."""

from typing import Any, NoReturn

import torch.distributed as dist

from deepspeed._absent import refuse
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


def _get_model_parallel_rank() -> int:
    return 0 if mpu is None else mpu.get_model_parallel_rank()


def _get_sequence_parallel_world_size() -> int:
    return 1


def _get_sequence_parallel_rank() -> int:
    return 0


def _get_sequence_parallel_group() -> NoReturn:
    refuse("_get_sequence_parallel_group", "sequence parallelism")


get_data_parallel_group = _get_data_parallel_group
get_data_parallel_rank, get_data_parallel_world_size = _get_data_parallel_rank, _get_data_parallel_world_size
get_model_parallel_rank, get_model_parallel_world_size = _get_model_parallel_rank, _get_model_parallel_world_size
