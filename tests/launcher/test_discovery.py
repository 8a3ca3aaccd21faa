import os
import shutil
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
        f"{SRUN} SLURM_PTY_PORT=1 SLURM_JOB_NAME=bash",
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
    "mpirun",
    ["mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none", "mpiexec.hydra -launcher fork"],
)
def test_under_real_mpirun(lab, mpirun):
    if not shutil.which(mpirun.split()[0]):
        pytest.skip(f"needs {mpirun.split()[0]}")
    lab.script("""
        from deepspeed.comm.discovery import discover_rank
        assert discover_rank(1234)
        record("rank" + os.environ["RANK"])
    """)
    lab.spawn(*mpirun.split(), "-n", 2, sys.executable, "script.py").finish()
    expected = [[rank, "2", rank, "2", "127.0.0.1", "1234"] for rank in "01"]
    assert [[seen["env"][name] for name in NAMES] for seen in lab.records()] == expected
