"""Carries the edits that a program makes through the optimizer's groups, between steps, to the model.

A loop such as `for p in group["params"]: p.data.mul_(0.9)` writes to masters. Each master has a version counter of its
own, and a class under which a write through `.data` advances it too. The engine's next call compares the versions:

    before the first write     the master adopts the program's edits of the weight
    at the engine's next call  the master is copied to this rank's range of the weight, which is then published

Until that call, hooks do the same whenever the model is called or asked for its state dict, and whenever this rank
waits for the others, since one of them may be about to read its range.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from deepspeed._utils.logging import warn_once
from deepspeed._utils.torch_internals import get_data, own_storage, referent, set_data, version_of

from ..claims import checksum
from ..coordinator import Coordinator
from ..module_hooks import TransientHook
from ..parameter import ShardedParameter, State, spare

_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__", "__setitem__")


class Master(nn.Parameter):
    """The class of a master outside a step. Each engine derives its own, which knows that engine's `GroupEdits`."""

    _edits: ClassVar["weakref.ref[GroupEdits]"]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A copy is an ordinary parameter."""
        return nn.Parameter(*args, **kwargs)

    @property
    def _ds_stands_for(self) -> ShardedParameter | None:
        edits = self._edits()
        return edits.record_of(self) if edits else None

    @property
    def data(self) -> Tensor:
        edits = self._edits()
        return edits.lend(self) if edits else get_data(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        if edits := self._edits():
            edits.assign(self, values)
        else:
            set_data(self, values)

    # A loop that freezes the tensors in a group means the model's parameters.

    @property
    def requires_grad(self) -> bool:
        record = self._ds_stands_for
        return record.param.requires_grad if record else super().requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, mode: bool = True) -> "Master":
        record = self._ds_stands_for
        Tensor.requires_grad_(record.param if record else self, mode)
        return self


def _adopting_first(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(master: Master, *args: Any, **kwargs: Any) -> Any:
        if edits := master._edits():
            edits.before_write(master)
        return method(master, *args, **kwargs)

    return call


for _name in dir(Tensor):
    if _name in _OPERATORS or (_name.endswith("_") and not _name.startswith("_") and _name not in vars(Master)):
        setattr(Master, _name, _adopting_first(getattr(Tensor, _name)))


@contextlib.contextmanager
def plain_classes(tensors: Iterable[Tensor]) -> Iterator[None]:
    """The context of an optimizer's own code. torch takes its `_foreach` path only for exact parameters."""
    classes = {tensor: tensor.__class__ for tensor in tensors if tensor.__class__.__base__ is Master}
    for tensor in classes:
        tensor.__class__ = nn.Parameter
    try:
        yield
    finally:
        for tensor, own_class in classes.items():
            tensor.__class__ = own_class


