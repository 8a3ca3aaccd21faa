"""Stands in for torch.distributed: any name that is not defined here is torch's own."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from deepspeed._absent import why_absent
from deepspeed._utils.logging import logger
from deepspeed.accelerator import get_accelerator

from .discovery import discover_rank
from .keywords import with_upstreams_keywords
from .logger import OPERATIONS, comms_logger, logged
from .startup import init_distributed as init_distributed

TORCH_DISTRIBUTED_DEFAULT_PORT = 29500

# Newer torch warns about the names on the left, which clients still use.
_RENAMED = {
    "all_gather_into_tensor": "all_gather_single",
    "reduce_scatter_tensor": "reduce_scatter_single",
}


def torch_name(name: str) -> str:
    """What the installed torch calls an operation."""
    return _RENAMED[name] if name in _RENAMED and hasattr(dist, _RENAMED[name]) else name


def _logged_operation(name: str) -> Callable[..., Any]:
    return with_upstreams_keywords(name, logged(name, torch_name(name)))


_LOGGED = {name: _logged_operation(name) for name in OPERATIONS}
_LOGGED |= {new: _LOGGED[name] for name, new in _RENAMED.items()}

allgather_fn = _LOGGED["all_gather_into_tensor"]
reduce_scatter_fn = _LOGGED["reduce_scatter_tensor"]
inference_all_reduce = _LOGGED["all_reduce"]


def __getattr__(name: str) -> Any:
    if name.startswith("__") or not hasattr(dist, name):
        reason = why_absent(f"deepspeed.comm.{name}")
        raise AttributeError(reason or f"module 'deepspeed.comm' has no attribute {name!r}")
    if name in ("isend", "irecv") and not comms_logger.enabled:  # torch's own P2POp accepts no stand-in for them.
        return getattr(dist, name)
    return _LOGGED.get(name) or getattr(dist, name)


def P2POp(op: Callable[..., Any], *args: Any, **kwargs: Any) -> dist.P2POp:
    """torch's `P2POp`, which here also takes this module's `isend` and `irecv`.

    torch recognises those two by identity, so their logged wrappers are replaced by its own functions.

    Args:
        op: `isend` or `irecv`.
        *args, **kwargs: The tensor, the peer and the other arguments of torch's class.
    """
    originals = {_LOGGED["isend"]: dist.isend, _LOGGED["irecv"]: dist.irecv}
    return dist.P2POp(originals.get(op, op), *args, **kwargs)


def configure(
    deepspeed_config: Any = None,
    enabled: bool | None = None,
    prof_all: bool | None = None,
    prof_ops: Iterable[str] | None = None,
    verbose: bool | None = None,
    debug: bool | None = None,
) -> None:
    """Set up the comms logger from a parsed config that switches it on, and then from the other arguments.

    Args:
        deepspeed_config: A `DeepSpeedConfig`, whose `comms_logger` section is read.
        enabled: Switch the logger on or off. Here and below, None leaves the setting as it is.
        prof_all: Record every operation.
        prof_ops: Otherwise, the names of the operations to record.
        verbose: Print each call as it ends.
        debug: Add the caller's name to the name of each record.
    """
    if deepspeed_config is not None and deepspeed_config.comms_logger.enabled:
        configure(**deepspeed_config.comms_logger.model_dump())
    names = prof_ops
    if prof_ops:
        names = [prof_ops] if isinstance(prof_ops, str) else list(prof_ops)
    given = {"enabled": enabled, "prof_all": prof_all, "prof_ops": names, "verbose": verbose, "debug": debug}
    vars(comms_logger).update({name: value for name, value in given.items() if value is not None})


def log_summary(show_straggler: bool = False, return_dict: bool = False) -> Any:
    """Print, on rank 0, the calls that the comms logger has recorded there.

    Args:
        show_straggler: Also show how long ranks waited for one another. Every rank must then call this.
        return_dict: Also return the figures.
    """
    return comms_logger.log_all(show_straggler=show_straggler, return_dict=return_dict)


reset_log = comms_logger.reset_data
has_comm_data = comms_logger.has_data
get_comm_operation_count = comms_logger.get_total_operations
get_logged_comm_ops = comms_logger.get_operation_names


def has_all_gather_into_tensor() -> bool:
    """Every supported torch has this feature, and the three that share this function below."""
    return True


has_all_reduce_coalesced = has_coalescing_manager = has_reduce_scatter_tensor = has_all_gather_into_tensor


def get_local_rank() -> int:
    """This process's place among the ranks of its node, from `LOCAL_RANK`. It is 0 without a launcher."""
    return int(os.environ.get("LOCAL_RANK", 0))


def get_world_group() -> dist.ProcessGroup:
    """The process group of all ranks. It raises before `init_distributed`."""
    if dist.group.WORLD is None:
        raise RuntimeError("there is no process group yet: call deepspeed.init_distributed() first")
    return dist.group.WORLD


