"""Norms and overflow checks over model-parallel ranks, for programs that run an update of their own."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from deepspeed._comm import collectives as comm
from deepspeed._comm.grid import Group, counts_in_norm
from deepspeed._sharding import holds_gradient, records_of
from deepspeed.accelerator import get_accelerator


def joined_norm(norm: Tensor, norm_type: float, group: Group) -> Tensor:
    """Collective. The norm of a vector, from that of each rank's part."""
    largest = math.isinf(norm_type)
    total = (norm if largest else norm**norm_type).to(get_accelerator().current_device_name())
    comm.all_reduce(total, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, group)
    return total if largest else total ** (1 / norm_type)


@torch.no_grad()
def get_global_norm_of_tensors(
    input_tensors: Iterable[Tensor], norm_type: float = 2, mpu: Any = None, moe_ep_group: Group | None = None
) -> Tensor:
    """The norm of all the tensors together, or -1 if it is not finite.

    Args:
        input_tensors: This rank's tensors.
        norm_type: The order of the norm. It may be infinite.
        mpu: The program's process groups. The norm is then taken over its model-parallel group, which is collective.
        moe_ep_group: The norm is taken over this group too.
    """
    norm_type = float(norm_type)
    norms = [torch.linalg.vector_norm(each.float(), norm_type) for each in input_tensors if each.numel()]
    norm = torch.nn.utils.get_total_norm(norms, norm_type)
    if mpu is not None:
        norm = joined_norm(norm, norm_type, mpu.get_model_parallel_group())
    if moe_ep_group is not None:
        norm = joined_norm(norm, norm_type, moe_ep_group)
    return norm.nan_to_num(nan=-1, posinf=-1)


@torch.no_grad()
def clip_tensors_by_global_norm(
    input_tensors: Iterable[Tensor], max_norm: float = 1.0, global_norm: Any = None, mpu: Any = None, eps: float = 1e-6
) -> Any:
    """Scale the tensors in place so that their joint 2-norm is at most `max_norm`. Returns the norm before.

    Args:
        input_tensors: This rank's tensors.
        max_norm: The limit.
        global_norm: Their norm, if it is known already.
        mpu: The program's process groups. The norm is then taken over its model-parallel group, which is collective.
        eps: It is added to the norm.
    """
    tensors = list(input_tensors)
    if global_norm is None:
        global_norm = get_global_norm_of_tensors(tensors, mpu=mpu)
    if global_norm + eps > max_norm:
        for tensor in tensors:
            tensor.mul_(max_norm / (float(global_norm) + eps))
    return global_norm


def get_weight_norm(parameters: Tensor | Iterable[Tensor], norm_type: float = 2, mpu: Any = None) -> float:
    """The norm of the weights, or -1 if it is not finite. A weight that model-parallel ranks share counts once.

    Args:
        parameters: One parameter or several, sharded or not.
        norm_type: The order of the norm. It may be infinite.
        mpu: The program's process groups. The norm is then taken over its model-parallel group, which is collective.
    """
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    # A sharded weight says that it is empty, but gives its values to a computation.
    sharded = {record.param for record in records_of(params) if record.numel}
    counted = [
        each for each in params if (each in sharded or each.numel()) and (mpu is None or counts_in_norm(each, mpu))
    ]
    with torch.no_grad():
        norms = [torch.linalg.vector_norm(each.float(), float(norm_type)) for each in counted]
    return get_global_norm_of_tensors(norms, norm_type, mpu).item()


class CheckOverflow:
    """Tells all ranks whether any has a gradient that is not finite. Its checks are collective over all ranks.

    Args:
        param_groups: Lists of parameters, for `check`.
        mpu: With one, `check_using_norm` always asks all ranks.
        zero_reduce_scatter, deepspeed: Hints without effect.
    """

    def __init__(
        self,
        param_groups: Iterable[Iterable[Tensor]] | None = None,
        mpu: Any = None,
        zero_reduce_scatter: bool = False,
        deepspeed: Any = None,
    ) -> None:
        self.mpu = mpu
        self.params = None if param_groups is None else [param for group in param_groups for param in group]

    def check(self, param_groups: Iterable[Iterable[Tensor]] | None = None) -> bool:
        """Whether any rank has a gradient that is not finite.

        Args:
            param_groups: Lists of parameters. By default they are those of the constructor.
        """
        params = self.params if param_groups is None else [param for group in param_groups for param in group]
        if params is None:
            raise ValueError("CheckOverflow has no parameters: give it `param_groups`")
        return self.has_overflow(params)

    def check_using_norm(self, norm_group: Sequence[float], reduce_overflow: bool = True) -> bool:
        """Whether a norm is -1 or not finite on any rank.

        Args:
            norm_group: This rank's norms.
            reduce_overflow: If it is false and there is no `mpu`, only this rank is checked.
        """
        found = any(norm == -1 or not math.isfinite(norm) for norm in norm_group)
        return _on_any_rank(found) if reduce_overflow or self.mpu is not None else found

    def has_overflow(self, params: Iterable[Tensor], has_moe_params: bool | None = None) -> bool:
        """Whether any rank has a gradient that is not finite.

        Args:
            params: The parameters whose `.grad` is checked.
            has_moe_params: It has no effect, since all ranks take part.
        """
        return _on_any_rank(self.has_overflow_serial(params))

    def has_overflow_serial(self, params: Iterable[Tensor]) -> bool:
        """`has_overflow`, for this rank alone.

        Args:
            params: The parameters whose `.grad` is checked.
        """
        params = list(params)
        if any(map(holds_gradient, params)):
            raise RuntimeError(
                "ZeRO holds these gradients, not `.grad`; call engine.optimizer.check_overflow() instead"
            )
        return any(not param.grad.isfinite().all() for param in params if param.grad is not None)


def _on_any_rank(found: bool) -> bool:
    if not dist.is_initialized():
        return found
    flag = torch.tensor(int(found), device=get_accelerator().current_device_name())
    comm.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag)
