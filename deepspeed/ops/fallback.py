"""The optimizer kernels in torch operations: for any device, dtype and layout, with no host synchronisation."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deepspeed.ops.moments import BLOCK, store_rounded
from deepspeed.ops.rounding import draws_for

# Elements updated at a time, which bounds the temporaries: to the cache on a CPU, to little memory elsewhere.
CPU_BATCH = 2**18
DEVICE_BATCH = 2**24
# One draw serves an element's parameter and both of its states. Each takes it shifted left by so many more bits.
_DRAW_SHIFT = 8

# Given lists of flat parameters, gradients and each kind of state, all of one dtype. May overwrite the gradients.
Update = Callable[..., None]


class Operands(NamedTuple):
    """The tensors of one parameter, all of one shape."""

    param: Tensor
    grad: Tensor
    weight: Tensor | None
    states: Sequence[Tensor]
    counter: int | None = None  # That of the first element, if results are rounded stochastically.


def run(update: Update, operands: Sequence[Operands], grad_factor: float | Tensor) -> None:
    """Step parameters that agree in their device and in the dtypes of their tensors."""
    limit = DEVICE_BATCH
    if operands[0].param.is_cpu:
        limit = CPU_BATCH
        grad_factor = float(grad_factor)
    batch: list[Operands] = []
    size = 0
    for whole in operands:
        for piece in _pieces(whole, limit):
            if batch and size + piece.param.numel() > limit:
                _step(update, batch, grad_factor)
                batch = []
                size = 0
            batch.append(piece)
            size += piece.param.numel()
    if batch:
        _step(update, batch, grad_factor)


def _pieces(whole: Operands, limit: int) -> Iterator[Operands]:
    param, grad, weight, states, counter = whole
    if param.numel() <= limit:
        yield whole
        return
    row_size = param.numel() // len(param)
    rows = max(1, limit // row_size)
    if counter is not None:  # A piece must begin with a block of an 8-bit state.
        rows += -rows % (BLOCK // math.gcd(BLOCK, row_size))
    for start in range(0, len(param), rows):
        cut = slice(start, start + rows)
        yield Operands(
            param[cut],
            grad[cut],
            None if weight is None else weight[cut],
            [state[cut] for state in states],
            None if counter is None else counter + start * row_size,
        )


def _step(update: Update, batch: list[Operands], grad_factor: float | Tensor) -> None:
    dtype = torch.promote_types(batch[0].param.dtype, torch.float32)
    stored = list(zip(*[(each.param, *each.states) for each in batch], strict=True))
    working = [[tensor.to(dtype).contiguous() for tensor in column] for column in stored]
    params, *states = [[tensor.view(-1) for tensor in column] for column in working]
    weights = [each.weight for each in batch if each.weight is not None]

    if weights:
        _adopt_edits(params, weights)
    grads = _joined([each.grad for each in batch]).to(dtype).mul_(grad_factor)
    update(params, list(grads.split([len(param) for param in params])), *states)

    for each, results in zip(batch, zip(*working, strict=True), strict=True):
        _store(each, results)
    if weights:
        torch._foreach_copy_(weights, list(stored[0]))


def _store(operands: Operands, results: Sequence[Tensor]) -> None:
    draws = None if operands.counter is None else draws_for(operands.param, operands.counter)
    for index, (original, result) in enumerate(zip((operands.param, *operands.states), results, strict=True)):
        if result is original:
            continue
        if draws is None:
            original.copy_(result)
        else:
            store_rounded(original, result, draws << index * _DRAW_SHIFT)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    """A flat copy, so that an operation with no foreach form costs one launch for the batch."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _adopt_edits(params: list[Tensor], weights: list[Tensor]) -> None:
    master = _joined(params)
    weight = _joined(weights)
    unchanged = master.to(weight.dtype).view(torch.int16) == weight.view(torch.int16)
    adopted = torch.where(unchanged, master, weight)
    torch._foreach_copy_(params, list(adopted.split([len(param) for param in params])))
