"""Finds this process's rank under mpirun or srun, and refuses to run alone under any other starter."""

import datetime
import os
import re
import socket
from typing import Any, NamedTuple


class _Place(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_size: int


_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # Hydra: MPICH, Intel MPI and MVAPICH
    ("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"),  # Cray PALS
)
_SRUN_VARIABLES = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers the batch script and salloc's shell from here.
# A variable in which a starter numbers its processes, and the one in which it counts them, if it has one.
_SIGNS_OF_A_STARTER = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_RANK": "MV2_COMM_WORLD_SIZE",
    "FLUX_TASK_RANK": "FLUX_JOB_SIZE",
    "JSM_NAMESPACE_RANK": "JSM_NAMESPACE_SIZE",
    "HOROVOD_RANK": "HOROVOD_SIZE",
    "MPIRUN_RANK": "MPIRUN_NPROCS",
    "MP_CHILD": "MP_PROCS",
    "PMI_RANK": "PMI_SIZE",
    "PMI_ID": "PMI_SIZE",
    "PALS_RANKID": "PMI_SIZE",
    "ALPS_APP_PE": "PMI_SIZE",
    "PMIX_RANK": "PMI_SIZE",
}
_MEETING_TIMEOUT = datetime.timedelta(minutes=10)
_meetings: list[Any] = []  # A store's server must outlive this rank's own use of it, since other ranks may come later.


def discover_rank(port: int, *, required: bool = True) -> bool:
    """Under mpirun or srun, set the variables that torch.distributed reads, keeping any that are set.

    Returns False, and changes nothing, if the process already has its rank or no starter started it.
    If the rank is `required`, raises RuntimeError under a starter whose variables we cannot read.
    """
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return False
    # MPI comes first: inside an allocation, mpirun starts its daemons with srun, and ranks inherit their variables.
    mpi = _place_under_mpi()
    place = mpi or _place_under_srun()
    if not place:
        if required:
            refuse_to_run_alone()
        return False
    found = {
        "RANK": place.rank,
        "WORLD_SIZE": place.world_size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_size,
        "MASTER_ADDR": os.environ.get("MASTER_ADDR") or _master_address(place, port, under_mpi=bool(mpi)),
        "MASTER_PORT": port,
    }
    os.environ.update({name: str(value) for name, value in found.items() if not os.environ.get(name)})
    return True


def refuse_to_run_alone() -> None:
    """Raise if this process may be one of several. Each would train its own model, and save it over the others'."""
    env = os.environ
    if "WORLD_SIZE" in env or _is_interactive_step():
        return
    signs = _SIGNS_OF_A_STARTER
    if _is_in_a_step():
        signs = {**signs, "SLURM_PROCID": "SLURM_STEP_NUM_TASKS"}
    found = [name for name in signs if name in env]
    if found and env.get(signs[found[0]]) != "1":
        raise RuntimeError(
            f"{found[0]}={env[found[0]]} shows that this process is one of a group, but its place in the group is not "
            "known. Set RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT for each process from the starter's "
            "own variables, or start the job with `deepspeed`. To run each process alone, set WORLD_SIZE=1"
        )


def _is_in_a_step() -> bool:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, but belongs to no ordinary step."""
    step = os.environ.get("SLURM_STEP_ID", "0")
    return "SLURM_STEP_NUM_TASKS" in os.environ and step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


def _is_interactive_step() -> bool:
    """In the shell of salloc or of `srun --pty bash`, any other tasks are idle shells that would never join a group."""
    env = os.environ
    if "SLURM_PTY_PORT" not in env:
        return False
    return not _is_in_a_step() or env.get("SLURM_JOB_NAME") in ("bash", "sh", "zsh", "fish", "interactive")


def _place_under_mpi() -> _Place | None:
    for names in _MPI_VARIABLES:
        if all(name in os.environ for name in names):
            return _Place(*(int(os.environ[name]) for name in names))
    return None


def _place_under_srun() -> _Place | None:
    env = os.environ
    if not all(name in env for name in _SRUN_VARIABLES) or not _is_in_a_step() or _is_interactive_step():
        return None
    tasks = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"]):  # As in "4(x2),3".
        tasks += [int(count)] * int(repeats or 1)
    rank, world_size, local_rank = (int(env[name]) for name in _SRUN_VARIABLES[:3])
    return _Place(rank, world_size, local_rank, tasks[int(env.get("SLURM_NODEID", 0))])


def _master_address(place: _Place, port: int, under_mpi: bool) -> str:
    if place.local_size == place.world_size:
        return "127.0.0.1"
    if under_mpi:
        return _ask_rank_zero()
    # This finds the first host of a list such as "gpu[07-09,12],login1".
    nodes = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))
    if not nodes:
        raise RuntimeError("srun did not set SLURM_STEP_NODELIST; set MASTER_ADDR to the address of rank 0's node")
    first = nodes.split(",")[0]
    if os.environ.get("SLURM_DISTRIBUTION", "").startswith("arbitrary") or "SLURM_HOSTFILE" in os.environ:
        return _meet_at(first, int(os.environ.get("MASTER_PORT") or port), place)
    return first


def _meet_at(first_node: str, port: int, place: _Place) -> str:
    """Rank 0 may be on any node, and no variable says which. So it leaves its name in a store on the first node."""
    from torch.distributed import TCPStore

    serves = os.environ.get("SLURM_NODEID") == "0" and place.local_rank == 0
    # If the server is rank 0 itself, torch's rendezvous comes to the same port, and `multi_tenant` lets them share it.
    store = TCPStore(
        first_node, port, is_master=serves, timeout=_MEETING_TIMEOUT, wait_for_workers=False, multi_tenant=True
    )
    if serves:
        _meetings.append(store)
    if place.rank == 0:
        store.set("deepspeed/first rank's node", os.environ.get("SLURMD_NODENAME") or socket.gethostname())
    return store.get("deepspeed/first rank's node").decode()


def _ask_rank_zero() -> str:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise RuntimeError(
            "this job spans several nodes, and mpirun does not say where rank 0 is. Pass MASTER_ADDR to every rank "
            "(OpenMPI: -x MASTER_ADDR=HOST; MPICH, MVAPICH, Intel MPI: -genv MASTER_ADDR HOST), or install mpi4py"
        ) from error
    return MPI.COMM_WORLD.bcast(socket.gethostname(), root=0)
