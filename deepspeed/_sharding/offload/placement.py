"""Where offloaded state is kept, and how much of it is offloaded."""

import weakref
from typing import Any

import torch

from deepspeed._comm.streams import streams_for

from ..layout import Layout
from .swap import Swap


class Offload:
    """Host memory or a swap file, in place of the device's memory."""

    def __init__(self, pinned: bool, ratio: float = 1.0, swap: Swap | None = None, buffers: int = 0) -> None:
        self.pinned = pinned
        self.ratio = ratio
        self.swap = swap
        self.buffers = buffers
        self._cuts: weakref.WeakKeyDictionary[Layout, int] = weakref.WeakKeyDictionary()
        # The elements by which the cuts so far fall short of the ratio. The next cut makes up for them.
        self._owed = 0.0

    @classmethod
    def of(cls, config: Any, key: str) -> "Offload | None":
        """Read the section `key` of a config's `zero_optimization`."""
        section = getattr(config.zero_config, key)
        if section is None:
            return None
        swap = None
        if section.device == "nvme":
            # Only parameters go from their staging buffers to the device, so only those buffers are pinned.
            swap = Swap(section.nvme_path, config.aio, section.pin_memory and key == "offload_param")
        return cls(section.pin_memory, getattr(section, "ratio", 1.0), swap, section.buffer_count)

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Host memory that the device copies to and from."""
        return streams_for().host_empty(numel, dtype, self.pinned)

    def cut(self, layout: Layout, rank: int) -> int:
        """How much of a rank's shard, from its start, is updated on the host. No parameter's range is split."""
        if self.ratio == 1:
            return layout.width
        if layout not in self._cuts:
            self._owed += self.ratio * layout.width
            starts = [layout.owned(index, rank)[2] for index in range(len(layout.sizes))]
            self._cuts[layout] = min([layout.width, *starts, 0], key=lambda edge: abs(edge - self._owed))
            self._owed -= self._cuts[layout]
        return self._cuts[layout]

    def hosts(self, layout: Layout, rank: int, position: int) -> bool:
        """Whether the range that begins at `position` of a rank's shard is updated on the host."""
        return self.ratio == 1 or position < self.cut(layout, rank)
