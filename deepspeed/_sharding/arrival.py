"""Lets the gather that follows an update at stages 1 and 2 overlap with the next forward.

The update leaves the gathers in flight, and each is waited for at the first use of one of its parameters. Two guards
notice a use. The parameter has a class that sees every operation of torch on it. Its module has a table of parameters
that sees `self.weight` and `parameters()`, which is how an extension that bypasses torch gets the weight. Where the
program could reach the memory past both guards, the gather is waited for at once.
"""

import functools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from deepspeed._comm.streams import Pending
from deepspeed._utils.torch_internals import before_compiling, has_compiled, plain_tensor_ops

from . import torch_patches
from .buffer import FlatBuffer
from .dispatch import NEEDS_NO_VALUES, name_of
from .ledger import Ledger
from .parameter import ShardedParameter, State, Variant, behaviour_in, record_of, variant_class
from .references import remembered_ids

_ledgers: "weakref.WeakSet[Ledger]" = weakref.WeakSet()


@behaviour_in(State.ARRIVING)
class _Arriving(Variant):
    __slots__ = ()

    def __deepcopy__(self, memo: dict) -> Any:
        _wait_for([self])
        return self.__deepcopy__(memo)

    def as_subclass(self, cls: type) -> Any:
        _wait_for([self])
        return self.as_subclass(cls)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        if name in NEEDS_NO_VALUES and name != "new_tensor":
            with plain_tensor_ops():
                return func(*args, **kwargs)
        if not _wait_for(tree_leaves((args, kwargs))):  # It is inside a container that torch looks into, and we do not.
            _wait_for_everything()
        return func(*args, **kwargs)


class _GuardedTable(dict):
    """Takes the place of a module's `_parameters` until one of them is looked up."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module._parameters)
        self._module = module
        self._original = module._parameters
        vars(module)["_parameters"] = self

    def __getitem__(self, name: str) -> Any:
        return self._waited()[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self._waited().get(name, default)

    def items(self) -> Any:
        return super().items() if _Counter.running else self._waited().items()

    def values(self) -> Any:
        return self._waited().values()

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())

    def _waited(self) -> dict[str, Any]:
        _wait_for(super().values())
        self.remove()
        return self._original

    def remove(self) -> None:
        if self._module._parameters is self:
            self._original.clear()  # The program may have registered or deleted a parameter meanwhile.
            self._original.update(super().items())
            vars(self._module)["_parameters"] = self._original


class _Counter:
    """Takes the place of a module's `num_parameters`, which lists every parameter and reads none.

    transformers' Trainer calls it straight after each step, where a wait would leave nothing to overlap.
    """

    running = 0

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._count = functools.partial(type(module).num_parameters, module)  # type: ignore[attr-defined]
        vars(module).setdefault("num_parameters", self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _Counter.running += 1
        try:
            return self._count(*args, **kwargs)
        finally:
            _Counter.running -= 1

    def __reduce__(self) -> Any:
        return self._count.__reduce__()

    def remove(self) -> None:
        if vars(self._module).get("num_parameters") is self:
            del vars(self._module)["num_parameters"]


def _wait_for(values: Iterable[object]) -> bool:
    """Return whether any of the values was an arriving parameter."""
    arrivals = [value._ds_record.buffer.arrival for value in values if isinstance(value, _Arriving)]
    for arrival in arrivals:
        arrival.wait()
    return bool(arrivals)


def _wait_for_everything(*_: Any) -> None:
    for ledger in _ledgers:
        ledger.wait_for_weights()


class Arrivals:
    """Publishes the updated weights of one model."""

    def __init__(self, ledger: Ledger, overlap: bool) -> None:
        self._ledger = ledger
        self._overlap = overlap and ledger.transport.runs_in_background and ledger.transport.size > 1
        self._owners: list[nn.Module] | None = None
        self._counters: list[nn.Module] = []
        _ledgers.add(ledger)

    def watch(self, root: nn.Module) -> None:
        """Find the modules to guard. Call this whenever the module tree has changed."""
        modules = list(root.modules())
        self._owners = None
        self._counters = [module for module in modules if callable(getattr(type(module), "num_parameters", None))]
        if self._overlap and all(map(_runs_in_python, modules)) and not remembered_ids(root):
            torch_patches.install()
            self._owners = [module for module in modules if any(map(record_of, module._parameters.values()))]

    def publish(self, members: Mapping[FlatBuffer, Sequence[ShardedParameter]]) -> None:
        """Collective. Bring every rank's copy of these replicated buffers up to date with their owners' ranges."""
        gathers = {buffer: buffer.publish() for buffer in members if buffer.full is not None}
        # Compiled code reads its weights past both guards.
        if self._owners is None or has_compiled():
            for gather in gathers.values():
                gather.wait()
            return
        before_compiling(_wait_for_everything)
        for buffer, gather in gathers.items():
            self._defer(buffer, members[buffer], gather)
        tables = [_GuardedTable(module) for module in self._owners if type(module._parameters) is not _GuardedTable]
        self._ledger.arriving.append(Pending(functools.partial(_remove_all, [*tables, *map(_Counter, self._counters)])))

    def _defer(self, buffer: FlatBuffer, records: Sequence[ShardedParameter], gather: Pending) -> None:
        for record in records:
            record.persist()  # Its old storage now lives on only if the program has a view of it.
        # One of the storages that a record has lent is the one under its parameter.
        if any([record.pins or len(record.lent_storages()) > 1 for record in records]):
            gather.wait()
            return
        for record in records:
            record.param.__class__ = variant_class(State.ARRIVING, record.own_class)
            record.state = State.ARRIVING
        buffer.arrival = Pending(functools.partial(_arrive, records, self._ledger.transport.streams.joined(gather)))
        self._ledger.arriving.append(buffer.arrival)


def _arrive(records: Sequence[ShardedParameter], gather: Pending) -> None:
    for record in records:
        record.param.__class__ = record.own_class
        record.state = State.PERSISTENT
    gather.wait()


def _remove_all(guards: Sequence[_GuardedTable | _Counter]) -> None:
    for guard in guards:
        guard.remove()


def _runs_in_python(module: nn.Module) -> bool:
    """A forward that was replaced on the instance may replay a CUDA graph, as `make_graphed_callables` arranges."""
    return not isinstance(module, torch.jit.ScriptModule) and "forward" not in vars(module)
