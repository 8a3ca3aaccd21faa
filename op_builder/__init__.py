"""Builds the kernels in csrc/. Installed as deepspeed.ops.op_builder.

setup.py imports this folder too, so it imports nothing from deepspeed, and torch only when a library is looked up.
"""

import importlib
from typing import Any

from .builder import OpBuilder
from .cpu import CPUAdagradBuilder, CPUAdamBuilder, CPULionBuilder
from .cuda import FusedAdamBuilder, FusedLambBuilder, FusedLionBuilder
from .toolchain import BuildError

ALL_OPS: dict[str, OpBuilder] = {
    builder.NAME: builder()
    for builder in (CPUAdamBuilder, CPUAdagradBuilder, CPULionBuilder, FusedAdamBuilder, FusedLionBuilder)
}

__all__ = [
    "ALL_OPS",
    "BuildError",
    "CPUAdagradBuilder",
    "CPUAdamBuilder",
    "CPULionBuilder",
    "FusedAdamBuilder",
    "FusedLambBuilder",
    "FusedLionBuilder",
    "OpBuilder",
]


def __getattr__(name: str) -> Any:
    if name == "AsyncIOBuilder":  # It has nothing to build, so it lives with its op.
        return importlib.import_module("deepspeed.ops.aio").AsyncIOBuilder
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
