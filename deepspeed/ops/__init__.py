"""Optimizers and reductions with compiled kernels. Each part loads on first use."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name == "__compatible_ops__":
        from deepspeed.ops.op_builder import ALL_OPS, AsyncIOBuilder

        return {builder.name: builder.is_compatible() for builder in (*ALL_OPS.values(), AsyncIOBuilder())}
    if name in ("adagrad", "adam", "aio", "lamb", "lion", "muon", "norm", "op_builder", "optimizer"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
