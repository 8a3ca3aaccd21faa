"""`Init`, which shards a model while it is built, and `GatheredParameters`, which makes parameters full again.

The code is in `deepspeed/_sharding`.
"""

import enum
from collections.abc import Callable
from typing import Any

import torch

from deepspeed._comm.startup import init_distributed
from deepspeed._sharding import (
    GatheredParameters,
    Init,
    Tables,
    ZeroParamStatus,
    gather_rows,
    original_of,
    register_external_parameter,
    unwrap_model_for_generation,
)
from deepspeed.accelerator import get_accelerator

__all__ = [
    "GatheredParameters",
    "Init",
    "ZeroParamStatus",
    "ZeroParamType",
    "gather_rows",
    "get_accelerator",
    "init_distributed",
    "register_external_parameter",
    "restore_init_context",
    "shutdown_init_context",
    "unregister_external_parameter",
    "unwrap_model_for_generation",
    "zero_wrapper_for_fp_tensor_constructor",
]

# Around every Init, transformers replaces the function below by one that treats this constructor apart, so that rotary
# tables stay in fp32.
_orig_torch_arange = torch.arange


def zero_wrapper_for_fp_tensor_constructor(fn: Callable[..., Any], *_: Any, **__: Any) -> Callable[..., Any]:
    """Return `fn` itself. If a client's replacement returns anything else, `Init` leaves the dtype of `fn` alone.

    Args:
        fn: One of torch's functions that make a tensor.
    """
    return fn


def _is_exempt(factory: Callable[..., Any]) -> bool:
    return zero_wrapper_for_fp_tensor_constructor(factory, None, None) is not factory


Tables.is_exempt = _is_exempt


class ZeroParamType(enum.Enum):
    """Upstream's kinds of parameter. `param.ds_status` tells whether one is gathered."""

    NORMAL = 1
    PARTITIONED = 2
    REMOTE = 3


def shutdown_init_context() -> None:
    """Leave the parameters that are made from now on whole, although an `Init` block is open."""
    Init.pause(True)


def restore_init_context() -> None:
    """Undo `shutdown_init_context`."""
    Init.pause(False)


def unregister_external_parameter(module: torch.nn.Module, parameter: torch.nn.Parameter) -> None:
    """Undo `register_external_parameter`. The parameter still gathers wherever torch computes with it.

    Args:
        module, parameter: The pair that was registered.
    """
    known = vars(module).get("_ds_external", [])
    others = [other for other in known if other is not original_of(parameter)]
    if len(others) == len(known):
        raise RuntimeError(f"this parameter is not registered as external to the {type(module).__name__}")
    known[:] = others