class GroupEdits:
    """Watches the tensors that stand in one optimizer's groups."""

    def __init__(self, coordinator: Coordinator, module: nn.Module) -> None:
        self._coordinator = coordinator
        self._module = module
        self._hooks: contextlib.ExitStack | None = None
        self._class = type("Parameter", (Master,), {"_edits": weakref.ref(self)})
        self._positions: dict[Tensor, int] = {}
        self._records: list[ShardedParameter] = []
        self._versions: list[int] = []  # Those at which the masters last agreed with the weights.
        self._wholes: set[Tensor] = set()
        self._adopted: dict[Tensor, Tensor] = {}  # The checksum of the shard that a master has last adopted.
        self._lent: dict[Tensor, list[weakref.ref[torch.UntypedStorage]]] = {}

    def add(self, master: Tensor, record: ShardedParameter, is_whole_copy: bool) -> None:
        master.__class__ = self._class
        self._positions[master] = len(self._records)
        self._records.append(record)
        self._versions.append(version_of(master))
        if is_whole_copy:
            self._wholes.add(master)

    def clear(self) -> None:
        self._remove_hooks()
        for master in self._positions:
            master.__class__ = nn.Parameter
        self._positions = {}
        self._records = []
        self._versions = []
        self._wholes = set()
        self._adopted = {}
        self._lent = {}

    def record_of(self, master: Tensor) -> ShardedParameter:
        return self._records[self._positions[master]]

    # What the program does to a master.

    def before_write(self, master: Tensor) -> None:
        """An edit must start from the weight, which the program may have changed since the last step."""
        if self._hooks is None:
            self._add_hooks()
        position = self._positions[master]
        record = self._records[position]
        if master in self._wholes or version_of(master) != self._versions[position]:
            return
        self._close_gathers(record)
        _wait_for_shard(record)
        values = get_data(master)
        if values.data_ptr() != record.shard.data_ptr():
            weights = record.shard.to(values.device).view(values.shape)
            values.copy_(torch.where(weights == values.to(weights.dtype), values, weights))
            self._adopted[master] = checksum(record.shard)

    def _close_gathers(self, record: ShardedParameter) -> None:
        """Values that the program has gathered at stage 3 may hold an edit, and would later replace the shard."""
        coordinator = self._coordinator
        if record.state is State.PENDING:
            coordinator.explicit.close_lone_reads()
        if record.state is State.PENDING and not coordinator.ledger.depth:
            coordinator.explicit.finish()
            coordinator.pause("a use of the tensors in the optimizer's groups")

    def lend(self, master: Tensor) -> Tensor:
        """A master's `.data`. It shares the version counter, and has a storage by which `assign` can find it."""
        self.before_write(master)
        view = master.detach()
        set_data(view, own_storage(view))
        alive = [reference for reference in self._lent.get(master, ()) if referent(reference) is not None]
        self._lent[master] = [*alive, weakref.ref(view.untyped_storage())]
        return view

    def assign(self, master: Tensor, values: Tensor) -> None:
        """A master keeps its place, so it takes the values. An earlier `.data` that the program holds keeps its own."""
        if values.data_ptr() == master.data_ptr() and values.stride() == master.stride():
            return
        record = self.record_of(master)
        if values.shape != master.shape:
            raise RuntimeError(
                f"the optimizer's groups hold only this rank's part of {record.name}, of shape {tuple(master.shape)}, "
                f"so its `.data` cannot become {tuple(values.shape)}. Assign to the model's own parameter"
            )
        self.before_write(master)
        storages = [storage for each in self._lent.pop(master, ()) if (storage := referent(each)) is not None]
        if master.numel():
            spare(storages, record)
        master.detach().copy_(values.detach())

    # What the engine does.

    def settle(self) -> None:
        """All writes so far were the engine's own, and have reached the weights."""
        self._remove_hooks()
        self._versions = list(map(version_of, self._positions))
        self._adopted = {}

    def follow(self) -> None:
        """Each call of the engine begins with this."""
        self._remove_hooks()
        self.store_edits()

    def store_edits(self) -> None:
        """Bring the weights up to date with the edited masters. The other ranks get them at the next agreement."""
        versions = list(map(version_of, self._positions))
        if versions == self._versions:
            return
        edited = [
            master for master, position in self._positions.items() if versions[position] != self._versions[position]
        ]
        self._versions = versions
        self._coordinator.before_writing()
        for master in edited:
            if master in self._wholes:
                warn_once(
                    "an edit of the tensors in the optimizer's groups, outside its own methods, has no effect: this "
                    "optimizer has whole copies, which each step renews. Edit the model's own parameters"
                )
            else:
                self._store(master, self.record_of(master))

    def _add_hooks(self) -> None:
        hook = TransientHook(_before_use, weakref.ref(self))
        self._hooks = hooks = contextlib.ExitStack()
        hooks.enter_context(self._module.register_forward_pre_hook(hook, prepend=True))
        hooks.enter_context(self._module.register_state_dict_pre_hook(hook))
        store = weakref.WeakMethod(self.store_edits)
        self._coordinator.edit_stores.append(store)
        hooks.callback(self._coordinator.edit_stores.remove, store)

    def _remove_hooks(self) -> None:
        if self._hooks is not None:
            self._hooks.close()
            self._hooks = None

    def _store(self, master: Tensor, record: ShardedParameter) -> None:
        _wait_for_shard(record)
        if master.data_ptr() != record.shard.data_ptr():
            adopted = self._adopted.pop(master, None)
            is_pending = record.state is State.PENDING and record.touched
            if is_pending or (adopted is not None and int(adopted) != int(checksum(record.shard))):
                warn_once(
                    "a weight was edited through the optimizer's groups, and then in the model before the engine's "
                    "next call, so one of the edits is lost. Make both on the model's own parameter"
                )
            record.shard.copy_(get_data(master).view(-1))
        record.mark_written()
        if not record.buffer.replicated:
            record.ledger.shard_views.setdefault(record, [])


def _before_use(reference: "weakref.ref[GroupEdits]", *_: Any) -> None:
    edits = reference()
    if edits and not edits._coordinator.ledger.depth:
        edits.store_edits()
        edits._coordinator.publish_shards()


def _wait_for_shard(record: ShardedParameter) -> None:
    record.buffer.arrival.wait()
    record.ledger.transport.streams.finish()
