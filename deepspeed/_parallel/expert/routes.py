"""Takes each token to the ranks of its experts, and adds up what comes back.

The two moves are each other's transpose, so each also carries the other's gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deepspeed._comm.splits import linear_map
from deepspeed._comm.streams import Pending

from .exchange import Exchange


class Routes:
    """One layer's routes in one forward. Route r is choice r % k of token r // k. All methods are collective.

    Args:
        choices: Each token's k experts, by their numbers among those of all ranks.
        experts: The number of those.
        make_exchange: Is given the number of this rank's routes to each expert.
    """

    def __init__(self, choices: Tensor, experts: int, make_exchange: Callable[[Tensor], Exchange]) -> None:
        chosen, self._order = choices.flatten().sort(stable=True)
        counts = self._order.new_zeros(experts).scatter_add_(0, chosen.long(), torch.ones_like(self._order))
        self._sources = self._order // choices.shape[-1]  # The token of each row that is sent.
        self._places = self._order.argsort().view(choices.shape)  # The rows of each token.
        self.exchange = make_exchange(counts)

    def send(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """A row and a weight for each route that ends on this rank, in the order of `exchange.table`."""
        weights = self.exchange.there(weights.flatten().gather(0, self._order))
        return linear_map(self.exchange.tracked(tokens), self._spread, self._collect), weights

    def bring_back(self, rows: Tensor) -> Tensor:
        """Given the weighted result for each row that arrived, the sum for each of this rank's tokens."""
        in_flight: list[tuple[Tensor, Pending]] = []
        return _Return.apply(_AwaitGradient.apply(rows, in_flight), self, in_flight)

    def _spread(self, tokens: Tensor) -> Tensor:
        return self.exchange.there(tokens.index_select(0, self._sources))

    def _collect(self, rows: Tensor) -> Tensor:
        # Adding each row into its token would round differently from run to run on a GPU.
        return F.embedding_bag(self._places, self.exchange.back(rows), mode="sum")


class _Return(torch.autograd.Function):
    """It saves no tensor, so a checkpoint's recomputation ends before it. Its backward only starts the exchange."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, routes: Routes, in_flight: list[tuple[Tensor, Pending]]) -> Tensor:
        ctx.routes = routes
        ctx.in_flight = in_flight
        return routes._collect(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        routes = ctx.routes
        if torch.is_grad_enabled():  # A second derivative needs the exchange in its graph.
            return linear_map(grad, routes._spread, routes._collect), None, None
        arriving, pending = routes.exchange.start_there(grad.index_select(0, routes._sources))
        ctx.in_flight.append((arriving, pending))
        # Autograd may read what is returned here, so the gradient itself goes past it.
        return grad.new_zeros(()).expand(arriving.shape), None, None


class _AwaitGradient(torch.autograd.Function):
    """Ends the exchange that `_Return.backward` has started. A checkpoint's recomputation runs in between."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, in_flight: list[tuple[Tensor, Pending]]) -> Tensor:
        ctx.in_flight = in_flight
        ctx.save_for_backward(torch.empty(0, device=rows.device))
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        _ = ctx.saved_tensors  # Reading them is what sets off the recomputation.
        if ctx.in_flight:
            grad, pending = ctx.in_flight.pop()
            pending.wait()
        return grad, None
