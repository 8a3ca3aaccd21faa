"""`Init`, which shards a model while it is built, and `GatheredParameters`, which makes parameters full again.

The code is in `deepspeed/_sharding`.
"""

from collections.abc import Callable
from typing import Any

import torch

from deepspeed._comm.startup import init_distributed
from deepspeed._sharding import (
    GatheredParameters,
    Init,
    ZeroParamStatus,
    gather_rows,
    register_external_parameter,
    unwrap_model_for_generation,
)
from deepspeed.accelerator import get_accelerator

__all__ = [
    "GatheredParameters",
    "Init",
    "ZeroParamStatus",
    "gather_rows",
    "get_accelerator",
    "init_distributed",
    "register_external_parameter",
    "unwrap_model_for_generation",
    "zero_wrapper_for_fp_tensor_constructor",
]

# transformers swaps these two around every Init, to stop it from changing the dtype of torch.arange. This Init
# replaces none of torch's constructors, so the swap has nothing to undo, but the names have to exist.
_orig_torch_arange = torch.arange


def zero_wrapper_for_fp_tensor_constructor(fn: Callable[..., Any], *_: Any, **__: Any) -> Callable[..., Any]:
    return fn
