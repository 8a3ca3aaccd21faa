"""Calls that a program makes on its own module or optimizer, past the engine. Neither can see reduced gradients."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from deepspeed._utils.logging import warn_once

if TYPE_CHECKING:
    from .update import Updater


class _ZeroGrad:
    """Shadows the `zero_grad` method of one object. In a copy of the object it is that method again."""

    def __init__(self, target: nn.Module | torch.optim.Optimizer, updater: "Updater") -> None:
        self.target, self.updater = target, updater

    def __call__(self, set_to_none: bool = True) -> None:
        self.updater.zero_grad()

    def __reduce__(self) -> Any:
        return functools.partial, (type(self.target).zero_grad, self.target)


class StepWarning:
    def __init__(self, updater: "Updater") -> None:
        self._updater = updater

    def __call__(self, *_: Any) -> None:
        if self._updater.model.reducer.unread:
            warn_once("step() on the optimizer that was passed to initialize() does nothing; call engine.step()")


class Intercepts:
    def __init__(self, updater: "Updater") -> None:
        self._updater = updater
        self._targets = (updater.model.module, updater.optimizer)
        for target in self._targets:
            vars(target)["zero_grad"] = _ZeroGrad(target, updater)
        hookable = hasattr(updater.optimizer, "_optimizer_step_pre_hooks")
        self._hook = updater.optimizer.register_step_pre_hook(StepWarning(updater)) if hookable else None

    def remove(self) -> None:
        for target in self._targets:
            if updater_of(target) is self._updater:
                del vars(target)["zero_grad"]
        if self._hook:
            self._hook.remove()


def updater_of(target: object) -> "Updater | None":
    shadow = vars(target).get("zero_grad")
    return shadow.updater if isinstance(shadow, _ZeroGrad) else None
