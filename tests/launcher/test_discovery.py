import os
import sys

import pytest

from deepspeed._comm.discovery import discover_rank

NAMES = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]
SBATCH = "SLURM_JOB_ID=1 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_NTASKS=8 SLURM_TASKS_PER_NODE=8"
SRUN = (
    "SLURM_STEP_ID=0 SLURM_PROCID=9 SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_NUM_TASKS=11 "
    "SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_STEP_NODELIST=gpu[07-08,12]"
)
HYDRA = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"
MVAPICH = "MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_LOCAL_RANK=1 MV2_COMM_WORLD_LOCAL_SIZE=2"


def use(monkeypatch, settings):
    env = dict(setting.split("=") for setting in settings.split())
    monkeypatch.setattr(os, "environ", env)
    return dict(env)


@pytest.mark.parametrize(
    "settings, expected",
    [
        (SRUN, "9 11 1 3 gpu07 1234"),
        (f"{SRUN} PMI_RANK=9 PMI_SIZE=11", "9 11 1 3 gpu07 1234"),
        (f"{SRUN} SLURM_STEP_NODELIST=r[1,3]n[02-04].ib,x", "9 11 1 3 r1n02.ib 1234"),
        (f"{SRUN} SLURM_STEP_NODELIST=head,gpu[1-2]", "9 11 1 3 head 1234"),
        (f"{SRUN} MASTER_ADDR=mine MASTER_PORT=5 LOCAL_RANK=0", "9 11 0 3 mine 5"),
        (f"{SRUN} {HYDRA} MASTER_ADDR=mine", "3 4 1 2 mine 1234"),
        (MVAPICH, "1 2 1 2 127.0.0.1 1234"),
        ("PMI_RANK=5 PMI_SIZE=8 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=4 PALS_RANKID=5 MASTER_ADDR=mine", "5 8 1 4 mine 1234"),
    ],
)
def test_rank_is_found(monkeypatch, settings, expected):
    use(monkeypatch, settings)
    assert discover_rank(1234)
    assert [os.environ[name] for name in NAMES] == expected.split()


@pytest.mark.parametrize(
    "settings",
    [
        "",
        SBATCH,
        f"{SRUN} SLURM_STEP_ID=4294967290",
        f"{SRUN} SLURM_PTY_PORT=1 SLURM_JOB_NAME=bash PMIX_RANK=0",
        "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1 PMIX_RANK=0",
        "PMIX_RANK=1 WORLD_SIZE=1",
        f"{SRUN} RANK=0 WORLD_SIZE=2",
    ],
)
def test_nothing_to_find(monkeypatch, settings):
    before = use(monkeypatch, settings)
    assert not discover_rank(1234) and os.environ == before


def test_unknown_master_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    before = use(monkeypatch, HYDRA)
    with pytest.raises(RuntimeError, match="MASTER_ADDR"):
        discover_rank(1234)
    assert os.environ == before


@pytest.mark.parametrize(
    "settings",
    [
        "PMI_RANK=0 PMI_SIZE=2",
        "PMIX_RANK=0",
        "PALS_RANKID=3",
        "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=16",
        "JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=6",
        "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2",
        "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2",
    ],
)
def test_a_starter_that_is_not_understood_is_an_error(monkeypatch, settings):
    before = use(monkeypatch, settings)
    with pytest.raises(RuntimeError, match=f"{settings.split()[0]} shows .* set WORLD_SIZE=1"):
        discover_rank(1234)
    assert os.environ == before
