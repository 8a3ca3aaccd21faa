"""Copies an optimizer for a trial, with scratch tensors in the place of some parameters, and without the others.

`copy.deepcopy` would drop a subclass's attributes, and copy any model that the optimizer refers to. All else that a
step may change must be copied, or the trial would advance the real optimizer's scheduler, counter or generator.
"""

import collections
import contextlib
import copy
import functools
import logging
import random
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .inner import is_optimizer, state_tables
from .masters import client_attributes

_LEAST_RATE = 1e-3  # A warm-up may not have begun, and a tiny step would be lost in rounding.
# Helper objects that lie deeper than this are shared. An optimizer may refer to a trainer, and so to everything.
_DEEPEST_HELPER = 3
_SHARED = (type, types.ModuleType, nn.Module, logging.Logger)
_LEFT_OUT = object()


class Copier:
    """Makes one copy. `scratch` has the tensor that stands for each parameter that takes part."""

    def __init__(self, optimizer: torch.optim.Optimizer, scratch: dict[Tensor, nn.Parameter]) -> None:
        self._copies: dict[int, Any] = {}
        self._ids = {id(param): id(stand_in) for param, stand_in in scratch.items()}
        self._depth = 0
        for group in optimizer.param_groups:
            self._copies |= dict.fromkeys(map(id, group["params"]), _LEFT_OUT)
        tables = state_tables(optimizer).values()
        for param, stand_in in scratch.items():
            self._copies[id(param)] = stand_in
            vars(stand_in).update(client_attributes(param))
            for key, value in [item for table in tables for item in table.get(param, {}).items()]:
                if key != "step" and isinstance(value, Tensor) and value.shape == param.shape:
                    self._copies[id(value)] = _alike(value, stand_in)
        for group in optimizer.param_groups:
            self._copy_group(group, scratch)

    def _copy_group(self, group: dict[str, Any], scratch: Collection[Tensor]) -> None:
        options = self.copy(group)
        if "param_names" in group:
            names = zip(group["params"], group["param_names"], strict=True)
            options["param_names"] = [name for param, name in names if param in scratch]
        if is_number(options.get("lr")) and options["lr"] < _LEAST_RATE:
            options["lr"] = options["lr"] * 0 + _LEAST_RATE  # A tensor stays a tensor.

    def copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if type(value) is int:  # It may be the `id` of a parameter.
            return self._ids.get(value, value)
        if isinstance(value, Tensor):
            return value.detach().clone()
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if type(value) is functools.partial:
            return functools.partial(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        if isinstance(value, types.FunctionType):
            return self._copy_closure(value)
        if type(value) in (list, tuple, set, frozenset):
            items = type(value)(item for item in map(self.copy, value) if item is not _LEFT_OUT)
            return self._copies.setdefault(id(value), items)
        if isinstance(value, dict):
            return self._copy_dict(value)
        if is_optimizer(value):  # It may wrap others, as Lookahead does.
            return self._copy_optimizer(value)
        if _is_helper(value):
            return self._copy_helper(value) if self._depth < _DEEPEST_HELPER else value
        if _is_stateful_builtin(value):
            # A generator cannot be copied, and the error ends the trial before it is advanced.
            return self._copies.setdefault(id(value), copy.deepcopy(value))
        return value

    def _copy_dict(self, table: dict[Any, Any]) -> dict[Any, Any]:
        copied = self._copies[id(table)] = table.copy()
        copied.clear()
        for key, value in table.items():
            own_key = self._ids.get(key, key) if type(key) is int else self._copies.get(id(key), key)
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

    def _copy_helper(self, helper: Any) -> Any:
        kind: Any = type(helper)
        copied = self._copies[id(helper)] = kind.__new__(kind)
        self._depth += 1
        for name, value in getattr(helper, "__dict__", {}).items():
            vars(copied)[name] = self.copy(value)
        for slot in [member for cls in type(helper).__mro__ for member in _slots(cls)]:
            with contextlib.suppress(AttributeError):  # A slot may be empty.
                slot.__set__(copied, self.copy(slot.__get__(helper)))
        self._depth -= 1
        return copied

    def _copy_closure(self, function: types.FunctionType) -> types.FunctionType:
        if not function.__closure__:
            return function
        cells = tuple(types.CellType() for _ in function.__closure__)
        copied = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
        copied.__kwdefaults__ = function.__kwdefaults__
        vars(copied).update(vars(function))
        self._copies[id(function)] = copied
        for cell, original in zip(cells, function.__closure__, strict=True):
            with contextlib.suppress(ValueError):  # A cell may be empty.
                cell.cell_contents = self.copy(original.cell_contents)
        return copied


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def _is_helper(value: Any) -> bool:
    """Whether an object is just its attributes. The destructor of a copy would close what the original still uses."""
    kind = type(value)
    if isinstance(value, _SHARED) or hasattr(kind, "__del__"):
        return False
    is_the_cores = kind.__module__.startswith(("deepspeed._sharding", "deepspeed._comm"))
    is_plain = kind.__new__ is object.__new__ and (hasattr(value, "__dict__") or hasattr(kind, "__slots__"))
    return (is_plain and not is_the_cores) or kind is types.SimpleNamespace


def _slots(cls: type) -> list[Any]:
    if "__slots__" not in vars(cls):
        return []
    return [member for member in vars(cls).values() if isinstance(member, types.MemberDescriptorType)]


def _is_stateful_builtin(value: Any) -> bool:
    if isinstance(value, Iterator):
        return not hasattr(value, "fileno")  # A file is a log, and no step reads it.
    return isinstance(value, collections.deque | random.Random) or type(value).__module__.split(".")[0] == "numpy"


def _alike(state: Tensor, stand_in: Tensor) -> Tensor:
    """State that a constructor has made is a copy of the parameter, or one number throughout."""
    if not state.numel():
        return torch.zeros_like(stand_in)
    if state.min() < 0:
        return stand_in.detach().clone()
    return torch.full_like(stand_in, state.max().item())
