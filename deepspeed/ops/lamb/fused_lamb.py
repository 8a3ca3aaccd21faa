"""LAMB: Adam's direction, scaled for each parameter by its *trust*, the norm of the weights over the direction's.

A first pass updates the moments and takes the norms. A second makes the direction again, which saves keeping it.
Each operation rounds once, so an element's result does not depend on where its parameter is cut.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from deepspeed.ops import fallback
from deepspeed.ops.norm import sum_of_squares
from deepspeed.ops.whole import Group, WholeTensorOptimizer, evaluate, widened

_MOMENTS = ("exp_avg", "exp_avg_sq")


class _Entry(NamedTuple):
    param: Tensor
    grad: Tensor
    divisor: float
    output: Tensor | None


class FusedLamb(WholeTensorOptimizer):
    """LAMB: Adam's step, scaled for each tensor by its trust, the ratio of the weight's norm to the step's.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        bias_correction: Correct for the moments' start at zero. It scales the step, and not the moments.
        betas: The decay rates of the two moments.
        eps: It is added to the denominator.
        eps_inside_sqrt: Add it before the square root.
        weight_decay: The factor of the decay.
        max_grad_norm: The limit to which `step` clips by its `grad_norms`, or 0 for none.
        max_coeff, min_coeff: The bounds of the trust.
        amsgrad: True is refused.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        self._check_options({"amsgrad": amsgrad})
        adam = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, eps_inside_sqrt=eps_inside_sqrt)
        bounds = dict(max_grad_norm=max_grad_norm, min_coeff=min_coeff, max_coeff=max_coeff)
        super().__init__(params, {**adam, **bounds, "weight_decay": weight_decay})

    def get_lamb_coeffs(self) -> list[float]:
        """The trust of each parameter that the last step updated, in the order of the groups."""
        return [trust for batch in vars(self).get("_trusts", ()) for trust in batch.tolist()]

    @torch.no_grad()
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grads: Iterable[Any] | None = None,
        output_params: Iterable[Any] | None = None,
        scale: float = 1.0,
        grad_norms: Iterable[Any] | None = None,
    ) -> Any:
        """Update the parameters that have a gradient.

        The lists have a list for each group, or are the only group's.

        Args:
            closure: It computes the loss again, which is then returned.
            grads: They stand in for `.grad`.
            output_params: They receive the new weights.
            scale: Every gradient is divided by it.
            grad_norms: What `max_grad_norm` clips by, before unscaling. One number may stand for a group's list.
        """
        loss = evaluate(closure)
        norms = [None] * len(self.param_groups) if grad_norms is None else grad_norms
        given = zip(self.param_groups, self._by_group(grads), self._by_group(output_params), norms, strict=True)
        batches = [(row[0], batch) for row in given for batch in _batches(self._entries(*row, scale=scale))]
        self._trusts: list[Tensor] = []
        if batches:
            params = [entry.param for _, batch in batches for entry in batch]
            squares = torch.cat([self._measure(group, batch).to(params[0].device) for group, batch in batches])
            totals = self.pieces.totals(params, squares).split([len(batch) for _, batch in batches])
            self._trusts = [self._move(*work, total) for work, total in zip(batches, totals, strict=True)]
        return loss

    def _by_group(self, given: Iterable[Any] | None) -> list[Any]:
        lists = [[None] * len(group["params"]) for group in self.param_groups] if given is None else list(given)
        lists = lists if lists and isinstance(lists[0], list) else [lists]
        if list(map(len, lists)) != [len(group["params"]) for group in self.param_groups]:
            raise ValueError("FusedLamb: grads and output_params need an entry for each parameter of each group")
        return lists

    def _entries(self, group: Group, grads: list, outputs: list, norms: Any, scale: float) -> Iterator[_Entry]:
        for key, value in self.defaults.items():  # A checkpoint's group may lack some.
            group.setdefault(key, value)
        self._check_options(group)
        if (limit := group["max_grad_norm"]) and norms is None:
            raise ValueError('FusedLamb: max_grad_norm needs step(grad_norms=...); an engine has "gradient_clipping"')
        norms = norms if isinstance(norms, list) else [norms] * len(grads)
        for param, grad, output, norm in zip(group["params"], grads, outputs, norms, strict=True):
            if (grad := param.grad if grad is None else grad) is not None:
                self._prepare(param, grad, _MOMENTS)
                excess = max(1.0, (float(norm) / scale + 1e-6) / limit) if limit else 1.0
                yield _Entry(param, grad, float(scale * excess), output)

    def _measure(self, group: Group, batch: list[_Entry]) -> Tensor:
        """Update the moments. Returns a row for each entry: the sums of squares of its weights and its direction."""
        grads = torch._foreach_div([widened(entry.grad) for entry in batch], [entry.divisor for entry in batch])
        for key, beta, news in zip(_MOMENTS, group["betas"], (grads, torch._foreach_mul(grads, grads)), strict=True):
            moments = [self.state[entry.param][key] for entry in batch]
            torch._foreach_mul_(news, 1 - float(beta))
            torch._foreach_mul_(moments, float(beta))
            torch._foreach_add_(moments, news)
        weights = [widened(entry.param) for entry in batch]
        return torch.stack([_squares(weights), _squares(self._directions(group, batch))], 1)

    def _directions(self, group: Group, batch: list[_Entry]) -> list[Tensor]:
        firsts, seconds = ([widened(self.state[entry.param][key]) for entry in batch] for key in _MOMENTS)
        if group["eps_inside_sqrt"]:
            roots = torch._foreach_add(seconds, float(group["eps"]))
            torch._foreach_sqrt_(roots)
        else:
            roots = torch._foreach_sqrt(seconds)
            torch._foreach_add_(roots, float(group["eps"]))
        directions = torch._foreach_div(firsts, roots)
        if decay := float(group["weight_decay"]):
            torch._foreach_add_(directions, torch._foreach_mul([widened(entry.param) for entry in batch], decay))
        return list(directions)

    def _move(self, group: Group, batch: list[_Entry], squares: Tensor) -> Tensor:
        ratios = (squares[:, 0] / squares[:, 1]).sqrt().clamp(max=group["max_coeff"]).clamp(min=group["min_coeff"])
        trusts = torch.where((squares != 0).all(1), ratios, 1.0)
        (beta1, beta2) = map(float, group["betas"])
        moves = self._directions(group, batch)
        sizes = []
        for state in (self.state[entry.param] for entry in batch):
            step = state["step"] = int(state.get("step", 0)) + 1
            correction = math.sqrt(1 - beta2**step) / (1 - beta1**step) if group["bias_correction"] else 1.0
            sizes.append(float(group["lr"]) * correction)
        torch._foreach_mul_(moves, trusts.to(moves[0]).unbind())
        torch._foreach_mul_(moves, sizes)
        torch._foreach_sub_([entry.param for entry in batch], moves)
        for entry in batch:
            if entry.output is not None:
                entry.output.copy_(entry.param)
        return trusts


def _batches(entries: Iterable[_Entry]) -> list[list[_Entry]]:
    """Runs on one device and of one dtype, short enough to bound the temporaries."""
    batches: list[list[_Entry]] = []
    kind = None
    room = 0
    for entry in entries:
        param = entry.param
        if (param.device, param.dtype) != kind or param.numel() > room:
            kind = (param.device, param.dtype)
            room = fallback.CPU_BATCH if param.is_cpu else fallback.DEVICE_BATCH
            batches.append([])
        batches[-1].append(entry)
        room -= param.numel()
    return batches


def _squares(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_cpu:  # There torch's norm of a long fp32 tensor loses digits.
        return torch.stack([sum_of_squares([tensor]) for tensor in tensors])
    return torch.stack(torch._foreach_norm(tensors)).double().square()
