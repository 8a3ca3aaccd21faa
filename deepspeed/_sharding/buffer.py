"""The flat buffer: parameters of one dtype, laid end to end and cut evenly along an axis of a mesh.

It knows its members only by their index and size. Every collective that moves weights is issued here.
"""

from collections.abc import Sequence

import torch

from deepspeed._comm import quantized as codec
from deepspeed._comm.streams import Lane, Pending

from .layout import ALIGNMENT, Layout, round_up
from .mesh import Mesh, Placement, Stage
from .offload.placement import Offload
from .offload.swap import Staged
from .prepared import Preparation


class FlatBuffer:
    """`shard` is the part that this rank updates and saves. If the weights are replicated, it is a view of `full`.

    A new buffer has no values: follow the constructor with `fill`, or write to `shard`.

    members: their sizes, or the layout of another buffer.
    packed: False for the buffer that `zero.Init` gives to each parameter, until an engine packs it with others.
    in_blocks: no block of the quantizer spans two members, whose magnitudes can be far apart.
    """

    def __init__(
        self,
        members: Sequence[int] | Layout,
        dtype: torch.dtype,
        mesh: Mesh,
        stage: Stage,
        offload: Offload | None = None,
        packed: bool = True,
        in_blocks: bool = False,
    ) -> None:
        self.dtype = dtype
        self.mesh = mesh
        self.stage = stage
        self.offload = offload
        self.packed = packed
        self.holders = mesh.holders
        # If this is False, the members are outside the engine's optimizer, and their gradients stay the program's.
        self.optimized = True
        # If this is set, a pass gathers the members in another dtype, which only their wrappers can compute with.
        self.preparation: Preparation | None = None
        self.is_frozen = False  # The engine trains other parameters, but not these.
        self.replicated = stage.optimizer is Placement.REPLICATED  # Every rank owns, and updates, all of it.
        self.transport = self.holders if self.replicated else mesh.shard
        # The gathers of a pass send 8 bits for each weight. Explicit gathers are exact all the same.
        self.quantized = False
        self.rank = 0 if self.replicated else self.transport.rank
        self.is_first_copy = self.rank == self.holders.rank  # A sum over all ranks counts this rank's shard.
        ranks = 1 if self.replicated else self.transport.size
        alignment = ALIGNMENT if packed else 1
        if not isinstance(members, Layout):
            members = Layout.of(members, ranks, codec.BLOCK if in_blocks else alignment)
        self.layout = members
        self.numel = sum(members.sizes)
        self.is_for_one = not packed and len(members.sizes) == 1
        self.full: torch.Tensor | None = None
        if stage.weights is Placement.REPLICATED:
            self.full = self._empty(self.layout.length)
            self.shard = self.full.narrow(0, self.rank * self.layout.width, self.layout.width)
        elif offload:
            self.shard = (offload.swap or offload).empty(self.layout.width, dtype)
        else:
            self.shard = self._empty(self.layout.width)
        # These two tell the optimizer whether its copy of the shard, in the other memory, may be out of date.
        self.writes = 0  # How often the core has written to the shard, apart from updates.
        self.shared = self.full is not None  # The program can write to the shard without telling the core.
        self.arrival = Pending()  # The gather that followed the last update, if it was left in flight.
        self._read_ahead: Staged | None = None
        self._read_ahead_epoch = -1

    def _empty(self, numel: int) -> torch.Tensor:
        return torch.empty(numel, dtype=self.dtype, device=self.transport.device)

    def fill(self, values: Sequence[torch.Tensor], from_first_rank: bool) -> None:
        """Store each member's full values: this rank's own, or those of the first rank (collective)."""
        transport = self.transport
        full = transport.empty(self.layout.length, self.dtype) if self.full is None else self.full
        if not from_first_rank or self.holders.rank == 0:
            full.zero_()
            for offset, value in zip(self.layout.offsets, values, strict=True):
                full.narrow(0, offset, value.numel()).view(value.shape).copy_(value)
        if from_first_rank:
            send = transport.scatter if self.full is None and transport is self.holders else self.holders.broadcast
            send(full, 0).wait()
        if self.full is None:
            self.shard.copy_(transport.chunk(full))

    def quantize_gathers(self) -> None:
        """Collective, after `fill`. An infinity, as in a mask, would turn its whole block into NaN."""
        if self.transport.size > 1:
            self.quantized = not any(self.holders.flags(bool(self.shard.isinf().any())))

    def gather(self, full: torch.Tensor | None = None, exact: bool = True) -> tuple[torch.Tensor, Pending]:
        """Start an all-gather of sharded weights, into `full` or else into a short-lived buffer."""
        if self.preparation and not exact:
            return self.preparation.gather(self.shard)
        if full is None:
            full = self.transport.empty(self.layout.length, self.dtype)
        rounds = self.quantized and not exact
        if self.offload:
            return full, self._gather_from_host(full, rounds)
        if rounds:
            return full, codec.all_gather(self.transport, full, self.shard)
        return full, self.transport.all_gather(full, self.shard)

    def store_changes(self, position: int, values: torch.Tensor) -> None:
        """`values` are a part of the shard as a quantized gather gave it. Store those that have been edited since."""
        self.wait_for_copies()
        exact = self.shard.narrow(0, position, round_up(len(values), codec.BLOCK))
        received = codec.as_received(exact.to(values.device))[: len(values)]
        exact = exact[: len(values)]
        exact.copy_(torch.where(values == received, exact.to(values.device), values))

    def gather_in_node(self, node_shard: torch.Tensor) -> tuple[torch.Tensor, Pending]:
        """Start an all-gather of the second copy, which is sharded along the mesh's `node` axis."""
        node = self.mesh.node
        assert node is not None
        full = node.empty(self.layout.length, self.dtype)
        return full, node.all_gather(full, node_shard)

    def _gather_from_host(self, full: torch.Tensor, rounds: bool) -> Pending:
        transport = self.transport
        self.read_ahead()
        staged = self._read_ahead
        self._read_ahead = None
        source = staged.wait() if staged else self.shard

        def upload_and_gather() -> None:
            own = transport.chunk(full).copy_(source, non_blocking=True)
            if rounds:
                codec.all_gather(transport, full, own).wait()
            else:
                transport.all_gather(full).wait()

        return transport.streams.aside(Lane.TO_DEVICE, upload_and_gather, staged=bool(staged))

    def read_ahead(self) -> None:
        """A gather will follow, so start reading the shard if it is in a file."""
        epoch = self.transport.streams.epoch
        if self.offload and self.offload.swap and not (self._read_ahead and self._read_ahead_epoch == epoch):
            self._read_ahead = Staged(self.shard)
            self._read_ahead_epoch = epoch

    def wait_for_copies(self) -> None:
        """Call this before the shard is read or written, unless the coordinator has just flushed."""
        self.arrival.wait()
        if self.offload:
            self.transport.streams.finish()

    def publish(self) -> Pending:
        """Start bringing the other ranks' ranges of replicated weights up to date, after their owners wrote them."""
        if self.full is None or self.replicated:
            return Pending()
        if self.full.device == self.transport.device:
            return self.transport.all_gather(self.full)
        # `offload_states` has moved the weights to the host, where the collective cannot reach them.
        on_device = self.full.to(self.transport.device)
        self.transport.all_gather(on_device).wait()
        self.full.copy_(on_device)
        return Pending()

    def read(self, indices: Sequence[int]) -> list[torch.Tensor]:
        """Collective. The full values of some sharded members, flattened, each in memory of its own."""
        layout = self.layout
        if self.is_for_one:
            full, pending = self.gather(self._empty(layout.length))
            pending.wait()
            return [full.narrow(0, 0, self.numel)]
        first = min(layout.offsets[index] for index in indices)
        last = max(layout.offsets[index] + layout.sizes[index] for index in indices)
        # A merge moves twice its length, so it pays only for a small part of the buffer.
        if 2 * (last - first) >= layout.length:
            first = 0
            full, pending = self.gather()
        else:
            full, pending = self._merge(indices, first, last)
        pending.wait()
        return [full.narrow(0, layout.offsets[index] - first, layout.sizes[index]).clone() for index in indices]

    def _merge(self, indices: Sequence[int], first: int, last: int) -> tuple[torch.Tensor, Pending]:
        span = self.transport.empty(round_up(last - first, ALIGNMENT), self.dtype).zero_()
        self.wait_for_copies()
        for index in indices:
            start, stop, position = self.layout.owned(index, self.rank)
            place = span.narrow(0, self.layout.offsets[index] - first + start, stop - start)
            place.copy_(self.shard.narrow(0, position, stop - start))
        return span, self.transport.merge(span)
