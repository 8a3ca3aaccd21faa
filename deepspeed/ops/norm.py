"""The sum of squares behind the global gradient norm and the overflow check."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from deepspeed.ops.native import FLOATS, Table

_COLUMNS = {"cpu": [FLOATS], "cuda": [FLOATS]}
_SLICE = 2**18  # elements widened to fp64 at a time


@torch.no_grad()
def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    """The sum of the squares of all elements, as a 0-d fp64 tensor on their device. NaN and infinity propagate.

    Args:
        tensors: At least one, and all on one device.
    """
    if not tensors:
        raise ValueError("sum_of_squares needs at least one tensor, to know the device")
    table = Table(list(tensors), _COLUMNS)
    if len(table.devices) > 1:
        names = " and ".join(sorted(map(str, table.devices)))
        raise ValueError(f"sum_of_squares needs tensors on one device, but got {names}")
    rest = [tensors[index] for index in table.rejected if tensors[index].numel()]
    if not all(tensor.untyped_storage().nbytes() for tensor in rest):
        raise ValueError("sum_of_squares got a tensor whose storage has been released")
    total = table.sum_of_squares(tensors[0].device)
    return total.add_(_cpu_fallback(rest) if total.is_cpu else _device_fallback(rest)) if rest else total


def _cpu_fallback(tensors: Sequence[Tensor]) -> float:
    pieces = (piece for tensor in tensors for piece in tensor.reshape(-1).split(_SLICE))
    return sum(piece.abs().double().square().sum().item() for piece in pieces)  # abs, for complex ones.


def _device_fallback(tensors: Sequence[Tensor]) -> Tensor:
    by_dtype = defaultdict(list)  # A list of mixed dtypes would cost one launch for each tensor.
    for tensor in tensors:
        by_dtype[tensor.dtype].append(tensor)
    total = torch.zeros((), dtype=torch.float64, device=tensors[0].device)
    for dtype, alike in by_dtype.items():
        norms = torch._foreach_norm(alike, 2, dtype=torch.promote_types(dtype, torch.float32))
        total += torch.stack(norms).double().square().sum()
    return total
