"""The command and the environment of each rank of a node."""

import errno
import socket
from collections.abc import Mapping

from .child import Child
from .errors import LaunchError
from .hardware import device_mask, gpu_count, mask_name, share_cores, thread_count
from .job import Job


def port_is_taken(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # As torch does: a closed connection is no bar.
        try:
            probe.bind(("", port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False


def plan_ranks(job: Job, node_rank: int, env: Mapping[str, str], only: int | None = None) -> list[Child]:
    """The node's ranks, or `only` one of them, on top of the environment `env`."""
    node = job.nodes[node_rank]
    ranks = job.ranks_of(node_rank)
    # Otherwise the other ranks would join whichever job holds the port.
    if node_rank == 0 and not only and port_is_taken(job.master_port):
        raise LaunchError(f"port {job.master_port} is in use on {node.host}; choose another with --master_port")
    shared = {
        **env,
        "MASTER_ADDR": job.master_addr,
        "MASTER_PORT": str(job.master_port),
        "WORLD_SIZE": str(job.world_size),
        "LOCAL_SIZE": str(len(ranks)),
        "LOCAL_WORLD_SIZE": str(len(ranks)),
        "CROSS_RANK": str(node_rank),
        "CROSS_SIZE": str(len(job.nodes)),
    }
    # With --gpus-per-task=1, Slurm has already given each rank a GPU of its own.
    if only is None or env.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2] != "1":
        if (mask := device_mask(node, env)) is not None:
            shared[mask_name(env)] = mask
        elif len(job.nodes) == 1 and gpu_count(env):  # Too few GPUs. NCCL refuses two ranks on one, so they use gloo.
            shared.setdefault("DS_SHARED_GPUS", "1")
    shares = share_cores(len(ranks), job.core_list) if job.bind_cores else None
    children = []
    for local_rank, rank in enumerate(ranks):
        cpus = shares[local_rank] if shares else None
        threads = env.get("OMP_NUM_THREADS") or str(thread_count(len(ranks), cpus))
        flag = [f"--local_rank={local_rank}"] if job.pass_local_rank else []
        child = Child(
            name=f"rank {rank} on {node.host}",
            command=[*job.program, *flag, *job.arguments],
            env={**shared, "RANK": str(rank), "LOCAL_RANK": str(local_rank), "OMP_NUM_THREADS": threads},
            cpus=cpus,
            log=job.log_prefix and f"{job.log_prefix}_rank{rank}.log",
        )
        if only in (None, rank):
            children.append(child)
    return children
