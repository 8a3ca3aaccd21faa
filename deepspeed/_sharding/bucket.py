"""A bucket: the buffer into which gradients move, its collective, and the sum that comes of it."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from deepspeed._comm.streams import Pending
from deepspeed._utils.torch_internals import plain_tensor_ops, set_grad

from .buffer import FlatBuffer
from .layout import cuts
from .ledger import Ledger
from .offload.gradients import SplitTotal
from .offload.placement import Offload
from .parameter import ShardedParameter
from .sparse import sum_sparse

# The gradients of a flat buffer move into their bucket together, in one launch. Once this many elements wait, they
# move anyway, to free their memory.
MOST_UNMOVED = 1 << 24
_MOST_IN_FLIGHT = 1  # This does not count the reduction that is being issued.


@dataclass(frozen=True)
class Settings:
    """What the buckets of one model share."""

    planner_key: int
    accumulation_dtype: torch.dtype | None
    wire_dtype: torch.dtype | None
    offload: Offload | None
    # The reductions give sums over the ranks, and the update divides them, which saves a pass over the gradients.
    divides_late: bool


class InFlight:
    """The reductions of one model that have been issued and not waited for, oldest first."""

    def __init__(self) -> None:
        self._reductions: collections.deque[tuple[int, Pending]] = collections.deque()

    def add(self, key: int, pending: Pending) -> None:
        self._reductions.append((key, pending))
        while len(self._reductions) > _MOST_IN_FLIGHT:
            self._reductions.popleft()[1].wait()

    def wait(self, key: int | None = None) -> None:
        """Wait for those of one bucket, or for all."""
        while any([key in (None, issuer) for issuer, _ in self._reductions]):
            self._reductions.popleft()[1].wait()


class _Target(NamedTuple):
    """Where a gradient, or a piece of one, lies in the bucket."""

    elements: slice | None  # Of the flattened gradient. None stands for all of it, in its own shape.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_dense: bool = True


class Bucket:
    """A run of flat buffers whose gradients are reduced in one collective. Its row r has their shards for rank r."""

    gathers = False  # As a task of a plan, it is a reduction and not a gather.

    def __init__(
        self,
        members: Mapping[FlatBuffer, Sequence[ShardedParameter]],
        settings: Settings,
        in_flight: InFlight,
        ledger: Ledger,
    ) -> None:
        buffers = list(members)
        first = buffers[0]
        self.key = ledger.register(self)
        self.planner_key = settings.planner_key
        self.records = [record for records in members.values() for record in records]
        self.numel = sum(buffer.numel for buffer in buffers)
        self.width = sum(buffer.layout.width for buffer in buffers)
        self.replicated = first.replicated
        self.dtype = first.dtype
        self.optimized = first.optimized
        if self.optimized and not first.dtype.is_complex:
            self.dtype = settings.accumulation_dtype or first.dtype
        # At stage 0 the mean goes back to `param.grad`, where the program may read, change or clear it.
        self.in_place = self.replicated and self.dtype == first.dtype
        self._transport = first.transport
        self._mesh = first.mesh
        self._replicas = None if self.replicated else first.mesh.replicate
        self._rows = first.layout.ranks
        self._in_flight = in_flight

        # An expert's gradient sums the losses of several ranks. In place, a mean may be reduced again and must then
        # stay as it is, so the rest of the division is done as the gradient arrives.
        ranks = ledger.transport.size
        divisor = self._transport.size if self.in_place else ranks
        self.arrival_factor = divisor / ranks
        self._whole_divisor = divisor
        self.configure(settings)

        self._bits = {record: index for index, record in enumerate(self.records)}  # The number of each one's bit.
        self._columns: dict[FlatBuffer, int] = {}
        self._targets: dict[ShardedParameter, list[_Target]] = {}
        column = 0
        for buffer, records in members.items():
            self._columns[buffer] = column
            for record in records:
                self._targets[record] = self._find_targets(record, column)
            column += buffer.layout.width

        self.buffer: Tensor | None = None
        self.total: Tensor | None = None  # This rank's row of what has been reduced since the last update.
        self._split: SplitTotal | None = None  # This takes the place of `total` if the optimizer is offloaded.
        if settings.offload and self.optimized and self._transport.streams.apart:
            self._split = SplitTotal(buffers, self.dtype, settings.offload)
        self._has_total = False
        # Under hybrid sharding the gradient is the sum of the replicas' totals, until each of them has that sum.
        self._is_summed = False
        self._summing = Pending()
        self._views: dict[ShardedParameter, Tensor] = {}
        self._means: dict[ShardedParameter, Tensor] = {}  # What the last pass left in `param.grad`.
        self._unmoved: dict[ShardedParameter, Tensor] = {}
        self._unmoved_numel = 0
        # At stage 0, sparse gradients stay out of the buffer, and are summed at the end of the pass.
        self._sparse: dict[ShardedParameter, Tensor] = {}
        self._sparse_totals: dict[ShardedParameter, Tensor] = {}
        self._expects_only_sparse = False  # The last pass had no other, so the buffer travels only if this one has.
        # Each of these has one bit for each parameter. Above those, `sent` and `used` have one for a sparse gradient.
        self._moved = 0  # Its gradient is in the buffer now.
        self.sent = 0  # This rank has sent a gradient for it in this pass.
        self.used = 0  # Some rank has sent a gradient for it since the last update.

    def configure(self, settings: Settings) -> None:
        """Take the settings that may change between updates: the dtype on the wire, and where the division is done."""
        self._wire_dtype = self.dtype if self.dtype.is_complex else settings.wire_dtype or self.dtype
        self.divides_late = settings.divides_late and self.optimized
        self._divisor = 1 if self.divides_late else self._whole_divisor
        exact = torch.promote_types(self.dtype, torch.float32)
        self._share = torch.tensor(1 / self._divisor, dtype=exact, device="cpu")

    def _find_targets(self, record: ShardedParameter, column: int) -> list[_Target]:
        pieces = cuts(record.buffer.layout, record.index, column, self.width)
        if len(pieces) == 1 and pieces[0].rows == 1:
            return [_Target(None, record.shape, record.strides, pieces[0].offset)]
        targets = []
        for start, rows, columns, offset in pieces:
            elements = slice(start, start + rows * columns)
            strides = (self.width if rows > 1 else columns, 1)
            targets.append(_Target(elements, (rows, columns), strides, offset, is_dense=rows == 1))
        return targets

    # Filling it.

    @property
    def has_gradients(self) -> bool:
        return self.buffer is not None or bool(self._unmoved or self._sparse)

    def take(self, record: ShardedParameter, grad: Tensor) -> None:
        """Take a gradient from its parameter. Call under plain operations."""
        set_grad(record.param, None)
        if grad.is_sparse and self.replicated:
            share = grad.detach().to(self._wire_dtype) / self._divisor
            self._sparse[record] = self._sparse[record] + share if record in self._sparse else share
            return
        if grad.requires_grad or grad.is_sparse:
            grad = grad.detach().to_dense()
        if record in self._unmoved:
            self.move()
        self._unmoved[record] = grad
        self._unmoved_numel += record.numel
        if self._unmoved_numel >= min(MOST_UNMOVED, record.buffer.numel):
            self.move()

    def move(self) -> None:
        """Put the gradients that were taken into the buffer."""
        if not self._unmoved:
            return
        buffer = self._open()
        # One strided tensor in a `_foreach` call would cost a launch for every tensor in it, so those go apart.
        copies: dict[bool, tuple[list[Tensor], list[Tensor]]] = {True: ([], []), False: ([], [])}
        for record, grad in self._unmoved.items():
            bit = 1 << self._bits[record]
            for elements, shape, strides, offset, is_dense in self._targets[record]:
                piece = grad if elements is None else grad.reshape(-1)[elements].view(shape)
                place = buffer.as_strided(shape, strides, offset)
                if self._moved & bit:
                    place.add_(piece, alpha=1 / self._divisor)
                elif self._divisor != 1:
                    torch.mul(piece, self._share, out=place)
                else:
                    copies[is_dense][0].append(place)
                    copies[is_dense][1].append(piece)
            self._moved |= bit
        self._unmoved = {}
        self._unmoved_numel = 0
        for places, pieces in copies.values():
            if places:
                torch._foreach_copy_(places, pieces)

    def _open(self) -> Tensor:
        if self.buffer is None:
            if self._needs_no_sum():
                self.buffer = self._total()
            else:
                self.buffer = self._transport.empty(self._rows * self.width, self._wire_dtype)
            if self._mesh.quantized:  # The padding between parameters counts for the scale of its block.
                self.buffer.zero_()
        return self.buffer

    def _needs_no_sum(self) -> bool:
        """Whether the next gradients are the total as they are, so that they can move straight into it."""
        if self._rows > 1 or self.replicated or self._split or self._has_total or self._wire_dtype != self.dtype:
            return False
        return self._total().device == self._transport.device  # `offload_states` may have moved it.

    def _total(self) -> Tensor:
        if self.total is None:
            self.total = torch.empty(self.width, dtype=self.dtype, device=self._transport.device)
        return self.total

    def holds_back(self, among: Sequence[ShardedParameter] = ()) -> bool:
        """Whether some parameter has a gradient that is not yet a mean over the ranks."""
        with plain_tensor_ops():
            grads = {record: grad for record in among or self.records if (grad := record.param.grad) is not None}
        return any([grad is not self._means.get(record) for record, grad in grads.items()])

    def sweep(self, everything: bool) -> None:
        """Take the gradients that were left on the parameters, or only those that the program calls ready."""
        with plain_tensor_ops():
            for record in self.records:
                grad = record.param.grad
                if grad is not None and (everything or vars(record.param).get("ds_grad_is_ready", True)):
                    self.take(record, grad)
        self.move()

    # Reducing it.

    def reduce(self, is_last: bool) -> None:
        """Collective. A rank sends zeros for the gradients that it lacks. `is_last` says that an update follows."""
        self.sweep(everything=False)
        self.sent |= self._moved
        self._means = {}
        for record in self._sparse:
            self.sent |= 1 << (self._bits[record] + len(self._bits))
        if not self._expects_only_sparse:
            self._reduce_buffer(is_last)

    def _reduce_buffer(self, is_last: bool = False) -> None:
        buffer = self._open()
        if not self._moved:
            buffer.zero_()
        elif self._moved + 1 != 1 << len(self._bits):
            absent = [self._targets[record] for record, bit in self._bits.items() if not self._moved >> bit & 1]
            if places := [buffer.as_strided(*target[1:4]) for targets in absent for target in targets]:
                torch._foreach_zero_(places)
        self.buffer = None
        self._moved = 0
        self._in_flight.wait(self.key)
        pending = self._all_reduce(buffer) if self.replicated else self._reduce_scatter(buffer, is_last)
        self._has_total = True
        self._in_flight.add(self.key, pending)

    def _reduce_scatter(self, buffer: Tensor, is_last: bool) -> Pending:
        self.wait_for_replicas()
        # Once all replicas have the sum, only the first may go on adding to it.
        add = self._has_total and not (self._is_summed and self._replicas and self._replicas.rank)
        sums = self._mesh.sums_along(self._transport, self.dtype)
        if self._split:
            pending = self._split.reduce_scatter(sums, buffer, add)
        elif buffer is self.total:
            pending = Pending()
        else:
            pending = sums.reduce_scatter(buffer, self._total(), add)
        self._is_summed = False

        def finish() -> None:
            pending.wait()
            self.start_sum_of_replicas()

        return Pending(finish) if is_last and self._replicas else pending

    def start_sum_of_replicas(self) -> None:
        """Collective. It runs behind the rest of the backward, which waits for it only at its end."""
        if not self._replicas or not self._has_total or self._is_summed:
            return
        sums = self._mesh.sums_along(self._replicas, self.dtype)
        if self._split:
            self._summing = self._split.all_reduce(sums, self._wire_dtype)
        else:
            assert self.total is not None
            total = self.total
            sent = total.to(self._transport.device, self._wire_dtype)
            pending = sums.all_reduce(sent)

            def finish() -> None:
                pending.wait()
                if sent is not total:
                    total.copy_(sent)

            self._summing = Pending(finish)
        self._is_summed = True

    def wait_for_replicas(self) -> None:
        self._summing.wait()

    def _all_reduce(self, buffer: Tensor) -> Pending:
        pending = self._transport.all_reduce(buffer)
        add = self._has_total

        def finish() -> None:
            pending.wait()
            if add and self.total is not None:
                self.total.add_(buffer)
            else:
                self.total = buffer.to(self.dtype)
            self._views = {}

        return Pending(finish)

    def end_pass(self) -> None:
        """Collective, straight after the agreement that has set `used`."""
        self.sent = 0
        sparse, dense = divmod(self.used, 1 << len(self._bits))
        self.used = dense
        if dense and self._expects_only_sparse:
            self._reduce_buffer()
        self._expects_only_sparse = bool(sparse and not dense)
        self._in_flight.wait()
        self.wait_for_replicas()
        if sparse or self._sparse_totals:
            self._sum_sparse(sparse)
        if not self.in_place or self.total is None:
            return
        for record, bit in self._bits.items():
            if self.used >> bit & 1:
                param = record.param
                mean = self.total.as_strided(*self._targets[record][0][1:4]) if record.numel else param.detach()
                set_grad(param, mean if param.grad is None else mean.add_(param.grad))
                self._means[record] = mean
        self.total = None
        self._has_total = False
        self.used = 0

    def _sum_sparse(self, bits: int) -> None:
        totals = self._sparse_totals
        for record, bit in self._bits.items():
            if bits >> bit & 1:
                own = self._sparse.pop(record, None)
                total = sum_sparse(own, record.shape, self._wire_dtype, self._transport).to(self.dtype)
                totals[record] = (totals[record] + total).coalesce() if record in totals else total
            if record in totals and self.used >> bit & 1:  # As in autograd, one dense gradient makes the sum dense.
                self._view(record).add_(totals.pop(record))
            elif record in totals and self.in_place:
                earlier = record.param.grad
                mean = totals.pop(record) if earlier is None else earlier + totals.pop(record)
                record.param.grad = self._means[record] = mean

    # Reading it.

    def gradients(self) -> dict[ShardedParameter, Tensor]:
        """This rank's range of the reduced gradient of each parameter for which some rank had one."""
        if self.in_place:
            return {record: grad for record in self.records if (grad := record.param.grad) is not None}
        if self.used and not self._views:
            self._views = {record: self._view(record) for record in self.records}
        dense = {record: self._views[record] for record, bit in self._bits.items() if self.used >> bit & 1}
        return dense | self._sparse_totals

    def gradient(self, record: ShardedParameter) -> Tensor | None:
        """One entry of `gradients`."""
        if self.in_place:
            return record.param.grad
        return self._view(record) if self.used >> self._bits[record] & 1 else self._sparse_totals.get(record)

    def _view(self, record: ShardedParameter) -> Tensor:
        if self._split:
            return self._split.view(record)
        assert self.total is not None
        view = self.total.narrow(0, self._columns[record.buffer] + record.position, record.stop - record.start)
        return view.view(record.shape) if self.replicated else view

    def totals_on_device(self) -> list[Tensor]:
        """The caller may point them at other memory."""
        self._views = {}
        if self._split:
            return self._split.on_device()
        return [] if self.total is None else [self.total]

    def clear(self, free: bool = False) -> None:
        """Forget all gradients that are the engine's. With `free`, the memory for the reduced ones goes too."""
        self.buffer = None
        self._has_total = False
        self._sparse = {}
        self._sparse_totals = {}
        self._unmoved = {}
        self._unmoved_numel = 0
        self._moved = 0
        self.sent = 0
        self.used = 0
        if free or self.replicated:
            self.total = None
            self._views = {}
            if self._split:
                self._split.free()
        if self.optimized:
            self._means = {}
            with plain_tensor_ops():
                for record in self.records:
                    set_grad(record.param, None)

    def drop(self, record: ShardedParameter, set_to_none: bool = True) -> bool:
        """Between passes, forget one reduced gradient, or make it zero. Return whether there was one."""
        grad = None if self.in_place else self.gradient(record)
        if grad is None:
            return False
        self._transport.streams.finish()
        grad.zero_()
        if set_to_none:
            self._sparse_totals.pop(record, None)
            self.used &= ~(1 << self._bits[record])
        return True

    def release(self, record: ShardedParameter) -> None:
        """Between passes, let a parameter go to another bucket. Zeros travel in its place."""
        self.drop(record)
        self.records.remove(record)
        self._means.pop(record, None)
