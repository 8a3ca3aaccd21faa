"""Finds this process's rank under mpirun or srun. Imports no torch."""

import os
import re
import socket
from typing import NamedTuple


class _Place(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_size: int


_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # Hydra: MPICH, Intel MPI and MVAPICH
)
_SRUN_VARIABLES = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers the batch script and salloc's shell from here.


def discover_rank(port: int) -> bool:
    """Under mpirun or srun, set the variables that torch.distributed reads, keeping any that are set.

    Returns False, and changes nothing, if the process already has its rank or runs under neither.
    """
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return False
    # MPI comes first: inside an allocation, mpirun starts its daemons with srun, and ranks inherit their variables.
    mpi = _place_under_mpi()
    place = mpi or _place_under_srun()
    if not place:
        return False
    found = {
        "RANK": place.rank,
        "WORLD_SIZE": place.world_size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_size,
        "MASTER_ADDR": os.environ.get("MASTER_ADDR") or _master_address(place, under_mpi=bool(mpi)),
        "MASTER_PORT": port,
    }
    os.environ.update({name: str(value) for name, value in found.items() if not os.environ.get(name)})
    return True


def _place_under_mpi() -> _Place | None:
    for names in _MPI_VARIABLES:
        if all(name in os.environ for name in names):
            return _Place(*(int(os.environ[name]) for name in names))
    return None


def _place_under_srun() -> _Place | None:
    env = os.environ
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but belongs to no ordinary step.
    if not all(name in env for name in _SRUN_VARIABLES) or int(env.get("SLURM_STEP_ID", 0)) >= _FIRST_SPECIAL_STEP:
        return None
    # Under `srun --pty bash`, the other tasks are idle shells that would never join the group.
    if "SLURM_PTY_PORT" in env and env.get("SLURM_JOB_NAME") in ("bash", "sh", "zsh", "fish", "interactive"):
        return None
    tasks = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"]):  # As in "4(x2),3".
        tasks += [int(count)] * int(repeats or 1)
    rank, world_size, local_rank = (int(env[name]) for name in _SRUN_VARIABLES[:3])
    return _Place(rank, world_size, local_rank, tasks[int(env.get("SLURM_NODEID", 0))])


def _master_address(place: _Place, under_mpi: bool) -> str:
    if place.local_size == place.world_size:
        return "127.0.0.1"
    if under_mpi:
        return _ask_rank_zero()
    # Rank 0 is on the first host of a list such as "gpu[07-09,12],login1".
    nodes = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))
    if not nodes:
        raise RuntimeError("srun did not set SLURM_STEP_NODELIST; set MASTER_ADDR to the address of rank 0's node")
    return nodes.split(",")[0]


def _ask_rank_zero() -> str:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise RuntimeError(
            "this job spans several nodes, and mpirun does not say where rank 0 is. Pass MASTER_ADDR to every rank "
            "(OpenMPI: -x MASTER_ADDR=HOST; MPICH, MVAPICH, Intel MPI: -genv MASTER_ADDR HOST), or install mpi4py"
        ) from error
    return MPI.COMM_WORLD.bcast(socket.gethostname(), root=0)
