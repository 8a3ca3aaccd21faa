"""Calls that a program makes on its own module or optimizer, past the engine. Neither can see reduced gradients."""

import functools
from typing import Any, Protocol

import torch
from torch import nn

from deepspeed._utils.logging import warn_once

from ..reducer import Reducer


class Owner(Protocol):
    def zero_grad(self) -> None: ...

    def forget_failure(self) -> None: ...


class StepWarning:
    """A hook on the optimizer, for a program that steps it where it should step the engine."""

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer

    def __call__(self, *_: Any) -> None:
        if self._reducer.unread:
            warn_once("step() on the optimizer that was passed to initialize() does nothing; call engine.step()")


class Intercepts:
    def __init__(
        self, owner: Owner, module: nn.Module, optimizer: torch.optim.Optimizer, reducer: Reducer, takes_over: bool
    ) -> None:
        self.owner = owner
        self.takes_over = takes_over
        self._targets = (module, optimizer)
        for target in self._targets:
            vars(target)["zero_grad"] = _ZeroGrad(target, self)
        self._hook = None
        if takes_over and hasattr(optimizer, "_optimizer_step_pre_hooks"):
            self._hook = optimizer.register_step_pre_hook(StepWarning(reducer))

    def remove(self) -> None:
        for target in self._targets:
            if intercepts_of(target) is self:
                del vars(target)["zero_grad"]
        if self._hook:
            self._hook.remove()


class _ZeroGrad:
    """Shadows the `zero_grad` method of one object. In a copy of the object it is that method again."""

    def __init__(self, target: nn.Module | torch.optim.Optimizer, intercepts: Intercepts) -> None:
        self.target = target
        self.intercepts = intercepts

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if self.intercepts.takes_over:
            self.intercepts.owner.zero_grad()
        else:
            self.intercepts.owner.forget_failure()
            type(self.target).zero_grad(self.target, *args, **kwargs)  # type: ignore[arg-type]

    def __reduce__(self) -> Any:
        return functools.partial, (type(self.target).zero_grad, self.target)


def intercepts_of(target: object) -> Intercepts | None:
    shadow = vars(target).get("zero_grad")
    return shadow.intercepts if isinstance(shadow, _ZeroGrad) else None