def get_global_rank(group: dist.ProcessGroup | None = None, group_rank: int = 0) -> int:
    """The rank, among all, of a member of a group.

    Args:
        group: The process group. By default it is that of all ranks.
        group_rank: The member's place in that group.
    """
    return dist.get_global_rank(group or get_world_group(), group_rank)


def get_all_ranks_from_group(group: dist.ProcessGroup | None = None) -> list[int]:
    """The global ranks of a group's members.

    Args:
        group: The process group. By default it is that of all ranks.
    """
    return dist.get_process_group_ranks(group or get_world_group())


class _Works(list):
    """The handle of several collectives."""

    def wait(self) -> bool:
        return all([work.wait() for work in self])


def all_gather_coalesced(
    output_tensors: Sequence[Any],
    input_tensors: Sequence[Any],
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    """Gather each input into one flat output. Outputs that are lists, one for each rank, go to torch's function.

    Args:
        output_tensors: For each input, a tensor with room for that of every rank.
        input_tensors: This rank's tensors.
        group: The process group. By default it is that of all ranks.
        async_op: Return at once, with a handle whose `wait()` finishes the operation.
    """
    if any(isinstance(output, list) for output in output_tensors):
        return dist.all_gather_coalesced(output_tensors, input_tensors, group, async_op)
    pairs = list(zip(output_tensors, input_tensors, strict=True))
    works = _Works(allgather_fn(output, each, group=group, async_op=async_op) for output, each in pairs)
    return works if async_op else None


def all_reduce_coalesced(
    tensors: Sequence[Any],
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    prof: bool = False,
    log_name: str = "all_reduce",
    debug: Any = None,
) -> Any:
    """Reduce each tensor in place.

    Args:
        tensors: This rank's tensors.
        op: A `ReduceOp`.
        group: The process group. By default it is that of all ranks.
        async_op: Return at once, with a handle whose `wait()` finishes the operation.
        prof: Have the comms logger record these calls.
        log_name: The name under which it records them.
        debug: It has no effect.
    """
    reduce = _LOGGED["all_reduce"]
    works = _Works(reduce(each, op, group, async_op, prof=prof, log_name=log_name) for each in tensors)
    return works if async_op else None


def initialize_mesh_device(mesh_shape: Sequence[int], mesh_dim_names: Sequence[str]) -> DeviceMesh:
    """Collective. torch's device mesh of all ranks, on this job's kind of device.

    Args:
        mesh_shape: The size of each axis. Their product is the number of ranks.
        mesh_dim_names: The name of each axis.
    """
    get_world_group()
    return init_device_mesh(get_accelerator().device_name(), tuple(mesh_shape), mesh_dim_names=tuple(mesh_dim_names))


def mpi_discovery(distributed_port: int = TORCH_DISTRIBUTED_DEFAULT_PORT, verbose: bool = True) -> None:
    """Under mpirun or srun, set the variables that torch.distributed reads.

    Args:
        distributed_port: The port on the first rank's node at which the ranks meet, unless `MASTER_PORT` is set.
        verbose: Log the rank that was found.
    """
    discover_rank(distributed_port)
    if "RANK" not in os.environ:
        raise RuntimeError("mpi_discovery() found no rank: this process was started by neither mpirun nor srun")
    if verbose:
        logger.info(f"this is rank {os.environ['RANK']} of {os.environ['WORLD_SIZE']}")


def _from_launcher(name: str, under_mpi: str, alone: int) -> int:
    return int(os.environ.get(name) or os.environ.get(under_mpi) or alone)


def get_local_rank_from_launcher() -> int:
    """The rank within the node. Like the two below, it needs no process group."""
    return _from_launcher("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", 0)


def get_world_rank_from_launcher() -> int:
    """The rank within the job."""
    return _from_launcher("RANK", "OMPI_COMM_WORLD_RANK", 0)


def get_world_size_from_launcher() -> int:
    """The number of ranks in the job."""
    return _from_launcher("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", 1)


class TorchBackend:
    """This module as an object. Making one starts the default process group, if there is none.

    Args:
        backend: `init_distributed`'s `dist_backend`.
        timeout, init_method, rank, world_size: As in `init_distributed`.
        name: It becomes the attribute `name`.
    """

    def __init__(
        self, backend: str, timeout: Any, init_method: Any, rank: int = -1, world_size: int = -1, name: str = "torch"
    ) -> None:
        self.name = name
        init_distributed(backend, timeout=timeout, init_method=init_method, rank=rank, world_size=world_size)

    def __getattr__(self, name: str) -> Any:
        return globals().get(name) or __getattr__(name)

    @staticmethod
    def get_all_gather_function() -> Callable[..., Any]:
        """The all-gather into one flat tensor."""
        return allgather_fn

    @staticmethod
    def get_reduce_scatter_function() -> Callable[..., Any]:
        """The reduce-scatter of one flat tensor."""
        return reduce_scatter_fn
