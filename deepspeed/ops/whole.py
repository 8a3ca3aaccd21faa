"""The base of the optimizers whose update depends on a whole parameter, of which a rank may hold only a piece.

They keep one value of state for each element, and reach the rest of a parameter only through `Pieces`.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

Group = dict[str, Any]
Source = Callable[[Tensor], Tensor]
Transform = Callable[[Tensor, Tensor], Tensor]


class Pieces:
    """How the tensors in an optimizer's groups make up parameters. Here each is a whole one; an engine knows better."""

    def parameter(self, tensor: Tensor) -> Tensor:
        """The object that has the client's attributes."""
        return tensor

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(tensor.shape)

    def zeros(self, tensor: Tensor, key: str) -> Tensor:
        return torch.zeros_like(tensor)

    def empty_gradients(self) -> dict[Tensor, Tensor]:
        """For the empty pieces of the parameters that have a gradient. With them, all ranks step the same list."""
        return {}

    def totals(self, tensors: Sequence[Tensor], rows: Tensor) -> Tensor:
        """Given a row of sums over each tensor, the sums over its parameter."""
        return rows

    def transformed(
        self, tensors: Sequence[Tensor], source: Source, transform: Transform
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor, with its piece of `transform(tensor, values)`, where `values` joins all pieces' `source`."""
        return ((tensor, transform(tensor, source(tensor))) for tensor in tensors)


class WholeTensorOptimizer(torch.optim.Optimizer):
    pieces = Pieces()

    def add_param_group(self, param_group: Group) -> None:
        """Check a group's options, and add it.

        Args:
            param_group: It has `params`, and the options that differ from the defaults.
        """
        self._check_options({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def _check_options(self, group: Group) -> None:
        def is_amount(value: Any) -> bool:
            return isinstance(value, int | float | Tensor) and bool(value >= 0)

        for key in ("lr", "eps", "weight_decay", "momentum", "max_grad_norm", "min_coeff", "max_coeff"):
            self._require(group, key, is_amount(group.get(key, 0)), "a number, 0 or more")
        betas = group.get("betas", (0, 0))
        pair = isinstance(betas, Collection) and len(betas) == 2
        self._require(group, "betas", pair and all(is_amount(b) and b < 1 for b in betas), "two numbers in [0, 1)")
        for key in ("amsgrad", "maximize", "capturable", "differentiable"):
            self._require(group, key, not group.get(key), "false")

    def _require(self, group: Group, key: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__}: {key} must be {wanted}, not {group.get(key)!r}")

    def _prepare(self, tensor: Tensor, grad: Tensor, keys: Sequence[str]) -> None:
        """Check a gradient, and make the state that is missing."""
        name = type(self).__name__
        state = self.state[tensor]
        if grad.layout is not torch.strided or not (tensor.is_floating_point() and grad.is_floating_point()):
            raise TypeError(f"{name} supports neither sparse gradients nor complex parameters")
        for key in keys:
            if key not in state:
                state[key] = self.pieces.zeros(tensor, key)
        for role, other in (("gradient", grad), *((key, state[key]) for key in keys)):
            if other.shape != tensor.shape:
                raise ValueError(
                    f"{name}: a parameter of shape {list(tensor.shape)} has a {role} of {list(other.shape)}"
                )


def evaluate(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return closure() if closure else None


def widened(tensor: Tensor) -> Tensor:
    """The tensor itself, unless it has fewer than 32 bits."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
