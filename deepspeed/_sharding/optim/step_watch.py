"""Watches the program's own code in a step, for what no trial can find out.

A hook, or a `step` that was replaced on the instance, belongs to the real optimizer and the real model, so a trial
cannot run it. The first step in which such code runs is watched instead, as is the first of an unknown class:

    it asks for the shape of a flat range, or reduces one     a warning
    it uses one of the model's own parameters                 a warning, or an error if it looks at no other gradient
"""

import contextlib
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed._utils.logging import warn_once
from deepspeed._utils.torch_internals import step_is_torchs_own

from ..dispatch import NEEDS_NO_VALUES, name_of
from ..parameter import ShardedParameter, record_of
from .intercepts import programs_hooks
from .masters import is_known, steps_in_one_pass
from .shardable import ZeRORuntimeException
from .trial import concerns_whole_tensor, uncompiled


class StepWatch:
    """Decides which steps of one optimizer are watched. Call `begin` before each step, and `end` if it succeeds."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._watched: list[Any] = []
        self._new: list[Any] = []
        self.takes_empty_gradients = True  # Nothing has shown that the program's code fails on them.

    def begin(self) -> None:
        optimizer = self._optimizer
        code = programs_hooks(optimizer)
        if "step" in vars(optimizer) and not step_is_torchs_own(optimizer):
            code.append(vars(optimizer)["step"])
        if not is_known(optimizer):
            code.append(type(optimizer))
        self._new = code if any([each not in self._watched for each in code]) else []

    def end(self) -> None:
        self._watched = self._new or self._watched

    @contextlib.contextmanager
    def watching(
        self, optimized: Mapping[ShardedParameter, Tensor], has_ranges: bool, model_is_ready: bool = False
    ) -> Iterator[None]:
        """model_is_ready: the update has reached the model's parameters, so they may be used."""
        if not self._new or all(master is record.param for record, master in optimized.items()):
            yield
            return
        mode = _Mode(self._optimizer, {} if model_is_ready else optimized, has_ranges)
        with uncompiled(), mode:
            yield
        self.takes_empty_gradients &= not mode.has_failed_on_empty
        mode.report()


class _Mode(TorchFunctionMode):
    def __init__(
        self, optimizer: torch.optim.Optimizer, optimized: Mapping[ShardedParameter, Tensor], has_ranges: bool
    ) -> None:
        super().__init__()
        self._optimizer = optimizer
        self._optimized = optimized
        self._has_ranges = has_ranges
        self._hides_gradients = steps_in_one_pass(optimizer)
        self._ranges = WeakIdKeyDictionary()  # The tensors in the groups, and all that was computed from them.
        self._groups: object = None
        self._findings: dict[str, None] = {}
        self._reader_of_models_gradient = ""
        self._has_read_own_gradient = False
        self.has_failed_on_empty = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = func(*args, **(kwargs or {}))
        except (RuntimeError, IndexError):
            if not (args and isinstance(args[0], Tensor) and args[0] in self._ranges and not args[0].numel()):
                raise
            # A hook that logs `p.grad.max()` must find None from now on, where this rank owns none of `p`.
            self.has_failed_on_empty = True
            result = func(args[0].new_zeros(1), *args[1:], **(kwargs or {}))
        frame = _caller(sys._getframe(1))
        module = frame.f_globals.get("__name__", "")
        reads_grad = name_of(func) == "__get__" and getattr(func.__self__, "__name__", "") == "grad"
        if reads_grad and not module.startswith("deepspeed._sharding") and not self._is_models(args[0]):
            self._has_read_own_gradient = True
        if not module.startswith(("torch.", "deepspeed.")):
            self._note(f"{frame.f_code.co_name}() in {frame.f_code.co_filename}", func, args, result, reads_grad)
        return result

    def _is_models(self, value: Any) -> bool:
        record = record_of(value) if isinstance(value, Tensor) else None
        return record is not None and self._optimized.get(record, record.param) is not record.param

    def _note(self, caller: str, func: Any, args: Any, result: Any, reads_grad: bool) -> None:
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        if any(map(self._is_models, tensors)) and (reads_grad or name_of(func) not in NEEDS_NO_VALUES):
            if reads_grad:
                self._reader_of_models_gradient = caller
            self._findings[
                f"{caller} uses the model's own parameters during the optimizer's step, which works on copies of "
                "them. They have no `.grad` and may lack this update, and an edit of them may be lost. Use the "
                "tensors in `optimizer.param_groups`, or do this after engine.step()"
            ] = None
        if self._groups is not self._optimizer.param_groups:  # A step in sub-groups shows other ones each time.
            self._groups = self._optimizer.param_groups
            self._ranges.update({param: None for group in self._optimizer.param_groups for param in group["params"]})
        if not any(tensor in self._ranges for tensor in tensors):
            return
        if reads_grad and self._hides_gradients:
            self._findings[
                f"{caller} reads `.grad` during a step that takes its gradients as arguments, and finds None. "
                "Do this in a hook from optimizer.register_step_pre_hook()"
            ] = None
        if self._has_ranges and concerns_whole_tensor(func, args, result):
            self._findings[
                f"{caller} asks for a shape or reduces a tensor during the optimizer's step, where ZeRO gives each "
                "rank flat ranges of the parameters, so it does not get what it would get in one process. Move that "
                "code into step() of a subclass of the optimizer, which is then given whole tensors"
            ] = None
        self._ranges.update({leaf: None for leaf in tree_leaves(result) if isinstance(leaf, Tensor)})

    def report(self) -> None:
        if self._reader_of_models_gradient and not self._has_read_own_gradient and not is_known(self._optimizer):
            raise ZeRORuntimeException(
                f"{type(self._optimizer).__name__} looks for gradients on the model's own parameters, in "
                f"{self._reader_of_models_gradient}, so it would train nothing. Under ZeRO and in 16 bits they are on "
                "the copies in its `param_groups`: let it loop over those"
            )
        for finding in self._findings:
            warn_once(finding)


def _caller(frame: types.FrameType) -> types.FrameType:
    """The nearest frame that is not one of torch's wrappers around an operation."""
    while frame.f_back is not None:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("torch.") or module.startswith("torch.optim."):
            break
        frame = frame.f_back
    return frame
