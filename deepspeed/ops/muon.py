"""Muon: steps along the orthogonalized momentum of each matrix, with decoupled weight decay."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from deepspeed.ops.adam import FusedAdam
from deepspeed.ops.newton_schulz import METHODS, orthogonalized
from deepspeed.ops.whole import Group, WholeTensorOptimizer, evaluate, widened

MUON_DEFAULTS: Group = dict(lr=0.02, weight_decay=0, momentum=0.95, ns_method="gram", ns_steps=5, nesterov=True)
ADAM_DEFAULTS: Group = dict(lr=3e-4, weight_decay=0, betas=(0.9, 0.95), eps=1e-10)


class _MuonBase(WholeTensorOptimizer):
    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        options = MUON_DEFAULTS | group
        steps = options["ns_steps"]
        self._require(group, "momentum", options["momentum"] < 1, "below 1")
        self._require(group, "ns_method", options["ns_method"] in list(METHODS), '"gram" or "standard"')
        self._require(group, "ns_steps", type(steps) is int and steps > 0, "a whole number above 0")
        self._require(group, "nesterov", options["nesterov"] in (True, False), "true or false")

    def _step_matrices(self, groups: Iterable[Group]) -> None:
        options: dict[Tensor, Group] = {}
        for group in groups:
            self._check_options(group)
            stepped = [t for t in group["params"] if t.grad is not None and 0 not in self.pieces.shape(t)]
            options |= dict.fromkeys(stepped, MUON_DEFAULTS | group)
        stacks = {tensor: self._stack_shape(tensor) for tensor in options}
        for tensor in options:
            self._prepare(tensor, tensor.grad, ["momentum_buffer"])  # type: ignore[arg-type]

        # Each element-wise operation rounds once, so its result does not depend on where the parameter is cut.
        def advance(tensor: Tensor) -> Tensor:
            beta = float(options[tensor]["momentum"])
            momentum = self.state[tensor]["momentum_buffer"]
            news = widened(tensor.grad) * (1 - beta)  # type: ignore[arg-type]
            momentum.mul_(beta).add_(news)
            return news.add_(momentum * beta) if options[tensor]["nesterov"] else widened(momentum)

        def direction(tensor: Tensor, values: Tensor) -> Tensor:
            group = options[tensor]
            (_, rows, columns) = stacks[tensor]
            stack = orthogonalized(values.reshape(stacks[tensor]), group["ns_method"], group["ns_steps"])
            return stack.mul_(math.sqrt(max(rows / columns, 1))).reshape(values.shape)

        for tensor, move in self.pieces.transformed(list(options), advance, direction):
            lr = float(options[tensor]["lr"])
            decay = float(options[tensor]["weight_decay"])
            tensor.mul_(1 - lr * decay).sub_(move * lr)

    def _stack_shape(self, tensor: Tensor) -> tuple[int, int, int]:
        """The parameter as so many matrices, of so many rows and columns."""
        param = self.pieces.parameter(tensor)
        shape = self.pieces.shape(tensor)
        if len(shape) < 2:
            raise ValueError(f"Muon updates matrices, but a parameter has shape {list(shape)}; leave it to Adam")
        if (heads := getattr(param, "muon_num_heads", None)) is not None:
            if len(shape) > 2 or heads < 1 or shape[0] % heads:
                raise ValueError(f"muon_num_heads is {heads}, which does not divide a parameter of shape {list(shape)}")
            return heads, shape[0] // heads, shape[1]
        if len(shape) == 4 and not getattr(param, "is_expert_group", False):  # A convolution: a row for each filter.
            return 1, shape[0], math.prod(shape[1:])
        return math.prod(shape[:-2]), shape[-2], shape[-1]


class Muon(_MuonBase):
    """Momentum whose step is orthogonalized. It is for matrices only; `MuonWithAuxAdam` takes a whole model.

    Args:
        params: Matrices, or groups of them.
        lr: The learning rate.
        weight_decay: The factor of the decay, which acts on the weights directly.
        momentum: The share of the momentum that is kept at each step.
        ns_method: "gram" or "standard", which is slower for a matrix that is far from square.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.02,
        weight_decay: float = 0,
        momentum: float = 0.95,
        ns_method: str = "gram",
    ) -> None:
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, momentum=momentum, ns_method=ns_method))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the matrices that have a gradient.

        Args:
            closure: It computes the loss again, which is then returned.
        """
        loss = evaluate(closure)
        self._step_matrices(self.param_groups)
        return loss


class MuonWithAuxAdam(_MuonBase):
    """Muon for some groups, and Adam for the others.

    Args:
        param_groups: Each says which it gets, with `use_muon`.
        adam_optimizer: It is called with the other groups, and makes their optimizer. By default it is `FusedAdam`.
        adam_optimizer_kwargs: Its further arguments.
        adam_w_mode: That of the default `FusedAdam`.
        fallback_to_inline: A hint: `FusedAdam` runs anywhere.
    """

    def __init__(
        self,
        param_groups: Iterable[Group],
        adam_optimizer: Callable[..., torch.optim.Optimizer] | None = None,
        adam_optimizer_kwargs: Group | None = None,
        adam_w_mode: bool = True,
        fallback_to_inline: bool = False,
    ) -> None:
        options = adam_optimizer_kwargs or {}
        if adam_optimizer is None:
            adam_optimizer = FusedAdam
            options = {"adam_w_mode": adam_w_mode, **options}
        super().__init__(list(param_groups), {})
        self.aux_optimizer = adam_optimizer(self._adam_groups() or [{"params": []}], **options)
        self.state.update(self.aux_optimizer.state)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, with the defaults of Muon or of Adam.

        Args:
            param_group: It must have `params` and `use_muon`.
        """
        if "use_muon" not in param_group:
            raise ValueError('MuonWithAuxAdam: each group must say "use_muon": True or False')
        for key, value in (MUON_DEFAULTS if param_group["use_muon"] else ADAM_DEFAULTS).items():
            param_group.setdefault(key, value)
        super().add_param_group(param_group)

    def _adam_groups(self) -> list[Group]:
        return [group for group in self.param_groups if not group["use_muon"]]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient.

        Args:
            closure: It computes the loss again, which is then returned.
        """
        loss = evaluate(closure)
        adam = self.aux_optimizer
        # Loading a state dict replaces both of these, so they are handed over anew.
        adam.param_groups = self._adam_groups()
        adam.state = self.state
        for group in adam.param_groups:
            group |= {key: value for key, value in adam.defaults.items() if key not in group}
            for tensor in (tensor for tensor in group["params"] if tensor.grad is not None):
                self._prepare(tensor, tensor.grad, getattr(adam, "STATES", ()))
        self._step_matrices(group for group in self.param_groups if group["use_muon"])
        adam.step()
        return loss

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "aux_optimizer": self.aux_optimizer}
