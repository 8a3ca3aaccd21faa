"""Upstream's path for `deepspeed._comm.collectives`, which stands in for torch.distributed."""

import sys

from deepspeed._comm import collectives
from deepspeed._comm.collectives import (
    TORCH_DISTRIBUTED_DEFAULT_PORT,
    P2POp,
    TorchBackend,
    all_gather_coalesced,
    all_reduce_coalesced,
    allgather_fn,
    configure,
    get_all_ranks_from_group,
    get_comm_operation_count,
    get_global_rank,
    get_local_rank,
    get_local_rank_from_launcher,
    get_logged_comm_ops,
    get_world_group,
    get_world_rank_from_launcher,
    get_world_size_from_launcher,
    has_all_gather_into_tensor,
    has_all_reduce_coalesced,
    has_coalescing_manager,
    has_comm_data,
    has_reduce_scatter_tensor,
    inference_all_reduce,
    init_distributed,
    initialize_mesh_device,
    log_summary,
    mpi_discovery,
    reduce_scatter_fn,
    reset_log,
)
from deepspeed._comm.collectives import __getattr__ as __getattr__
from deepspeed._paths import alias

__all__ = [
    "P2POp",
    "TORCH_DISTRIBUTED_DEFAULT_PORT",
    "TorchBackend",
    "all_gather_coalesced",
    "all_reduce_coalesced",
    "allgather_fn",
    "configure",
    "get_all_ranks_from_group",
    "get_comm_operation_count",
    "get_global_rank",
    "get_local_rank",
    "get_local_rank_from_launcher",
    "get_logged_comm_ops",
    "get_world_group",
    "get_world_rank_from_launcher",
    "get_world_size_from_launcher",
    "has_all_gather_into_tensor",
    "has_all_reduce_coalesced",
    "has_coalescing_manager",
    "has_comm_data",
    "has_reduce_scatter_tensor",
    "inference_all_reduce",
    "init_distributed",
    "initialize_mesh_device",
    "log_summary",
    "mpi_discovery",
    "reduce_scatter_fn",
    "reset_log",
]

# Clients import the same names from `deepspeed.comm.comm` too.
vars(collectives)["comm"] = sys.modules[f"{__name__}.comm"] = collectives
alias(__name__, "deepspeed._comm.collectives")
