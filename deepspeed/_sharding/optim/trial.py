"""Finds out what an optimizer's update of one element depends on, by trying it.

Copies of the optimizer take a few steps on scratch tensors: on whole ones, on their flat halves, and on whole ones of
which some have other values. A method may turn to whole matrices only above a size, or later than a trial reaches, so
one that so much as asks for a shape, or reduces a tensor, counts as needing them.
"""

import collections
import contextlib
import enum
import math
import types
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..dispatch import name_of
from ..parameter import shape_of
from .masters import client_attributes

# The size of the gradients in each step. An estimate of the step size grows only while they are steady, and a
# threshold is crossed only when they are not.
_GRADIENT_SIZES = (1.0,) * 12 + (1e-4, 1e3, 1e-2, 10.0)
# The halves must agree with the whole to within this share of the distance that the steps moved it.
_TOLERANCE = 1e-3
_LEAST_RATE = 1e-3  # A warm-up may not have begun, and a tiny step would be lost in rounding.
_SHAPE_QUESTIONS = frozenset({"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__"})
_LEFT_OUT = object()


class Verdict(enum.Enum):
    """What the update of one element depends on."""

    ELEMENT = enum.auto()
    TENSOR = enum.auto()
    EVERYTHING = enum.auto()  # Other parameters, or other ranks.


class TrialFailed(Exception):
    """The trial says nothing. The message completes a sentence about the optimizer."""


class _Communicates(BaseException):
    """Ends a trial ahead of a collective. The optimizer's own handlers must not catch it."""


class _Observer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.saw_whole_tensor = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            raise _Communicates
        result = func(*args, **(kwargs or {}))
        if not self.saw_whole_tensor and (given := _largest(args)) > 1:
            self.saw_whole_tensor = name_of(func) in _SHAPE_QUESTIONS or 0 < _largest(result) < given
        return result


def _largest(values: Any) -> int:
    return max((leaf.numel() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)), default=0)


class _Outcome(NamedTuple):
    moves: list[Tensor]  # How far each scratch parameter has moved, flattened.
    options: list[float]  # The numbers in the groups, where some methods keep their totals.


def try_splitting(optimizer: torch.optim.Optimizer, device: torch.device) -> Verdict:
    """The optimizer, its parameters and torch's random state are left as they were."""
    examples = _examples(optimizer)
    observer = _Observer()
    try:
        whole = _run(optimizer, examples, device, observer=observer)
        joined = torch.cat(whole.moves)
        if not joined.isfinite().all() or not joined.any():
            raise TrialFailed("did not move them by a finite amount")
        if not observer.saw_whole_tensor and _halves_agree(optimizer, examples, device, whole):
            return Verdict.ELEMENT
        if not torch.equal(joined, torch.cat(_run(optimizer, examples, device).moves)):
            raise TrialFailed("gave two results for the same input")
        for parity in (0, 1):
            other = _run(optimizer, examples, device, disturbed=range(parity, len(examples), 2))
            undisturbed = range(1 - parity, len(examples), 2)
            moved_alike = all(torch.equal(whole.moves[index], other.moves[index]) for index in undisturbed)
            if not moved_alike or other.options != whole.options:
                return Verdict.EVERYTHING
    except _Communicates:
        return Verdict.EVERYTHING
    return Verdict.TENSOR


def _halves_agree(
    optimizer: torch.optim.Optimizer, examples: list[Tensor], device: torch.device, whole: _Outcome
) -> bool:
    try:
        halves = [_run(optimizer, examples, device, half=half).moves for half in (0, 1)]
    except TrialFailed:
        return False
    pairs = zip(whole.moves, map(torch.cat, zip(*halves, strict=True)), strict=True)
    return all((found - expected).norm() <= _TOLERANCE * expected.norm() for expected, found in pairs)


