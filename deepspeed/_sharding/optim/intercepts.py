"""Calls that a program makes on its own module or optimizer, past the engine. Neither can see reduced gradients."""

import enum
import functools
from typing import Any, Protocol

import torch
from torch import nn

from deepspeed._utils.logging import warn_once
from deepspeed._utils.torch_internals import step_hooks


class Owner(Protocol):
    def zero_grad(self, beyond_optimizer: bool = False) -> None: ...

    def forget_failure(self) -> None: ...


class Call(enum.Enum):
    """What the optimizer's groups hold in a call that the engine makes."""

    EVERYTHING = enum.auto()
    RANGES = enum.auto()  # This rank's of all parameters. Every rank makes one such call in a step.
    KEPT = enum.auto()  # The whole parameters that this rank keeps.
    PIECES = enum.auto()  # Some of this rank's ranges, or parts of them.


class Unread(Protocol):
    unread: bool  # A backward has run, and no update has taken its gradients.


class StepWarning:
    """A hook on the optimizer, for a program that steps it where it should step the engine."""

    def __init__(self, reducer: Unread) -> None:
        self._reducer = reducer

    def __call__(self, *_: Any) -> None:
        if self._reducer.unread:
            warn_once("step() on the optimizer that was passed to initialize() does nothing; call engine.step()")


def programs_hooks(optimizer: torch.optim.Optimizer) -> list[Any]:
    """The hooks around the optimizer's step that are not the engine's own."""
    return [hook for hook in step_hooks(optimizer) if not isinstance(hook, StepWarning)]


class Intercepts:
    def __init__(
        self, owner: Owner, module: nn.Module, optimizer: torch.optim.Optimizer, reducer: Unread, takes_over: bool
    ) -> None:
        self.owner = owner
        self.takes_over = takes_over
        self.is_removed = False
        self._targets = (module, optimizer)
        for target in self._targets:
            vars(target)["zero_grad"] = _ZeroGrad(target, self)
        self._hook = None
        if takes_over and hasattr(optimizer, "_optimizer_step_pre_hooks"):
            self._hook = optimizer.register_step_pre_hook(StepWarning(reducer))

    def remove(self) -> None:
        self.is_removed = True
        for target in self._targets:
            shadow = vars(target).get("zero_grad")
            if isinstance(shadow, _ZeroGrad) and not shadow.live():
                del vars(target)["zero_grad"]
        if self._hook:
            self._hook.remove()


class _ZeroGrad:
    """Shadows the `zero_grad` method of one object. In a copy of the object it is that method again."""

    def __init__(self, target: nn.Module | torch.optim.Optimizer, intercepts: Intercepts) -> None:
        self.target = target
        earlier = vars(target).get("zero_grad")
        # Several engines may train parts of one module.
        self._all: list[Intercepts] = [*(earlier.live() if isinstance(earlier, _ZeroGrad) else ()), intercepts]

    def live(self) -> list[Intercepts]:
        self._all = [each for each in self._all if not each.is_removed]
        return self._all

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        for intercepts in self.live():
            if intercepts.takes_over:
                intercepts.owner.zero_grad(beyond_optimizer=isinstance(self.target, nn.Module))
            else:
                intercepts.owner.forget_failure()
                type(self.target).zero_grad(self.target, *args, **kwargs)  # type: ignore[arg-type]

    def __reduce__(self) -> Any:
        return functools.partial, (type(self.target).zero_grad, self.target)


def intercepts_of(target: object) -> Intercepts | None:
    shadow = vars(target).get("zero_grad")
    return shadow.live()[-1] if isinstance(shadow, _ZeroGrad) else None
