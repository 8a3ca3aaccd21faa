"""Several nodes, through ssh on loopback or a mock of it. tests/cluster has every starter, on two hosts."""

import sys

import pytest

AWKWARD = ["a b", "", "it's", '"q"', "$HOME", "`id`", "*", "--", ":", "é\n;", "%h\\"]
VALUE = """it's "x" $HOME `id` a=b %n;\\"""


def test_nodes_get_everything_as_typed(lab, cluster):
    lab.write(".deepspeed_env", f"FROM_FILE={VALUE}\nNCCL_BOTH=file\nSLURM_PROCID=0\nRANK=9\n")
    lab.write("activate", "export FROM_VENV=yes")
    lab.env.update(NCCL_TYPED=VALUE + "\n two", NCCL_BOTH="shell", PRIVATE="stays here", DEEPSPEED_TIMEOUT="5")
    lab.run(*cluster((2, 1)), "--venv_script", "activate", "script.py", *AWKWARD)
    expected = {
        "RANK": "012",
        "LOCAL_RANK": "010",
        "WORLD_SIZE": "333",
        "LOCAL_SIZE": "221",
        "LOCAL_WORLD_SIZE": "221",
        "CROSS_RANK": "001",
        "CROSS_SIZE": "222",
        "FROM_FILE": [VALUE] * 3,
        "NCCL_TYPED": [VALUE + "\n two"] * 3,
        "NCCL_BOTH": ["file"] * 3,
        "FROM_VENV": ["yes"] * 3,
        "DEEPSPEED_TIMEOUT": "555",
        "ARRIVED_BY_SSH": "111",
        "DS_LAUNCHER_JOB": [None] * 3,
        "PRIVATE": [None] * 3,
    }
    assert {name: lab.column(name) for name in expected} == {name: list(values) for name, values in expected.items()}
    for seen in lab.records():
        flag = [f"--local_rank={seen['env']['LOCAL_RANK']}"]
        assert (seen["argv"], seen["cwd"]) == (flag + AWKWARD, str(lab.folder))


def test_node_that_cannot_start_is_named(lab, cluster):
    lab.write("activate", "exit 7")
    assert "ssh to 127.0.0." in lab.run(*cluster(), "--venv_script", "activate", "script.py", status=7).last_line


def test_force_multi_and_a_client_that_extends_the_exports(lab, cluster):
    lab.env["ARCTIC_SETTING"] = "on"
    program = (
        "from deepspeed.launcher import runner; runner.EXPORT_ENVS = runner.EXPORT_ENVS + ['ARCTIC']; runner.main()"
    )
    flags = [*cluster(), "-H", "hostfile", "--master_port", lab.port, "--force_multi", "--include", "127.0.0.3"]
    lab.spawn(sys.executable, "-c", program, *flags, "script.py").finish()
    assert lab.column("ARCTIC_SETTING") == ["on"] and lab.column("ARRIVED_BY_SSH") == ["1"]


# Runs the command here, as a node with two addresses that was reached at the second.
MOCK_SSH = """
    json.dump(sys.argv, open("ssh-arguments", "w"))
    os.execve("/bin/sh", ["sh", "-c", sys.argv[-1]], {**os.environ, "SSH_CONNECTION": os.environ["CONNECTION"]})
"""


@pytest.mark.parametrize(
    "reached_at, flags, address",
    [("192.0.2.9", [], "192.0.2.9"), ("127.0.0.1", [], "192.0.2.8"), ("192.0.2.9", ["--no_ssh_check"], "node-a")],
)
def test_master_address(lab, reached_at, flags, address):
    lab.write("hostfile", "me@node-a slots=1\nnode-b slots=1")
    lab.mock("ssh", MOCK_SSH)
    lab.mock("hostname", "print('192.0.2.8 192.0.2.9')")
    lab.env["CONNECTION"] = f"192.0.2.1 50000 {reached_at} 22"
    lab.run("--launcher", "ssh", "--ssh_port", 2222, *flags, "script.py")
    assert lab.column("MASTER_ADDR") == [address] * 2


def test_failed_login_is_named(lab):
    lab.write("hostfile", "node-a slots=1\nnode-b slots=1")
    lab.mock("ssh", "sys.exit(f'Permission denied with {sys.argv[1:5]}')")
    flags = ["--launcher", "SSH", "--launcher_args", "-i 'my key'", "--ssh_port", 2222]
    last = lab.run(*flags, "script.py", status=1).last_line
    assert "cannot log in to node-a" in last and "['-i', 'my key', '-p', '2222']" in last


def test_missing_program_is_named(lab):
    lab.write("hostfile", "node-a slots=1\nnode-b slots=1")
    lab.env["PATH"] = str(lab.folder / "bin")
    assert "needs srun" in lab.run("--launcher", "slurm", "script.py", status=1).last_line
