"""Reuses CPU buffers, since fresh pages cost more than the copy that fills them. CUDA's allocator does this itself."""

from collections.abc import Callable

import torch

from deepspeed._utils.torch_internals import tensors_on

_SMALL = 1 << 16  # malloc recycles blocks below this size well.
_MOST_BLOCKS = 32


def _private_block(nbytes: int) -> torch.UntypedStorage:
    return torch.UntypedStorage(nbytes, device="cpu")


class Pool:
    """A block is free when no tensor lies on it. Nothing is handed back, so nothing can be reused too early."""

    def __init__(self, allocate: Callable[[int], torch.UntypedStorage] = _private_block) -> None:
        self._allocate = allocate
        self._blocks: list[torch.UntypedStorage] = []  # Smallest first.

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        nbytes = numel * dtype.itemsize
        block = self._block(nbytes) if nbytes >= _SMALL else None
        if block is None:
            return torch.empty(numel, dtype=dtype, device="cpu")
        return torch.empty(0, dtype=dtype, device="cpu").set_(block, 0, (numel,), (1,))

    def _block(self, nbytes: int) -> torch.UntypedStorage | None:
        outgrown = None
        for block in self._blocks:
            if not tensors_on(block):
                if block.nbytes() >= nbytes:
                    return block
                outgrown = block
        self._blocks = [block for block in self._blocks if block is not outgrown]
        if len(self._blocks) == _MOST_BLOCKS:
            return None
        block = self._allocate(nbytes)
        self._blocks = sorted([*self._blocks, block], key=torch.UntypedStorage.nbytes)
        return block

    def clear(self) -> None:
        self._blocks = []
