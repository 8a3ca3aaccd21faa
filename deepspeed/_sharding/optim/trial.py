"""Finds out what an optimizer's update of one element depends on, by trying it.

Copies of the optimizer take a few steps on scratch tensors: on whole ones, on their flat halves, and on whole ones of
which some have other values. A method may turn to whole matrices only above a size, or later than a trial reaches, so
one that so much as asks for a shape, or reduces a tensor, counts as needing them.
"""

import collections
import contextlib
import enum
import math
import random
import re
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..dispatch import NEEDS_NO_VALUES, name_of
from ..parameter import record_of, shape_of
from .copier import Copier, is_number
from .inner import state_tables
from .masters import client_attributes

# The size of the gradients in each step. An estimate of the step size grows only while they are steady, and a
# threshold is crossed only when they are not.
_GRADIENT_SIZES = (1.0,) * 12 + (1e-4, 1e3, 1e-2, 10.0)
# The halves must agree with the whole to within this share of the distance that the steps moved it.
_TOLERANCE = 1e-3
_SHAPE_QUESTIONS = frozenset({"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__"})


class Verdict(enum.Enum):
    """What the update of one element depends on."""

    ELEMENT = enum.auto()
    TENSOR = enum.auto()
    EVERYTHING = enum.auto()  # Other parameters, or other ranks.


class TrialFailed(Exception):
    """The trial says nothing. The message completes a sentence about the optimizer."""


class _Communicates(BaseException):
    """Ends a trial ahead of a collective. The optimizer's own handlers must not catch it."""


class _UsesTheModel(BaseException):
    """Ends a trial before it can change a real parameter."""


class _Observer(TorchFunctionMode):
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        self.saw_whole_tensor = False
        self._real = {id(param) for group in optimizer.param_groups for param in group["params"]}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            raise _Communicates
        if name_of(func) not in NEEDS_NO_VALUES and any(map(self._is_real, tree_leaves((args, kwargs)))):
            raise _UsesTheModel
        result = func(*args, **(kwargs or {}))
        if not self.saw_whole_tensor and _largest(args) > 1:
            self.saw_whole_tensor = concerns_whole_tensor(func, args, result)
        return result

    def _is_real(self, value: Any) -> bool:
        return id(value) in self._real or (isinstance(value, Tensor) and record_of(value) is not None)


def concerns_whole_tensor(func: Any, args: Any, result: Any) -> bool:
    """Whether a call asked for a shape, or reduced a tensor."""
    return name_of(func) in _SHAPE_QUESTIONS or 0 < _largest(result) < _largest(args)


def _largest(values: Any) -> int:
    return max((leaf.numel() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)), default=0)


class _Outcome(NamedTuple):
    moves: list[Tensor]  # How far each scratch parameter has moved, flattened.
    options: list[float]  # The numbers in the groups, where some methods keep their totals.


def try_splitting(
    optimizer: torch.optim.Optimizer,
    device: torch.device,
    among: Collection[Tensor] | None = None,
    may_communicate: bool = False,
) -> Verdict:
    """The optimizer, its parameters and the random states are left as they were.

    among: the parameters to try, if not all.
    may_communicate: a collective of the optimizer's own is no verdict, and only ends the trial.
    """
    examples = _examples(optimizer, among)
    try:
        with _keeping_random_states(), uncompiled():
            return _verdict(optimizer, examples, device)
    except _Communicates:
        if may_communicate:
            raise TrialFailed("began a collective") from None
        return Verdict.EVERYTHING
    except _UsesTheModel:
        raise TrialFailed("used the model's own parameters, and not only those in its groups") from None


def _verdict(optimizer: torch.optim.Optimizer, examples: list[Tensor], device: torch.device) -> Verdict:
    observer = _Observer(optimizer)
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
    return Verdict.TENSOR


