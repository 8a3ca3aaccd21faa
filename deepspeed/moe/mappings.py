"""Spares tensor-parallel ranks, which all have the same tokens, from each sending all of them to the experts."""

from torch import Tensor

from deepspeed._comm import groups
from deepspeed._comm.splits import Split
from deepspeed.utils import bwc


def _split(share: int, dim: int, size: int) -> Split:
    group = bwc.bwc_tensor_model_parallel_group(groups.mpu)
    return Split(group, dim, [[(rank * share, (rank + 1) * share)] for rank in range(size)])


def drop_tokens(input_: Tensor, dim: int = 0) -> Tensor:
    """This tensor-parallel rank's share of the tokens along `dim`. Its backward is collective.

    Args:
        input_: A tensor that all ranks of the tensor-parallel group have alike.
        dim: The dimension of the tokens.
    """
    size = bwc.bwc_tensor_model_parallel_world_size(groups.mpu)
    if input_.shape[dim] % size:
        raise ValueError(f"{input_.shape[dim]} tokens cannot be divided among {size} tensor-parallel ranks")
    return input_ if size == 1 else _split(input_.shape[dim] // size, dim % input_.dim(), size).scatter(input_)


def gather_tokens(input_: Tensor, dim: int = 0) -> Tensor:
    """Collective. Undo `drop_tokens`.

    Args:
        input_: This rank's share.
        dim: The dimension of the tokens.
    """
    size = bwc.bwc_tensor_model_parallel_world_size(groups.mpu)
    return input_ if size == 1 else _split(input_.shape[dim], dim % input_.dim(), size).gather(input_)
