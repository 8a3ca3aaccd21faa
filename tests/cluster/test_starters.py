"""Every starter puts each rank on its host, and passes everything on as it was typed."""

import random
import sys

import pytest

AWKWARD = ["a b", "", "it's", '"q"', "$HOME", "`id`", "*", "--", ":", "é\n;", "%h\\"]
VALUE = """it's "x" $HOME `id` a=b %n;\\"""
OWN_RANK = {"openmpi4": "OMPI_COMM_WORLD_RANK", "openmpi5": "OMPI_COMM_WORLD_RANK", "slurm": "SLURM_PROCID"}


def test_uneven_hosts_get_everything_as_typed(lab, starter):
    large = random.Random(0).randbytes(20_000).hex()
    lab.write(".deepspeed_env", f"FROM_FILE={VALUE}\nNCCL_BOTH=file\nSLURM_PROCID=0\nRANK=9\nLARGE={large}\n")
    lab.write("activate", "export FROM_VENV=yes")
    lab.env.update(NCCL_TYPED=VALUE + "\n two", NCCL_BOTH="shell")
    lab.run(*lab.flags(starter, (3, 1)), "--venv_script", "activate", "script.py", *AWKWARD)
    assert [seen["host"] for seen in lab.records()] == ["node2", "node2", "node2", "node1"]
    through_shell = starter in ("ssh", "pdsh")
    expected = {
        "RANK": "0123",
        "LOCAL_RANK": "0120",
        "WORLD_SIZE": "4444",
        "LOCAL_WORLD_SIZE": "3331",
        "CROSS_RANK": "0001",
        "MASTER_ADDR": ["192.0.2.2" if through_shell else "node2"] * 4,
        "FROM_FILE": [VALUE] * 4,
        "LARGE": [large] * 4,
        "NCCL_TYPED": [VALUE + "\n two"] * 4,
        "NCCL_BOTH": ["file"] * 4,
        "FROM_VENV": ["yes"] * 4,
        "DS_LAUNCHER_JOB": [None] * 4,
    }
    if not through_shell:
        expected[OWN_RANK.get(starter, "PMI_RANK")] = "0123"
    assert {name: lab.column(name) for name in expected} == {name: list(values) for name, values in expected.items()}
    for seen in lab.records():
        flag = [f"--local_rank={seen['env']['LOCAL_RANK']}"] if through_shell else []
        assert (seen["argv"], seen["cwd"]) == (flag + AWKWARD, str(lab.folder))


def test_node_that_cannot_start_is_named(lab, starter):
    launch = lab.run(*lab.flags(starter), "--bind_core_list", "99999", "script.py", status=1)
    assert "core 99999" in launch.last_line and "node" in launch.last_line


@pytest.mark.parametrize("allocation", ["--ntasks-per-node=1 --cpus-per-task=4", "--ntasks-per-node=2", "--exclusive"])
def test_slurm_allocation_needs_no_hostfile(lab, allocation):
    lab.write("job.sh", "#!/bin/sh\ndeepspeed --launcher slurm --num_gpus 2 script.py\n")
    lab.spawn("sbatch", "--wait", "--nodes=2", *allocation.split(), "job.sh").finish()
    assert [seen["host"] for seen in lab.records()] == ["node1", "node1", "node2", "node2"]


def test_slurm_allocation_of_one_other_node(lab):
    salloc = ["salloc", "--nodelist=node2", "--exclusive", "deepspeed", "--launcher", "slurm"]
    assert "--num_gpus" in lab.spawn(*salloc, "script.py").finish(1).output
    lab.spawn(*salloc, "--num_gpus", 2, "script.py").finish()
    assert [seen["host"] for seen in lab.records()] == ["node2", "node2"]


def test_a_launcher_in_each_task_is_warned_of(lab):
    assert "each runs a separate job" in lab.spawn("srun", "--nodes=2", "deepspeed", "script.py").finish().output


def test_accelerate_launches_through_pdsh(lab):
    lab.flags("pdsh", (1, 1))
    lab.let_ssh_find_the_port()
    lab.spawn(
        *[sys.executable, "-m", "accelerate.commands.launch", "--use_deepspeed", "--zero_stage", 2],
        *["--num_machines", 2, "--machine_rank", 0, "--num_processes", 2, "--deepspeed_hostfile", "hostfile"],
        *["--main_process_ip", "node2", "--main_process_port", lab.port, "script.py", "a b"],
    ).finish()
    assert lab.column("ACCELERATE_DEEPSPEED_ZERO_STAGE") == ["2", "2"]
    assert [(seen["host"], seen["argv"]) for seen in lab.records()] == [("node2", ["a b"]), ("node1", ["a b"])]


@pytest.mark.parametrize(
    "allocation",
    ["--gpus-per-node=2 --exclusive", "--gres=gpu:2 --cpus-per-task=4", "--ntasks-per-node=2 --gpus-per-task=1"],
)
def test_slurm_gives_each_rank_a_gpu_of_its_own(lab, allocation):
    del lab.env["DS_ACCELERATOR"]
    lab.mock("nvidia-smi", "print('GPU 0: A\\nGPU 1: B')")
    lab.spawn(
        "sbatch", "--wait", "--nodes=2", *allocation.split(), "--wrap", "deepspeed --launcher slurm script.py"
    ).finish()
    assert [seen["host"] for seen in lab.records()] == ["node1", "node1", "node2", "node2"]
    assert lab.column("CUDA_VISIBLE_DEVICES") == ["0,1"] * 4
    assert lab.column("LOCAL_RANK") == list("0101")