def _examples(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """The parameters that get a scratch copy: two for each kind of group and each number of dimensions."""
    kinds: dict[tuple[str, int], list[Tensor]] = collections.defaultdict(list)
    for group in optimizer.param_groups:
        switches = {key: value for key, value in group.items() if isinstance(value, int | float | None)}
        kind = repr([list(group), [bool(value) for value in switches.values()]])
        for param in group["params"]:
            kinds[kind, len(shape_of(param))].append(param)
    return [param for alike in kinds.values() for param in alike[:2]]


def _run(
    optimizer: torch.optim.Optimizer,
    examples: list[Tensor],
    device: torch.device,
    half: int | None = None,
    disturbed: Collection[int] = (),
    observer: _Observer | None = None,
) -> _Outcome:
    generator = torch.Generator().manual_seed(0)

    def draw(index: int) -> Tensor:
        dimensions = max(len(shape_of(examples[index])), 1)
        shape = (8, 6, 2, 3, *[1] * dimensions)[:dimensions]
        values = torch.randn(math.prod(shape), generator=generator, device="cpu", dtype=torch.float32)
        # The elements grow in size, so that the halves differ in any norm or mean.
        values *= torch.linspace(0.1, 1, len(values), device="cpu")
        if index in disturbed:
            values = 5 * values.flip(0)
        return (values.view(shape) if half is None else values.chunk(2)[half]).to(device, copy=True)

    forked = torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
    with forked, warnings.catch_warnings(), torch.inference_mode(False):
        warnings.simplefilter("ignore")
        params = [nn.Parameter(draw(index)) for index in range(len(examples))]
        starts = [param.detach().clone() for param in params]
        slopes = [draw(index) for index in range(len(examples))]
        try:
            stand_in = _Copier(optimizer, dict(zip(examples, params, strict=True))).copy(optimizer)
            if callable(getattr(stand_in, "train", None)):  # Schedule-free optimizers refuse to step without it.
                stand_in.train()
            for size in _GRADIENT_SIZES:
                for index, param in enumerate(params):
                    param.grad = size * (slopes[index] + 0.3 * draw(index))
                with observer or contextlib.nullcontext():
                    stand_in.step()
        except Exception as error:  # An optimizer may need anything at all, such as the model.
            raise TrialFailed(f"raised {type(error).__name__}: {error}") from error
    options = [value for group in stand_in.param_groups for value in group.values() if _is_number(value)]
    moves = [(param.detach() - start).flatten() for param, start in zip(params, starts, strict=True)]
    return _Outcome(moves, list(map(float, options)))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


class _Copier:
    """Copies an optimizer, with scratch tensors in the place of some parameters, and without the other parameters.

    `copy.deepcopy` would drop a subclass's attributes, and copy any model that the optimizer refers to.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, scratch: dict[Tensor, nn.Parameter]) -> None:
        self._copies: dict[int, Any] = {}
        for group in optimizer.param_groups:
            self._copies |= dict.fromkeys(map(id, group["params"]), _LEFT_OUT)
        for param, stand_in in scratch.items():
            self._copies[id(param)] = stand_in
            vars(stand_in).update(client_attributes(param))
            for key, value in optimizer.state.get(param, {}).items():
                if key != "step" and isinstance(value, Tensor) and value.shape == param.shape:
                    self._copies[id(value)] = _alike(value, stand_in)
        for group in optimizer.param_groups:
            if any(param in scratch for param in group["params"]):
                self._copy_group(group, scratch)
            else:
                self._copies[id(group)] = _LEFT_OUT

    def _copy_group(self, group: dict[str, Any], scratch: Collection[Tensor]) -> None:
        options = self.copy(group)
        if "param_names" in group:
            names = zip(group["params"], group["param_names"], strict=True)
            options["param_names"] = [name for param, name in names if param in scratch]
        if _is_number(options.get("lr")) and options["lr"] < _LEAST_RATE:
            options["lr"] = options["lr"] * 0 + _LEAST_RATE  # A tensor stays a tensor.

    def copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, Tensor):
            return value.detach().clone()
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if type(value) in (list, tuple, set):
            items = type(value)(item for item in map(self.copy, value) if item is not _LEFT_OUT)
            return self._copies.setdefault(id(value), items)
        if isinstance(value, dict):
            return self._copy_dict(value)
        if hasattr(value, "param_groups") and hasattr(value, "step"):  # It may wrap others, as Lookahead does.
            return self._copy_optimizer(value)
        return value

    def _copy_dict(self, table: dict[Any, Any]) -> dict[Any, Any]:
        copied = self._copies[id(table)] = table.copy()
        copied.clear()
        for key, value in table.items():
            own_key = self._copies.get(id(key), key)
            if own_key is not _LEFT_OUT and (own_value := self.copy(value)) is not _LEFT_OUT:
                copied[own_key] = own_value
        return copied

    def _copy_optimizer(self, optimizer: Any) -> Any:
        copied = self._copies[id(optimizer)] = object.__new__(type(optimizer))
        for name, value in vars(optimizer).items():
            if name.endswith("_hooks"):
                vars(copied)[name] = collections.OrderedDict()
            # A scheduler's or an engine's wrapper around a method is bound to the real optimizer.
            elif not isinstance(getattr(type(optimizer), name, None), types.FunctionType):
                vars(copied)[name] = self.copy(value)
        return copied


def _alike(state: Tensor, stand_in: Tensor) -> Tensor:
    """State that a constructor has made is a copy of the parameter, or one number throughout."""
    if not state.numel():
        return torch.zeros_like(stand_in)
    if state.min() < 0:
        return stand_in.detach().clone()
    return torch.full_like(stand_in, state.max().item())
