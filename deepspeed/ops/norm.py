"""The sum of squares behind the global gradient norm and the overflow check."""

from array import array
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from deepspeed.ops import native

_SLICE = 2**18  # elements widened to fp64 at a time


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    """The sum of the squares of all elements, as a 0-d fp64 tensor on their device. NaN and infinity propagate."""
    if not tensors:
        raise ValueError("sum_of_squares needs at least one tensor, to know the device")
    return _on_cpu(tensors) if tensors[0].is_cpu else _on_device(tensors)


def _on_cpu(tensors: Sequence[Tensor]) -> Tensor:
    table, total = native.Table(list(tensors), [native.FP32 | native.BF16 | native.FP16]), array("d", [0.0])
    if table.has_work:
        table.run("ds_sum_of_squares", total)
    rest = sum(_twin(tensors[index]) for index in table.rejected)
    return torch.scalar_tensor(total[0] + rest, dtype=torch.float64, device="cpu")


def _twin(tensor: Tensor) -> float:
    if not tensor.is_cpu:
        raise ValueError(f"sum_of_squares needs tensors on one device, but got cpu and {tensor.device}")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError("sum_of_squares got a tensor whose storage has been released")
    return sum(piece.double().square().sum().item() for piece in tensor.detach().reshape(-1).split(_SLICE))


@torch.no_grad()
def _on_device(tensors: Sequence[Tensor]) -> Tensor:
    by_dtype = defaultdict(list)  # A list of mixed dtypes would cost one launch for each tensor.
    for tensor in tensors:
        if tensor.numel():
            by_dtype[tensor.dtype].append(tensor)
    total = torch.zeros((), dtype=torch.float64, device=tensors[0].device)
    for dtype, alike in by_dtype.items():
        norms = torch._foreach_norm(alike, 2, dtype=torch.promote_types(dtype, torch.float32))
        total += torch.stack(norms).double().square().sum()
    return total
