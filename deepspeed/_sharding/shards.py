"""`param.ds_tensor`: this rank's range of a stage-3 parameter, which the program may read, write to or assign."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from deepspeed._comm.streams import Pending
from deepspeed._utils.torch_internals import make_subclass, plain_tensor_ops

from .coordinator import coordinator_of
from .dispatch import NEEDS_NO_VALUES, name_of
from .offload.placement import Offload
from .parameter import ShardedParameter, State, client_methods


class Shard(Tensor):
    """It lies on the shard's memory. Every operation gets a plain tensor in its place, and returns plain ones."""

    record: ShardedParameter

    @staticmethod
    def of(record: ShardedParameter) -> "Shard":
        shard = make_subclass(Shard, record.shard.detach())
        shard.record = record
        return shard

    def lend(self) -> Tensor:
        """The caller may write to the result, now or later."""
        record = self.record
        ledger = record.ledger
        coordinator = coordinator_of(ledger)
        coordinator.before_writing()
        ledger.lent.add(record.key)
        ledger.stale = True
        record.buffer.shared = True
        record.shard_lent = True
        record.buffer.wait_for_copies()
        if record.full is not None:
            if not ledger.unpublished:
                ledger.arriving.append(Pending(coordinator.publish_shards))
            ledger.unpublished.add(record.key)
        return record.shard.detach()

    def assign(self, values: Tensor) -> None:
        """Take the values. RLHF trainers also assign a copy on the host, to free the device until they move it back."""
        record = self.record
        if (values.numel(), values.dtype) != (record.shard.numel(), record.dtype):
            raise ValueError(
                f"the ds_tensor of {record.name} has {record.shard.numel()} elements of {record.dtype} on this rank, "
                f"and cannot be given {values.numel()} of {values.dtype}. To free the device, assign a copy on the "
                "host, or call engine.offload_states()"
            )
        self.lend().copy_(values.detach().reshape(-1))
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
        args, kwargs = tree_map_only(cls, cls.lend, (args, kwargs or {}))
        return func(*args, **kwargs)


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
