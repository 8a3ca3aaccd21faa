"""`param.ds_tensor`: this rank's range of a stage-3 parameter, which the program may read, write to or assign."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from deepspeed._utils.torch_internals import make_subclass, own_storage, plain_tensor_ops, referent

from .coordinator import coordinator_of
from .dispatch import NEEDS_NO_VALUES, is_in_place, name_of
from .offload.placement import Offload
from .parameter import ShardedParameter, State, client_methods, spare

# A program logs with these. They neither write nor return a view, so lone reads go on as before.
_READS = frozenset(
    """__repr__ abs all any clone equal isfinite isinf isnan item max mean min norm pow square std sum tolist
    var""".split()  # noqa: SIM905
)


class Shard(Tensor):
    """It lies on the shard's memory. Every operation gets a plain tensor in its place, and returns plain ones."""

    record: ShardedParameter

    @staticmethod
    def of(record: ShardedParameter) -> "Shard":
        _intercept_assignments()
        shard = make_subclass(Shard, record.shard.detach())
        shard.record = record
        return shard

    def expect_writes(self) -> None:
        """Copies of the shard may go out of date from now on, and the core may not be told."""
        record = self.record
        record.ledger.stale = True
        record.buffer.shared = True
        record.shard_may_differ = True
        record.buffer.wait_for_copies()

    def _view(self) -> Tensor:
        """The shard under a storage of its own, which lives for as long as the program has a view of it."""
        self.record.buffer.wait_for_copies()
        shard = self.record.shard
        return own_storage(shard) if shard.numel() else shard.new_empty(0)

    def _note_use(self, view: Tensor) -> None:
        """The program has written to the view, or may yet."""
        record = self.record
        coordinator_of(record.ledger).before_writing()
        self.expect_writes()
        record.ledger.being_written.add(record.key)
        record.ledger.shard_views.setdefault(record, []).append(weakref.ref(view.untyped_storage()))

    def assign(self, values: Tensor) -> None:
        """Take the values. RLHF trainers also assign a copy on the host, to free the device until they move it back."""
        record = self.record
        if (values.numel(), values.dtype) != (record.shard.numel(), record.dtype):
            raise ValueError(
                f"the ds_tensor of {record.name} has {record.shard.numel()} elements of {record.dtype} on this rank, "
                f"and cannot be given {values.numel()} of {values.dtype}. To free the device, assign a copy on the "
                "host, or call engine.offload_states()"
            )
        if values.numel() and values.data_ptr() == record.shard.data_ptr():  # As after a `.to()` that did nothing.
            return
        # Whoever took `.data` before, to put it back later, keeps the old values.
        spare(
            [storage for each in record.ledger.shard_views.pop(record, ()) if (storage := referent(each)) is not None],
            record,
        )
        self.detach().copy_(values.detach().reshape(-1))
        record.mark_written()
        if record.ledger.transport.streams.apart and record.state is State.SHARDED:
            _move(record, to_host=values.device.type == "cpu")

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if name == "data=" and isinstance(args[0], cls):
            return args[0].assign(args[1])
        if name in NEEDS_NO_VALUES:
            with plain_tensor_ops():
                return func(*args, **(kwargs or {}))
        leaves, structure = tree_flatten((args, kwargs or {}))
        views = {index: leaf._view() for index, leaf in enumerate(leaves) if isinstance(leaf, cls)}
        for index, view in views.items():
            if not (name in _READS or (index and is_in_place(name) and isinstance(args[0], Tensor))):
                leaves[index]._note_use(view)
        args, kwargs = tree_unflatten([views.get(index, leaf) for index, leaf in enumerate(leaves)], structure)
        return func(*args, **kwargs)


@functools.cache
def _intercept_assignments() -> None:
    """A persistent parameter keeps its own class, so only `Parameter` itself can see `param.ds_tensor = values`."""

    def get(param: Tensor) -> Any:
        if "ds_tensor" not in vars(param):
            raise AttributeError(f"'{type(param).__name__}' object has no attribute 'ds_tensor'")
        return vars(param)["ds_tensor"]

    def assign(param: Tensor, values: Any) -> None:
        shard = vars(param).get("ds_tensor")
        if isinstance(shard, Shard) and shard.record.param is param:
            shard.assign(values)
        else:
            vars(param)["ds_tensor"] = values

    def delete(param: Tensor) -> None:
        get(param)
        del vars(param)["ds_tensor"]

    torch.nn.Parameter.ds_tensor = property(get, assign, delete)  # type: ignore[attr-defined]


def _move(record: ShardedParameter, to_host: bool) -> None:
    """An engine's shards move together, once all have been sent to the host or any has been called back."""
    if record.group:
        record.group.policy.move_shard(record, to_host)
    elif to_host != bool(record.buffer.offload) and record.buffer.is_for_one:
        values = record.shard
        with record.ledger.rewriting(), torch.no_grad():
            record.place_alone(record.buffer.mesh, Offload(False) if to_host else None)
            record.shard.copy_(values)


client_methods["ds_tensor"] = Shard.of
