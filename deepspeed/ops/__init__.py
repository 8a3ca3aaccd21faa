"""Optimizers and reductions with compiled kernels. Each part loads on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deepspeed.ops import adagrad as adagrad
    from deepspeed.ops import adam as adam
    from deepspeed.ops import aio as aio
    from deepspeed.ops import deepspeed4science as deepspeed4science
    from deepspeed.ops import lamb as lamb
    from deepspeed.ops import lion as lion
    from deepspeed.ops import muon as muon
    from deepspeed.ops import norm as norm
    from deepspeed.ops import op_builder as op_builder
    from deepspeed.ops import optimizer as optimizer

_PARTS = ("adagrad", "adam", "aio", "deepspeed4science", "lamb", "lion", "muon", "norm", "op_builder", "optimizer")


def __getattr__(name: str) -> Any:
    if name == "__compatible_ops__":
        from deepspeed.ops.op_builder import ALL_OPS, AsyncIOBuilder

        return {builder.name: builder.is_compatible() for builder in (*ALL_OPS.values(), AsyncIOBuilder())}
    if name in _PARTS:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
