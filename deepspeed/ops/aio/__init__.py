"""Asynchronous file I/O for tensors. It needs no compiler and no libaio."""

from types import ModuleType

from . import handle
from .handle import aio_handle, aio_read, aio_write

__all__ = ["AsyncIOBuilder", "aio_handle", "aio_read", "aio_write"]


class AsyncIOBuilder:
    """Programs reach the op through a builder, although there is nothing to build."""

    NAME = name = "async_io"

    def is_compatible(self, verbose: bool = False) -> bool:
        """True, since there is nothing to build.

        Args:
            verbose: It has no effect.
        """
        return True

    def is_installed(self) -> bool:
        """True, since there is nothing to build."""
        return True

    def load(self, verbose: bool = False) -> ModuleType:
        """The module that has `aio_handle`, `aio_read` and `aio_write`.

        Args:
            verbose: It has no effect.
        """
        return handle
