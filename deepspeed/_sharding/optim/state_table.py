"""An optimizer's `state` that also answers to the model's own parameters, although its keys are masters."""

import collections
import weakref
from typing import Any, Protocol

import torch
from torch import Tensor

from deepspeed._utils.logging import warn_once

from ..parameter import ShardedParameter, record_of

_ABSENT = object()


class Owner(Protocol):
    """The `Updater`."""

    optimizer: torch.optim.Optimizer

    @property
    def optimized(self) -> dict[ShardedParameter, Tensor]: ...


class StateTable(collections.defaultdict):
    """Dropping a parameter's state works everywhere. Reading it works where every rank has all of it.

    A lookup that finds its master runs no Python.
    """

    def __init__(self, owner: Owner, entries: dict[Any, Any]) -> None:
        super().__init__(dict, entries)
        self.owner = weakref.ref(owner)

    def _key(self, key: Any, drops: bool = False) -> Any:
        if super().__contains__(key) or not (record := record_of(key)) or not (owner := self.owner()):
            return key
        master = owner.optimized.get(record, key)
        if drops or master is key or record.buffer.replicated:
            return master
        warn_once(
            "`optimizer.state` has no entry for the model's own parameters, since ZeRO has divided their state. Use "
            "safe_get_full_optimizer_state() and safe_set_full_optimizer_state() of deepspeed.utils; to reset a "
            "parameter's state, `optimizer.state.pop(param, None)`"
        )
        return _ABSENT

    def __missing__(self, key: Any) -> Any:
        own = self._key(key)
        return {} if own is _ABSENT else super().setdefault(own, {})

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(self._key(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(self._key(key), default)

    def __setitem__(self, key: Any, value: Any) -> None:
        own = self._key(key, drops=isinstance(value, dict) and not value)
        if own is not _ABSENT:
            super().__setitem__(own, value)

    def pop(self, key: Any, *default: Any) -> Any:
        own = self._key(key, drops=True)
        # A rank that owns none of the parameter has no state for it, and must not be the only one to raise.
        return super().pop(own, *(default if default or own is key else [{}]))

    def __delitem__(self, key: Any) -> None:
        self.pop(key)

    def copy(self) -> Any:
        return collections.defaultdict(dict, self)

    __copy__ = copy

    def __reduce__(self) -> Any:
        return collections.defaultdict, (dict,), None, None, iter(self.items())


def install_state_table(owner: Owner) -> None:
    """Call this often, since torch's `load_state_dict` replaces the table. One of another class is left alone."""
    attributes = vars(owner.optimizer)
    plain = attributes.get("state")
    if isinstance(plain, StateTable):
        plain.owner = weakref.ref(owner)  # An earlier engine may have had the optimizer.
    elif type(plain) is collections.defaultdict and plain.default_factory is dict:
        table = StateTable(owner, plain)
        attributes.update({name: table for name, value in attributes.items() if value is plain})
