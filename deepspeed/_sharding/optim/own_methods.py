"""Carries the edits that an optimizer makes outside `step()` to the model.

A schedule-free optimizer's `eval()`, or the swap of an average, writes to what it takes for the parameters. Those are
masters. So each method that its class adds to torch's is shadowed, and a call that writes to a master is collective:

    first read of a master     it adopts the program's edits of the weights
    first write                a barrier, since other ranks may still be reading this one's shards
    end of the call            the masters are copied to the weights, and published
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from deepspeed._utils.torch_internals import TorchDispatchMode, written_arguments

from .group_edits import plain_classes
from .masters import MasterViews

# A rank whose masters are empty, or have no state, has nothing to write. All ranks call these, so they vote on it.
_ALWAYS_COLLECTIVE = ("train", "eval")


class Owner(Protocol):
    """The `Updater`."""

    optimizer: torch.optim.Optimizer

    def substitutes(self) -> list[Tensor]: ...

    def follow_edits(self) -> None: ...

    def adopt_edits(self) -> None: ...

    def begin_edit(self, place: str, writes: bool) -> bool: ...

    def end_edit(self) -> None: ...


class OwnMethods:
    """The shadows on one optimizer. `before` runs ahead of each call."""

    def __init__(self, owner: Owner, before: Callable[[], None]) -> None:
        self._owner = owner
        self._before = before
        self._is_lifted = False
        optimizer = owner.optimizer
        self._shadows = {
            name: _Shadow(self, name, getattr(optimizer, name))
            for cls in type(optimizer).__mro__
            if not cls.__module__.startswith(("torch.optim.", "deepspeed.ops."))
            for name, value in vars(cls).items()
            if isinstance(value, types.FunctionType)
            and not (hasattr(torch.optim.Optimizer, name) or name.startswith("__") or name in vars(optimizer))
        }
        vars(optimizer).update(self._shadows)

    def remove(self) -> None:
        for name in self._shadows:
            vars(self._owner.optimizer).pop(name, None)
        self._shadows = {}

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Inside a step, or a call that is being watched, the optimizer calls its own methods directly."""
        attributes = vars(self._owner.optimizer)
        lifted = {
            name: attributes.pop(name) for name, shadow in self._shadows.items() if attributes.get(name) is shadow
        }
        was_lifted = self._is_lifted
        self._is_lifted = True
        try:
            yield
        finally:
            self._is_lifted = was_lifted
            attributes.update(lifted)

    def call(self, name: str, method: Callable[[], Any]) -> Any:
        if self._is_lifted or not self._shadows:  # The program has kept the shadow, or wrapped it.
            return method()
        self._before()
        self._owner.follow_edits()
        masters = self._owner.substitutes()
        with plain_classes(masters):
            result = self._watched(name, method, MasterViews(masters))
        return _Block(self, name, result) if isinstance(result, contextlib.ContextDecorator) else result

    def _watched(self, name: str, method: Callable[[], Any], views: MasterViews) -> Any:
        watch = _Watch(self._owner, views, f"{type(self._owner.optimizer).__name__}.{name}()")
        try:
            with self.lifted(), watch:
                return method()
        finally:
            replaced = views.close()
            if not watch.is_editing and (replaced or name in _ALWAYS_COLLECTIVE):
                watch.begin(writes=bool(replaced))
            if watch.is_editing:
                for master, values in replaced.items():
                    master.data.copy_(values)
                self._owner.end_edit()


class _Shadow:
    """In a copy of the optimizer it is the method again."""

    def __init__(self, methods: OwnMethods, name: str, method: Any) -> None:
        functools.update_wrapper(self, method)
        self._methods = methods
        self._name = name
        self._method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._methods.call(self._name, functools.partial(self._method, *args, **kwargs))

    def __reduce__(self) -> Any:
        return functools.partial, (getattr(type(self._method.__self__), self._name), self._method.__self__)


class _Block(contextlib.ContextDecorator):
    """What a method under `contextlib.contextmanager` returns. Its code runs on entry and on exit."""

    def __init__(self, methods: OwnMethods, name: str, manager: Any) -> None:
        self._methods = methods
        self._name = name
        self._manager = manager

    def __enter__(self) -> Any:
        return self._methods.call(self._name, self._manager.__enter__)

    def __exit__(self, *error: Any) -> Any:
        return self._methods.call(self._name, functools.partial(self._manager.__exit__, *error))


class _Watch(TorchDispatchMode):
    """Sees every operator, so it notices a write through `.data` too, which no version counter does."""

    def __init__(self, owner: Owner, views: MasterViews, place: str) -> None:
        super().__init__()
        self._owner = owner
        self._views = views
        self._place = place
        self._has_read = False
        self.is_editing = False

    def begin(self, writes: bool) -> None:
        self.is_editing = self._owner.begin_edit(self._place, writes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_editing and any(map(self._views.contains, tree_leaves((args, kwargs)))):
            if any(map(self._views.contains, tree_leaves(written_arguments(func, args, kwargs)))):
                self.begin(writes=True)
            elif not self._has_read:
                self._has_read = True
                self._owner.adopt_edits()
        return func(*args, **kwargs)
