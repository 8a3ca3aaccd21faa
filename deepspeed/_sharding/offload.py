"""What is kept off the device, and how gradients get there."""

import itertools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from deepspeed._comm.streams import Lane, Pending, streams_for

from .slot import Slot
from .swap import Swap

if TYPE_CHECKING:
    from .flat import Flat


class Offload:
    """Host memory or a swap file, in place of the device's memory."""

    def __init__(self, pinned: bool, ratio: float = 1.0, swap: Swap | None = None, buffers: int = 0) -> None:
        self.pinned, self.ratio, self.swap, self.buffers = pinned, ratio, swap, buffers
        self._cuts: weakref.WeakKeyDictionary[Flat, int] = weakref.WeakKeyDictionary()
        self._owed = 0.0  # Elements by which the cuts so far fall short of the ratio.

    @classmethod
    def of(cls, config: Any, key: str) -> "Offload | None":
        """From the section `key` of a config's `zero_optimization`."""
        section = getattr(config.zero_config, key)
        if section is None:
            return None
        # Only parameters go from their staging buffers to the device.
        pins_staging = section.pin_memory and key == "offload_param"
        swap = Swap(section.nvme_path, config.aio, pins_staging) if section.device == "nvme" else None
        return cls(section.pin_memory, getattr(section, "ratio", 1.0), swap, section.buffer_count)

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Host memory that the device copies to and from."""
        return streams_for().host_empty(numel, dtype, self.pinned)

    def cut(self, flat: "Flat") -> int:
        """How much of this rank's chunk, from its start, is updated on the host. No parameter's range is split."""
        if self.ratio == 1:
            return flat.layout.width
        if flat not in self._cuts:
            width = flat.layout.width
            self._owed += self.ratio * width
            edges = [width, *(position(slot) for slot in flat.slots), 0]
            self._cuts[flat] = min(edges, key=lambda edge: abs(edge - self._owed))
            self._owed -= self._cuts[flat]
        return self._cuts[flat]

    def hosts(self, slot: Slot) -> bool:
        return self.ratio == 1 or position(slot) < self.cut(slot.flat)


def position(slot: Slot) -> int:
    """Where this rank's range of a parameter begins in its chunk."""
    return slot.flat.layout.owned(slot.index, slot.flat.rank)[2]


class SplitTotal:
    """This rank's row of a bucket's mean gradient, each part of it in the memory where it is applied."""

    def __init__(self, flats: Sequence["Flat"], dtype: torch.dtype, offload: Offload) -> None:
        self._transport, self._dtype, self._offload = flats[0].transport, dtype, offload
        widths = [flat.layout.width for flat in flats]
        self._columns = dict(zip(flats, itertools.accumulate(widths, initial=0), strict=False))
        halves = [
            half
            for flat, width in zip(flats, widths, strict=True)
            for half in ((True, offload.cut(flat)), (False, width - offload.cut(flat)))
            if half[1]
        ]
        runs = [(hosted, sum(size for _, size in run)) for hosted, run in itertools.groupby(halves, lambda h: h[0])]
        self._hosted, self._sizes = [hosted for hosted, _ in runs], [size for _, size in runs]
        self._parts: list[torch.Tensor] = []

    def reduce_scatter(self, buffer: torch.Tensor, add: bool) -> Pending:
        """Sums are made on the device, even with what the host already has, so the host never waits for one."""
        transport, own = self._transport, self._transport.chunk(buffer)
        parts = self._parts = self._parts or list(map(self._empty, self._hosted, self._sizes))
        reduction = transport.reduce_scatter(buffer, own, add=False)

        def deliver() -> None:
            reduction.wait()
            for part, values in zip(parts, own.split(self._sizes) if parts else (), strict=True):
                if add:
                    values = torch.empty_like(part, device=own.device).copy_(part, non_blocking=True).add_(values)
                part.copy_(values.to(part.dtype), non_blocking=True)

        return transport.streams.aside(Lane.TO_HOST, deliver)

    def _empty(self, hosted: bool, size: int) -> torch.Tensor:
        if hosted:
            return self._offload.empty(size, self._dtype)
        return torch.empty(size, dtype=self._dtype, device=self._transport.device)

    def view(self, slot: Slot) -> torch.Tensor:
        column, length = self._columns[slot.flat] + position(slot), slot.stop - slot.start
        for part in self._parts:
            if column < len(part):
                return part.narrow(0, column, length)
            column -= len(part)
        return self._empty(self._offload.hosts(slot), 0)

    def on_device(self) -> list[torch.Tensor]:
        return [part for part, hosted in zip(self._parts, self._hosted, strict=False) if not hosted]

    def free(self) -> None:
        self._parts = []
