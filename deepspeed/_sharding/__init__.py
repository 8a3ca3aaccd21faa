"""ZeRO: the sharding of weights, gradients and optimizer state. docs/architecture.md explains how it works.

The rest of the package imports the core only from here. An engine drives it through `Sharding`, and a checkpoint reads
and writes the ranges that each `ShardedParameter` names.
"""

from . import shards as shards
from .all_experts import AllExperts, load_unsharded_experts
from .dispatch import standing_for
from .facade import Sharding, sharding_of
from .fragments import holds_gradient
from .gathered import (
    GatheredParameters,
    flush_parameters,
    gather_rows,
    made_plain,
    register_external_parameter,
    unwrap_model_for_generation,
)
from .init import Init
from .layout import runs
from .mesh import STAGES, Placement
from .offload.swap import Swap, SwapError, read_swapped, swap_of, write_swapped
from .optim.inner import family_of, state_tables
from .optim.loss_scaler import DynamicLossScaler, LossScaler, autocast_dtype
from .optim.shardable import ZERO_SUPPORTED_OPTIMIZERS, ZeRORuntimeException, is_zero_param
from .optim.update import Updater
from .packer import came_late
from .parameter import (
    ShardedParameter,
    ZeroParamStatus,
    check_loaded,
    full_values,
    numel_of,
    original_of,
    record_of,
    records_of,
    shape_of,
)
from .tables import Tables, place_buffers
from .window import Window

__all__ = [
    "STAGES",
    "ZERO_SUPPORTED_OPTIMIZERS",
    "AllExperts",
    "DynamicLossScaler",
    "GatheredParameters",
    "Init",
    "LossScaler",
    "Placement",
    "ShardedParameter",
    "Sharding",
    "Swap",
    "SwapError",
    "Tables",
    "Updater",
    "Window",
    "ZeRORuntimeException",
    "ZeroParamStatus",
    "autocast_dtype",
    "came_late",
    "check_loaded",
    "family_of",
    "flush_parameters",
    "full_values",
    "gather_rows",
    "holds_gradient",
    "is_zero_param",
    "load_unsharded_experts",
    "made_plain",
    "numel_of",
    "original_of",
    "read_swapped",
    "place_buffers",
    "record_of",
    "records_of",
    "register_external_parameter",
    "runs",
    "shape_of",
    "sharding_of",
    "standing_for",
    "state_tables",
    "swap_of",
    "unwrap_model_for_generation",
    "write_swapped",
]
