"""Pushes the singular values of matrices towards 1, with matrix products alone.

A step takes X to p(G) X, where G is X times its transpose and p is a quadratic. It takes G to p(G) G p(G), so a run
of steps can stay among the small square matrices, and touch a wide X only at its ends. That is the "gram" method.
"""

import torch
from torch import Tensor

METHODS = {"gram": torch.float16, "standard": torch.bfloat16}  # Each with its precision on a GPU.
_P0 = 3.4445
_P1 = -4.775
_P2 = 2.0315


def orthogonalized(matrices: Tensor, method: str, steps: int, dtype: torch.dtype | None = None) -> Tensor:
    """Of a stack of matrices. A CPU works in their own dtype, since most have no fast products in 16 bits."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT, method, steps, dtype).mT
    dtype = dtype or (matrices.dtype if matrices.is_cpu else METHODS[method])
    x = (matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)).to(dtype)
    in_runs = method == "gram" and x.shape[1] < x.shape[2]
    done = 0
    while done < steps:
        # Rounding gives G negative eigenvalues, which each step magnifies. So runs are short, above all the first.
        length = min(3 if done else 2, steps - done) if in_runs else 1
        x = _run(x, length)
        done = done + length
    return x.to(matrices.dtype)


def _run(x: Tensor, steps: int) -> Tensor:
    gram = x @ x.mT
    tail = _tail(gram)
    if steps == 1:
        return _times(tail, x)
    product = tail.clone()
    product.diagonal(dim1=1, dim2=2).add_(_P0)
    for _ in range(steps - 1):
        gram = _times(tail, _times(tail, gram))  # Polynomials in G commute.
        tail = _tail(gram)
        product = _times(tail, product)
    return product @ x


def _tail(gram: Tensor) -> Tensor:
    """p(G) less its constant term, which in 16 bits would round away the rest of the diagonal."""
    return torch.baddbmm(gram, gram, gram, beta=_P1, alpha=_P2)


def _times(tail: Tensor, other: Tensor) -> Tensor:
    return torch.baddbmm(other, tail, other, beta=_P0)
