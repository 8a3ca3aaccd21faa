"""Asynchronous file I/O for tensors. It needs no compiler and no libaio."""

from types import ModuleType

from . import handle
from .handle import aio_handle, aio_read, aio_write

__all__ = ["AsyncIOBuilder", "aio_handle", "aio_read", "aio_write"]


class AsyncIOBuilder:
    """Programs reach the op through a builder, although there is nothing to build."""

    NAME = name = "async_io"

    def is_compatible(self, verbose: bool = False) -> bool:
        return True

    def is_installed(self) -> bool:
        return True

    def load(self, verbose: bool = False) -> ModuleType:
        return handle
