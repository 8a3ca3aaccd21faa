"""The parameter group: the sharded parameters that are gathered together, usually those of one block.

Two things happen to a group, and each has its own states:

    Gather.NONE ---start_gather---> IN_FLIGHT ---wait---> DONE ---drop---> NONE     at the same point on all ranks
    resharded   ---unshard---> unsharded ---reshard---> resharded                   when this rank's modules run

They are independent because a running module keeps its aliases, and with them the memory, when its group is dropped.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from deepspeed._comm.streams import Pending
from deepspeed._utils.torch_internals import in_backward, making_aliases, plain_tensor_ops

from .buffer import FlatBuffer
from .claims import checksum
from .ledger import Ledger
from .offload.placement import Offload
from .parameter import ShardedParameter, State


@dataclass
class Policy:
    """What the groups of one model share. The limits are in elements."""

    live_limit: int
    reuse_limit: int
    prefetch_limit: int
    offload: Offload | None
    # Called from inside autograd, to be in the model's backward pass until the running backward ends.
    join_backward: Callable[[], None]
    # Called when the modules need other hooks than they have.
    reattach: Callable[[], None]
    # Called when the program assigns a shard on the host, or else on the device.
    move_shard: Callable[[ShardedParameter, bool], None]
    sharded_numel: int = 0
    sharded_dtype: torch.dtype | None = None  # This is None if the groups have several dtypes.
    # The limits let the whole model stay gathered from forward to backward.
    stays_gathered: bool = False

    @property
    def outlasts_backward(self) -> bool:
        """Whether trained weights stay gathered until the update, and frozen ones beyond it."""
        return self.stays_gathered and not self.offload


class Gather(enum.Enum):
    NONE = enum.auto()
    IN_FLIGHT = enum.auto()
    DONE = enum.auto()


class ParameterGroup:
    gathers = True  # As a task of a plan, it is a gather and not a reduction.

    def __init__(
        self, members: Mapping[FlatBuffer, Sequence[ShardedParameter]], policy: Policy, ledger: Ledger
    ) -> None:
        self.members = members
        self.policy = policy
        self.key = ledger.register(self)
        self.name = next(iter(members.values()))[0].name
        self.numel = sum(buffer.numel for buffer in members)
        self.gather = Gather.NONE
        self.gathered: dict[FlatBuffer, Tensor] = {}
        self._pending: list[Pending] = []
        # The parameters that have an alias, each with the gathered buffer on which that lies.
        self._linked: dict[ShardedParameter, Tensor] = {}
        # The parameters that have gathered values under them.
        self._filled: dict[ShardedParameter, Tensor] = {}
        for records in members.values():
            for record in records:
                record.group = self

    def __repr__(self) -> str:
        return f"<the group of {self.name}: gather {self.gather.name}, {len(self._linked)} parameters unsharded>"

    def start_gather(self, node_shards: Mapping[FlatBuffer, Tensor], at_hand: Mapping[FlatBuffer, Tensor]) -> None:
        """Collective. A buffer may be `at_hand` already, or be gathered within the node from `node_shards`."""
        self.gathered |= {buffer: at_hand[buffer] for buffer in self.members if buffer in at_hand}
        with torch.inference_mode(False):
            for buffer in self.members:
                if buffer in self.gathered:  # This is also so if an earlier call ran out of memory half way.
                    continue
                if buffer in node_shards:
                    self.gathered[buffer], pending = buffer.gather_in_node(node_shards[buffer])
                else:
                    self.gathered[buffer], pending = buffer.gather(exact=False)
                self._pending.append(pending)
        self.gather = Gather.IN_FLIGHT

    def wait(self) -> None:
        while self._pending:
            self._pending.pop().wait()
        if self.gather is Gather.IN_FLIGHT:
            self.gather = Gather.DONE

    def drop(self) -> None:
        """Let go of the gathered buffers. A view that someone else holds stays valid, and keeps its memory."""
        self.wait()
        self.gathered = {}
        self.gather = Gather.NONE
        if not self._linked:
            self._blank()

    def unshard(self) -> None:
        """Give every sharded member an alias. One that the program has gathered keeps its own values."""
        if self.gather is not Gather.DONE:
            raise RuntimeError(f"{self!r} cannot be unsharded")
        with making_aliases():
            for buffer, full in self.gathered.items():
                for record in self.members[buffer]:
                    if record.state is State.SHARDED and record.buffer is buffer and not buffer.preparation:
                        record.link(full.as_strided(record.shape, record.strides, record.offset))
                        self._linked[record] = full
        self._filled.update(self._linked)

    def reshard(self, records: Sequence[ShardedParameter] | None = None) -> None:
        """Take away the aliases of some members, or of all. Edits that the model made go to the shards."""
        records = list(self._linked) if records is None else records
        with plain_tensor_ops():
            if records and records[0].ledger.depth and not in_backward():
                records[0].ledger.watch_for_late_edits(records)
            for record in records:
                linked_to = self._linked.pop(record)
                edited = record.unlink()
                if edited is not None:
                    self._write_back(record, edited, linked_to)
        if not self.gathered:
            self._blank()

    def may_yet_be_edited(self) -> bool:
        """Whether the model still holds a `.data`, as in `p.data.mul_(m).add_(other.data)`, which gathers midway."""
        return any([record.touched and record.lent_storages() for record in self._linked])

    def _write_back(self, record: ShardedParameter, values: Tensor, linked_to: Tensor) -> None:
        self.wait()
        if record.buffer.quantized:
            record.buffer.store_changes(record.position, values.reshape(-1)[record.start : record.stop])
            record.mark_written()
        else:
            record.keep(values)
        record.ledger.edited.append((record.key, record.untouched, checksum(values)))
        full = self.gathered.get(record.buffer, linked_to)
        if full is not linked_to:  # The group was dropped and gathered again before the edit reached the shards.
            full.narrow(0, record.offset, record.numel).copy_(values.reshape(-1))

    def _blank(self) -> None:
        with plain_tensor_ops():
            for record in self._filled:
                if record.state is State.SHARDED:
                    record.blank()
        self._filled = dict(self._linked)