def skips_missing_gradients(optimizer: torch.optim.Optimizer, device: torch.device) -> bool:
    """Whether an optimizer that has passed a trial can step while some of its tensors are empty, with no gradient."""
    examples = _examples(optimizer, None)
    try:
        with _keeping_random_states(), uncompiled():
            for parity in (0, 1):
                _run(optimizer, examples, device, absent=range(parity, len(examples), 2))
    except (TrialFailed, _Communicates):
        return False
    return True


def uncompiled() -> contextlib.AbstractContextManager:
    """Inside, compiled functions run as written, since the compiler cannot trace an observer of their calls."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


@contextlib.contextmanager
def _keeping_random_states() -> Iterator[None]:
    """Each run forks torch's state itself, so that draws from it repeat. Draws from these two do not."""
    numpy = sys.modules.get("numpy.random")
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy:
            stack.callback(numpy.set_state, numpy.get_state())
        yield


def _halves_agree(
    optimizer: torch.optim.Optimizer, examples: list[Tensor], device: torch.device, whole: _Outcome
) -> bool:
    try:
        halves = [_run(optimizer, examples, device, half=half).moves for half in (0, 1)]
    except TrialFailed:
        return False
    pairs = zip(whole.moves, map(torch.cat, zip(*halves, strict=True)), strict=True)
    return all((found - expected).norm() <= _TOLERANCE * expected.norm() for expected, found in pairs)


def _examples(optimizer: torch.optim.Optimizer, among: Collection[Tensor] | None) -> list[Tensor]:
    """The parameters that get a scratch copy: in every group, two of each kind.

    A kind is all else that an optimizer can be seen to choose its rule by: the number of dimensions, the name apart
    from its numbers, and the marks on the parameter or in its state.
    """
    tables = state_tables(optimizer).values()
    kinds: dict[str, list[Tensor]] = collections.defaultdict(list)
    for number, group in enumerate(optimizer.param_groups):
        names: Sequence[str] = group.get("param_names") or [""] * len(group["params"])
        for param, name in zip(group["params"], names, strict=False):
            if among is None or param in among:
                marks = [client_attributes(param), *(table.get(param, {}) for table in tables)]
                choices = [(key, _choice(value)) for each in marks for key, value in each.items()]
                kinds[repr([number, len(shape_of(param)), _choice(name), choices])].append(param)
    return list(dict.fromkeys(param for alike in kinds.values() for param in alike[:2]))


def _choice(value: Any) -> Any:
    """What of a mark may choose a rule. Every layer may have a number of its own."""
    if isinstance(value, str):
        return re.sub(r"\d+", "", value)
    return bool(value) if isinstance(value, int | float | None) else type(value).__name__


def _run(
    optimizer: torch.optim.Optimizer,
    examples: list[Tensor],
    device: torch.device,
    half: int | None = None,
    disturbed: Collection[int] = (),
    absent: Collection[int] = (),
    observer: _Observer | None = None,
) -> _Outcome:
    generator = torch.Generator().manual_seed(0)

    def draw(index: int) -> Tensor:
        dimensions = max(len(shape_of(examples[index])), 1)
        shape = (8, 6, 2, 3, *[1] * dimensions)[:dimensions]
        if index in absent:  # This is what a rank has of a parameter that another rank keeps.
            return torch.zeros((0,) * dimensions, dtype=torch.float32, device=device)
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
            stand_in = Copier(optimizer, dict(zip(examples, params, strict=True))).copy(optimizer)
            if callable(getattr(stand_in, "train", None)):  # Schedule-free optimizers refuse to step without it.
                stand_in.train()
            for size in _GRADIENT_SIZES:
                for index, param in enumerate(params):
                    param.grad = None if index in absent else size * (slopes[index] + 0.3 * draw(index))
                with observer or contextlib.nullcontext():
                    stand_in.step()
        except Exception as error:  # An optimizer may need anything at all, such as the model.
            raise TrialFailed(f"raised {type(error).__name__}: {error}") from error
    options = [value for group in stand_in.param_groups for value in group.values() if is_number(value)]
    moves = [(param.detach() - start).flatten() for param, start in zip(params, starts, strict=True)]
    return _Outcome(moves, list(map(float, options)))
