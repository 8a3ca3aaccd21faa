"""Starts torch's default process group, however the process was launched."""

import contextlib
import datetime
import os
import resource
import socket
import threading
from collections.abc import Iterator

import torch
import torch.distributed as dist

from deepspeed._utils.logging import logger, warn_once
from deepspeed._utils.timeouts import LONGEST_TIMEOUT, default_timeout, stall_seconds
from deepspeed.accelerator import get_accelerator
from deepspeed.accelerator.real_accelerator import unused_accelerator

from .addresses import interface_for_gloo
from .discovery import discover_rank, refuse_to_run_alone

_SPARE_DESCRIPTORS = 512  # For NCCL, the host channel, data loaders and the program's files.
_named_index: int | None = None  # The device that the program has asked for by number, if any.


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: datetime.timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Start the default group unless it is running. A process that no launcher started is a group of one.

    Under a starter that is not understood, this raises.

    Args:
        dist_backend: torch's name for the backend. By default it is NCCL on GPUs, and gloo on CPUs.
        auto_mpi_discovery: Under mpirun or srun, take the rank from there.
        distributed_port: The port at which the ranks meet, unless `MASTER_PORT` is set.
        verbose: Log the backend and the number of ranks.
        timeout: It bounds every wait for another rank. It defaults to `DEEPSPEED_TIMEOUT` minutes, or else to 30.
        init_method: torch's URL for how the ranks meet. By default they go by the environment.
        dist_init_required: False makes it an error if the program has not started the group by itself.
        rank: By default, `RANK`.
        world_size: By default, `WORLD_SIZE`.
    """
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise RuntimeError("dist_init_required is False, but torch.distributed has not been initialised")
    if auto_mpi_discovery and init_method is None:
        discover_rank(distributed_port, required=world_size < 1)
    elif world_size < 1:
        refuse_to_run_alone()
    rank = rank if rank >= 0 else int(os.environ.get("RANK", -1))
    world_size = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", 1))
    if rank < 0 and world_size > 1:
        raise RuntimeError(f"the world size is {world_size}, but RANK is not set; start the script with `deepspeed`")
    alone = world_size == 1 and init_method is None and "MASTER_ADDR" not in os.environ
    if not alone:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    if world_size == 1:  # Clients read these.
        for name, value in (("RANK", "0"), ("LOCAL_RANK", "0"), ("WORLD_SIZE", "1")):
            os.environ.setdefault(name, value)
    allow_descriptors(world_size)
    backend = prepare_backend(dist_backend, world_size)
    device = select_device()
    several_gpus = "nccl" in backend.lower() and world_size > 1 and device.type == "cuda"
    if several_gpus:
        _order_communicators()
    timeout = min(timeout or default_timeout(), LONGEST_TIMEOUT)
    with _explained_if_slow(rank, world_size, init_method, stall_seconds(timeout)):
        dist.init_process_group(
            backend,
            init_method=init_method,
            store=dist.HashStore() if alone else None,
            timeout=timeout,
            rank=max(rank, 0),
            world_size=world_size,
            device_id=device if several_gpus and _may_bind(device) else None,
        )
    if verbose:
        logger.debug("rank %d of %d started on %s", dist.get_rank(), world_size, backend)


@contextlib.contextmanager
def _explained_if_slow(rank: int, world_size: int, init_method: str | None, seconds: float) -> Iterator[None]:
    """torch waits for a missing rank in silence, so the first rank of each node says what it is waiting for."""
    if world_size == 1 or not seconds or os.environ.get("LOCAL_RANK", "0") != "0":
        yield
        return
    place = init_method or f"{os.environ.get('MASTER_ADDR')}:{os.environ['MASTER_PORT']}"
    message = (
        f"rank {rank} on {socket.gethostname()} has waited {seconds:g} s for {world_size} ranks to meet at {place}. "
        "Some have not started, or cannot reach that address. Run `ds_report --cluster` to see which"
    )
    timer = threading.Timer(seconds, logger.warning, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def descriptors_needed(world_size: int) -> int:
    """The first rank has a connection from every rank to its store, and one to every rank in a gloo group."""
    return 2 * world_size + _SPARE_DESCRIPTORS


def allow_descriptors(world_size: int) -> None:
    """Raise this process's limit on open files, which is often 1,024, as far as a job of that size needs and may."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = descriptors_needed(world_size)
    if 0 <= soft < needed:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else hard, hard))


def prepare_backend(backend: str | None, world_size: int) -> str:
    """Choose a backend unless one is given, and set what it needs in order to connect."""
    backend = backend or _default_backend(world_size)
    master = os.environ.get("MASTER_ADDR")
    needs_interface = world_size > 1 and "gloo" in backend.lower() and "GLOO_SOCKET_IFNAME" not in os.environ
    if master and needs_interface and (interface := interface_for_gloo(master, world_size)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    return backend


def _may_bind(device: torch.device) -> bool:
    """Whether to tie the groups to `device`, so that NCCL connects when a group is made and not in mid-step."""
    if torch.__version__ < "2.7.1":  # Making a subgroup can then hang.
        return False
    # Without LOCAL_RANK, the device is only torch's default, which the program may yet change.
    return "LOCAL_RANK" in os.environ and _named_index in (None, device.index)


def _order_communicators() -> None:
    """Kernels of several communicators overlap on one GPU, which NCCL promises to be safe only with this setting.

    Before CUDA 12.3 the setting would make them run one at a time.
    """
    if torch.version.cuda and tuple(map(int, torch.version.cuda.split(".")[:2])) >= (12, 3):
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")


def _default_backend(world_size: int) -> str:
    accelerator = get_accelerator()
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    backend = accelerator.communication_backend_name()
    # This node would wait in gloo for the sound ones, which wait in NCCL.
    several_nodes = world_size > int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    if backend == "gloo" and several_nodes and (reason := unused_accelerator()):
        raise RuntimeError(f"{reason}. To train on the CPUs of all nodes, set DS_ACCELERATOR=cpu")
    # Only the launcher can tell ranks that share a GPU from ranks that each see one of their own.
    if backend == "nccl" and os.environ.get("DS_SHARED_GPUS") == "1":
        warn_once(f"{ranks} ranks share {accelerator.device_count()} GPU(s), which NCCL refuses: using gloo, slowly")
        return "gloo"
    return backend


def select_device(index: int | None = None) -> torch.device:
    """Make this rank's device current, and return it.

    Without an `index`, a device that the program has already made current is kept. Otherwise LOCAL_RANK decides.
    """
    global _named_index
    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        return torch.device("cpu")
    if index is not None:
        _named_index = index
    else:
        # LOCAL_RANK can exceed the count when each rank sees only its own GPU, or when gloo ranks share one.
        index = accelerator.current_device() or int(os.environ.get("LOCAL_RANK", 0)) % accelerator.device_count()
    accelerator.set_device(index)
    return torch.device(accelerator.device_name(index))
