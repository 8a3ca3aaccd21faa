"""Finds out whether an optimizer's result changes when it is given pieces of the parameters, by trying it.

Copies of the optimizer take a few steps on scratch tensors: one on whole tensors, and two that each have a flat half.
"""

import collections
import copy
import enum
import warnings
from typing import Any

import torch
from torch import Tensor, nn

_SHAPES = ((6, 8), (4, 10))  # Of the scratch parameters in each group.
_STEPS = 4
# The halves must agree with the whole to within this share of the distance that the steps moved it.
_TOLERANCE = 1e-3


class Verdict(enum.Enum):
    SAME = enum.auto()
    DIFFERENT = enum.auto()  # An element's update depends on others of its tensor.
    COUPLED = enum.auto()  # It depends on other tensors too.
    # The optimizer raised, did not move the parameters, or is random, so the trial says nothing.
    UNKNOWN = enum.auto()


def try_splitting(optimizer: torch.optim.Optimizer) -> Verdict:
    """The optimizer, its parameters and the random state are left as they were."""
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), torch.inference_mode(False):
            warnings.simplefilter("ignore")
            whole = _movement(optimizer, None)
            again = _movement(optimizer, None)
            disturbed = _movement(optimizer, None, first_gradient_factor=3.0)
            halves = zip(_movement(optimizer, 0), _movement(optimizer, 1), strict=True)
            joined = [torch.cat(pair) for pair in halves]
    except Exception:  # An optimizer may need anything at all, such as a closure, a GPU or the model.
        return Verdict.UNKNOWN
    expected = torch.cat(whole)
    if not expected.isfinite().all() or not expected.any() or not torch.equal(expected, torch.cat(again)):
        return Verdict.UNKNOWN
    is_close = (torch.cat(joined) - expected).norm() <= _TOLERANCE * expected.norm()
    if is_close:
        return Verdict.SAME
    return Verdict.DIFFERENT if torch.equal(torch.cat(whole[1:]), torch.cat(disturbed[1:])) else Verdict.COUPLED


def _movement(optimizer: torch.optim.Optimizer, half: int | None, first_gradient_factor: float = 1.0) -> list[Tensor]:
    """How far the steps move each scratch parameter, or one half of each, flattened."""
    generator = torch.Generator().manual_seed(0)

    def draw(shape: tuple[int, int]) -> Tensor:
        # The rows grow in size, so that the halves differ in any norm or mean.
        values = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float64)
        values *= torch.arange(1, shape[0] + 1, device="cpu")[:, None]
        return values if half is None else values.flatten().chunk(2)[half].clone()

    groups = []
    for group in optimizer.param_groups:
        options = {key: copy.copy(value) for key, value in group.items() if key not in ("params", "param_names")}
        if options.get("lr") == 0:  # A warm-up has not begun.
            options["lr"] = 1e-3
        groups.append({**options, "params": [nn.Parameter(draw(shape)) for shape in _SHAPES]})
    params = [param for group in groups for param in group["params"]]
    starts = [param.detach().clone() for param in params]
    trial = _stand_in(optimizer, groups, collections.defaultdict(dict))
    for _ in range(_STEPS):
        for param, shape in zip(params, _SHAPES * len(groups), strict=True):
            param.grad = draw(shape) * (first_gradient_factor if param is params[0] else 1.0)
        trial.step()
    return [(param.detach() - start).flatten() for param, start in zip(params, starts, strict=True)]


def _stand_in(optimizer: Any, groups: list[dict[str, Any]], state: dict[Tensor, Any]) -> Any:
    """An object of the optimizer's class that works on other groups. `copy.copy` would drop a subclass's attributes."""
    attributes: dict[str, Any] = {}
    for name, value in vars(optimizer).items():
        if name in ("step", "zero_grad"):  # A scheduler's or an engine's wrapper is bound to the real optimizer.
            continue
        if name == "param_groups":
            attributes[name] = groups
        elif name == "state":
            attributes[name] = state
        elif name.endswith("_hooks"):
            attributes[name] = collections.OrderedDict()
        elif isinstance(value, torch.optim.Optimizer):  # It wraps another, as Lookahead does.
            shares_state = value.state is vars(optimizer).get("state")
            attributes[name] = _stand_in(value, groups, state if shares_state else collections.defaultdict(dict))
        elif isinstance(value, Tensor):
            attributes[name] = value.detach().clone()
        elif isinstance(value, list | dict | set):
            attributes[name] = copy.copy(value)
        else:
            attributes[name] = value
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(attributes)
    return stand_in
