"""A bucket: the buffer into which gradients move, its collective, and the mean that comes of it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from deepspeed._comm.transport import Pending
from deepspeed._utils.torch_internals import plain_tensor_ops

from .flat import Flat, Placement
from .layout import cuts
from .offload import SplitTotal
from .slot import Slot

if TYPE_CHECKING:
    from .reduction import Reducer


class Bucket:
    """A run of flats whose gradients are reduced in one collective. Row r of its buffer has their r-th chunks."""

    gathers = False

    def __init__(self, flats: Sequence[Flat], reducer: "Reducer") -> None:
        self.flats, self._reducer, self._transport = list(flats), reducer, flats[0].transport
        self.model = reducer.model
        self.key = reducer.schedule.register(self)
        self.slots = [slot for flat in flats for slot in flat.slots]
        self.numel = sum(flat.numel for flat in flats)
        self.width = sum(flat.layout.width for flat in flats)
        self.replicated = flats[0].placement is Placement.REPLICATED
        own, config = flats[0].dtype, self.model.config
        self.dtype = own if own.is_complex else config.data_types.grad_accum_dtype or own
        self._wire_dtype = own if own.is_complex else config.communication_data_type or self.dtype
        # At stage 0 the average goes back to `param.grad`, where the program may read, change or clear it.
        self.in_place = self.replicated and self.dtype == own
        exact = torch.promote_types(own, torch.float32)
        # An expert's gradient sums the losses of several ranks. In place, a mean may be reduced again and must then
        # stay as it is, so the rest of the division is done as the gradient arrives.
        ranks = reducer.schedule.transport.size
        self._divisor = self._transport.size if self.in_place else ranks
        self.arrival_factor = self._divisor / ranks
        self._share = torch.tensor(1 / self._divisor, dtype=exact, device="cpu")
        self.bits = {slot: 1 << index for index, slot in enumerate(self.slots)}
        self._columns: dict[Flat, int] = {}
        self._targets: dict[Slot, list[tuple[Any, ...]]] = {}
        column = 0
        for flat in flats:
            self._columns[flat] = column
            for slot in flat.slots:
                slot.bucket, self._targets[slot] = self, self._find_targets(slot, column)
            column += flat.layout.width

        self.buffer: torch.Tensor | None = None
        self.total: torch.Tensor | None = None  # This rank's row of the average.
        offload = self.model.optimizer_offload if self._transport.streams.apart else None
        self._split = SplitTotal(flats, self.dtype, offload) if offload else None  # In place of `total`.
        self._views: dict[Slot, torch.Tensor] = {}
        self._means: dict[Slot, torch.Tensor] = {}  # What the last pass left in `param.grad`.
        self._has_total = False
        self.missing: set[Slot] | None = None  # Until the bucket is next due.
        self.last_touched = 0
        # A bit for each slot: in the buffer now; sent by this rank in this pass; sent by any rank since the update.
        self._moved = self.sent = self.used = 0

    def _find_targets(self, slot: Slot, column: int) -> list[tuple[Any, ...]]:
        """For each piece of a gradient: the range that it covers (None for all), and its place in the buffer."""
        pieces = cuts(slot.flat.layout, slot.index, column, self.width)
        if len(pieces) == 1 and pieces[0].rows == 1:
            return [(None, (slot.shape, slot.strides, pieces[0].offset))]
        return [
            ((cut.start, cut.start + cut.rows * cut.columns), ((cut.rows, cut.columns), (self.width, 1), cut.offset))
            for cut in pieces
        ]

    def _open(self) -> torch.Tensor:
        self.buffer = self._transport.empty(self.flats[0].layout.ranks * self.width, self._wire_dtype)
        return self.buffer

    def move(self, slot: Slot, grad: torch.Tensor) -> None:
        """Take a gradient from its parameter. It is divided on the way, so that the sum over ranks is the mean."""
        buffer, share = self._open() if self.buffer is None else self.buffer, self._share
        slot.param.grad = None
        if grad.requires_grad or grad.is_sparse:
            grad = grad.detach().to_dense()
        bit = self.bits[slot]
        for span, place in self._targets[slot]:
            piece = grad if span is None else grad.reshape(-1)[span[0] : span[1]].view(place[0])
            if self._moved & bit:
                buffer.as_strided(*place).add_(piece, alpha=1 / self._divisor)
            else:
                torch.mul(piece, share, out=buffer.as_strided(*place))
        self._moved |= bit

    def held(self) -> list[Slot]:
        """The slots with a gradient on the parameter that is not yet a mean over ranks."""
        with plain_tensor_ops():
            return [
                slot for slot in self.slots if (g := slot.param.grad) is not None and g is not self._means.get(slot)
            ]

    def sweep(self, everything: bool) -> None:
        """Move the gradients that were left on the parameters."""
        with plain_tensor_ops():
            for slot in self.slots:
                grad = slot.param.grad
                if grad is not None and (everything or is_ready(slot)):
                    self.move(slot, grad)

    def reduce(self) -> None:
        """Collective. A rank sends zeros for the gradients that it lacks."""
        self.sweep(everything=False)
        buffer = self._open() if self.buffer is None else self.buffer
        if not self._moved:
            buffer.zero_()
        elif self._moved + 1 != 1 << len(self.slots):
            for slot, bit in self.bits.items():
                for _, place in () if self._moved & bit else self._targets[slot]:
                    buffer.as_strided(*place).zero_()
        self.sent |= self._moved
        self.buffer, self._moved, self._means = None, 0, {}
        self._reducer.wait(self)
        self._reducer.issued(self, self._all_reduce(buffer) if self.replicated else self._reduce_scatter(buffer))
        self._has_total = True

    def _reduce_scatter(self, buffer: torch.Tensor) -> Pending:
        if self._split:
            return self._split.reduce_scatter(buffer, add=self._has_total)
        if self.total is None:
            self.total = torch.empty(self.width, dtype=self.dtype, device=self._transport.device)
        return self._transport.reduce_scatter(buffer, self.total, add=self._has_total)

    def _all_reduce(self, buffer: torch.Tensor) -> Pending:
        pending, add = self._transport.all_reduce(buffer), self._has_total

        def finish() -> None:
            pending.wait()
            self.total = self.total.add_(buffer) if add and self.total is not None else buffer.to(self.dtype)
            self._views = {}

        return Pending(finish)

    def end_pass(self) -> None:
        self.sent = 0
        self._reducer.wait()
        if self.in_place and self.total is not None:
            for slot, bit in self.bits.items():
                if self.used & bit:
                    mean = self.total.as_strided(*self._targets[slot][0][1]) if slot.numel else slot.param.detach()
                    slot.param.grad = mean if slot.param.grad is None else mean.add_(slot.param.grad)
                    self._means[slot] = mean
            self.total, self._has_total, self.used = None, False, 0

    def gradient(self, slot: Slot) -> torch.Tensor | None:
        """This rank's range of a parameter's mean gradient, or None if no rank had one."""
        if self.in_place:
            return slot.param.grad
        if not self.used & self.bits[slot]:
            return None
        if slot not in self._views and self._split:
            self._views[slot] = self._split.view(slot)
        elif slot not in self._views:
            assert self.total is not None
            row = self.total.narrow(0, self._columns[slot.flat], slot.flat.layout.width)
            view = slot.flat.owned(slot, row)
            self._views[slot] = view.view(slot.shape) if self.replicated else view
        return self._views[slot]

    def totals_on_device(self) -> list[torch.Tensor]:
        """The caller may point them at other memory."""
        self._views = {}
        return self._split.on_device() if self._split else [] if self.total is None else [self.total]

    def clear(self, free: bool = False) -> None:
        self.buffer, self.missing, self._has_total, self._means = None, None, False, {}
        self._moved = self.sent = self.used = 0
        if free or self.replicated:
            self.total, self._views = None, {}
            if self._split:
                self._split.free()
        with plain_tensor_ops():
            for slot in self.slots:
                slot.param.grad = None


def is_ready(slot: Slot) -> bool:
    return vars(slot.param).get("ds_grad_is_ready", True)
