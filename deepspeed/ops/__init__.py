"""Optimizers and reductions with compiled kernels. Each part loads on first use."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name == "__compatible_ops__":
        from deepspeed.ops.op_builder import ALL_OPS

        return {op: builder.is_compatible() for op, builder in ALL_OPS.items()}
    if name in ("adagrad", "adam", "lion", "norm", "op_builder", "optimizer"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
