"""Builds a model on a given device and in a given dtype."""

import contextlib
from typing import Any

import torch


class OnDevice:
    """A `with` block in which new tensors have another default device and dtype.

    Args:
        dtype: The default floating-point dtype.
        device: The default device. On "meta", a model takes no memory.
        enabled: If false, the block does nothing.
    """

    def __init__(self, dtype: torch.dtype, device: str | torch.device = "meta", enabled: bool = True) -> None:
        self._dtype = dtype
        self._device = torch.device(device)
        self._enabled = enabled
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> None:
        if self._enabled:
            before = torch.get_default_dtype()
            torch.set_default_dtype(self._dtype)
            self._exits.callback(torch.set_default_dtype, before)
            self._exits.enter_context(self._device)

    def __exit__(self, *_: Any) -> None:
        self._exits.close()
