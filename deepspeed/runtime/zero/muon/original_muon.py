"""Upstream's path for Muon's variants and its steps. The variants are alike here, since the engine shares the work."""

import math

import torch
from torch import Tensor

from deepspeed.ops.muon import Muon, MuonWithAuxAdam
from deepspeed.ops.newton_schulz import METHODS, orthogonalized

SingleDeviceMuon = Muon
SingleDeviceMuonWithAuxAdam = MuonWithAuxAdam


def _orthogonalized(matrices: Tensor, method: str, steps: int) -> Tensor:
    if matrices.dim() < 2 or method not in METHODS:
        raise ValueError(f'Muon needs matrices and "gram" or "standard", not {list(matrices.shape)} and {method!r}')
    return orthogonalized(matrices.reshape(-1, *matrices.shape[-2:]), method, steps).reshape(matrices.shape)


def zeropower_via_newtonschulz5(G: Tensor, steps: int) -> Tensor:
    """The matrix, or each of a stack, with its singular values pushed towards 1.

    Args:
        G: A matrix, or a stack of them.
        steps: The number of Newton-Schulz iterations.
    """
    return _orthogonalized(G, "standard", steps)


def zeropower_via_gram_newtonschulz(G: Tensor, steps: int) -> Tensor:
    """What `zeropower_via_newtonschulz5` gives, with less work for a matrix that is far from square.

    Args:
        G: A matrix, or a stack of them.
        steps: The number of Newton-Schulz iterations.
    """
    return _orthogonalized(G, "gram", steps)


@torch.no_grad()
def muon_update(
    grad: Tensor,
    momentum: Tensor,
    beta: float = 0.95,
    ns_steps: int = 5,
    nesterov: bool = True,
    ns_method: str = "gram",
    is_expert_group: bool = False,
    num_heads: int | None = None,
) -> Tensor:
    """Advance `momentum` in place, and return the direction of Muon's step, in the shape of `grad`.

    Args:
        grad: The gradient of a matrix, or of a stack of them.
        momentum: Its running mean.
        beta: The share of the momentum that is kept.
        ns_steps: The number of Newton-Schulz iterations.
        nesterov: Mix the gradient in once more before the iterations.
        ns_method: "gram" or "standard", which is slower for a matrix that is far from square.
        is_expert_group: A tensor of four dimensions is a stack of matrices, and not a convolution.
        num_heads: Treat the rows of each of so many heads as a matrix.
    """
    momentum.lerp_(grad, 1 - beta)
    matrices = grad.lerp(momentum, beta) if nesterov else momentum
    if num_heads:
        matrices = matrices.unflatten(0, (num_heads, -1))
    elif matrices.dim() == 4 and not is_expert_group:
        matrices = matrices.flatten(1)
    direction = _orthogonalized(matrices, ns_method, ns_steps)
    rows, columns = direction.shape[-2:]
    return direction.mul_(math.sqrt(max(rows / columns, 1))).reshape(grad.shape)
