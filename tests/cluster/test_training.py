"""A script trains on two uneven hosts however it is started, and ends with plain PyTorch's weights."""

import sys

import pytest
from cluster.hosts import PROGRAMS
from training_script import prepare

# With any other mapping, OpenMPI 4 puts rank 0 on the host of mpirun.
OPENMPI = "--allow-run-as-root --bind-to none --map-by seq --host node2,node2,node1"
OPENMPI += " -x MASTER_ADDR -x PYTHONPATH -x DS_ACCELERATOR"
HYDRA = "-machinefile machines"


def test_through_the_launcher(lab, starter):
    check = prepare(lab)
    lab.run(*lab.flags(starter), "train.py")
    check(world=3)


def test_without_ssh(lab):
    check = prepare(lab)
    lab.flags("ssh")
    flags = ["deepspeed", "--hostfile", "hostfile", "--no_ssh", "--node_rank"]
    for launch in [lab.spawn(*flags, 0, "train.py", host="node2"), lab.spawn(*flags, 1, "train.py")]:
        launch.finish()
    check(world=3)


@pytest.mark.parametrize(
    "starter, options",
    [("openmpi4", OPENMPI), ("openmpi5", OPENMPI), ("mpich", HYDRA), ("mvapich", HYDRA), ("impi", HYDRA)],
    ids=lambda value: value.split()[0],
)
def test_under_mpirun(lab, starter, options):
    check = prepare(lab)
    lab.use(starter)
    lab.write("machines", "node2:2\nnode1:1\n")
    lab.env["MASTER_ADDR"] = "node2"
    lab.let_ssh_find_the_port()
    mpirun = PROGRAMS / starter / "bin/mpirun"  # OpenMPI 4 finds its daemon on the other host by this path.
    lab.spawn(mpirun, "-n", 3, *options.split(), sys.executable, "train.py").finish()
    check(world=3)


@pytest.mark.parametrize(
    "options",
    [
        "--nodes=2 --distribution=cyclic --mpi=pmi2",
        "--nodelist=node2,node1,node2 --distribution=arbitrary",
        "--nodelist=node1,node2,node1 --distribution=arbitrary",
    ],
)
def test_under_srun(lab, options):
    check = prepare(lab)
    lab.spawn("srun", "--ntasks=3", *options.split(), "python", "train.py").finish()
    check(world=3)


def test_plain_python_in_a_batch_script(lab):
    check = prepare(lab)
    lab.spawn("sbatch", "--wait", "--ntasks=3", "--wrap", "python train.py").finish()
    check(world=1)
