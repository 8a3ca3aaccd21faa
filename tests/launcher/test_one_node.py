import os
import socket
import subprocess
import sys

import pytest

AWKWARD = ["a b", "", "it's", '"q"', "$HOME", "`id`", "*", "--", "--no", "--num_gpus", "9", "-h", "é\n;", "%h\\"]


def test_ranks_get_their_variables_and_arguments(lab):
    lab.run("--num_gpus", 3, "script.py", *AWKWARD)
    assert [seen["argv"] for seen in lab.records()] == [[f"--local_rank={n}", *AWKWARD] for n in range(3)]
    assert lab.column("RANK") == lab.column("LOCAL_RANK") == ["0", "1", "2"]
    same = {"WORLD_SIZE": 3, "LOCAL_SIZE": 3, "LOCAL_WORLD_SIZE": 3, "CROSS_RANK": 0, "CROSS_SIZE": 1}
    for name, value in {**same, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": lab.port}.items():
        assert lab.column(name) == [str(value)] * 3


def test_module_without_local_rank(lab):
    lab.run("--module", "--no_local_rank", "script", "x")
    assert [seen["argv"] for seen in lab.records()] == [["x"]]


def test_executable(lab):
    assert "--local_rank=0 hello" in lab.run("--no_python", "echo", "hello").output
    assert "could not start" in lab.run("--no_python", "./absent", status=127).last_line


def test_quiet_prints_only_the_ranks_output(lab):
    lab.script("print('from the rank')")
    assert lab.run("-q", "script.py").output == "from the rank\n"


def test_ranks_read_the_launchers_input(lab):
    lab.script("print(input().upper())")
    launch = lab.start("script.py", stdin=subprocess.PIPE)
    launch.communicate(b"typed\n")
    assert launch.finish().last_line == "TYPED"


def test_rank_logs(lab):
    lab.script("""
        print("out", rank)
        print("err", rank, file=sys.stderr)
        record()
        wait_for(f"rank{1 - rank}.json")
        sys.exit(rank)
    """)
    launch = lab.run("--num_gpus", 2, "--enable_each_rank_log", "logs/new", "script.py", status=1)
    logs = sorted((lab.folder / "logs/new").glob("*_rank?.log"))
    assert [log.read_text() for log in logs] == ["out 0\nerr 0\n", "out 1\nerr 1\n"]
    assert str(logs[1]) in launch.last_line and "out 0" not in launch.output


def test_pid_file_lasts_as_long_as_the_job(lab):
    lab.script("record(); wait_for('go')")
    launch = lab.start("--save_pid", "script.py")
    lab.await_processes(1)
    with open(f"/tmp/{launch.pid}.deepspeed") as file:
        assert int(file.read()) == launch.pid
    lab.write("go", "")
    assert not os.path.exists(f"/tmp/{launch.finish().pid}.deepspeed")


def test_venv_script_and_environment_files(lab):
    lab.write("activate", "export FROM_VENV='a b'")
    lab.write("home/.deepspeed_env", "A=home\nB=home\nC=home\nRANK=7")
    lab.write(".deepspeed_env", "B=folder\nC=folder")
    lab.env["C"] = "shell"
    lab.run("--venv_script", "activate", "--no_local_rank", "script.py", *AWKWARD)
    [seen] = lab.records()
    assert [seen["env"][name] for name in ("FROM_VENV", "A", "B", "C", "RANK")] == [
        "a b",
        "home",
        "folder",
        "shell",
        "0",
    ]
    assert seen["argv"] == AWKWARD


def test_ds_env_file(lab):
    lab.write("other.env", "A=1")
    lab.env["DS_ENV_FILE"] = "other.env"
    lab.run("script.py")
    assert lab.column("A") == ["1"]


def test_threads_are_shared_unless_set(lab):
    cpus = len(os.sched_getaffinity(0))
    lab.run("--num_gpus", 2, "script.py")
    assert all(1 <= int(threads) <= max(1, cpus // 2) for threads in lab.column("OMP_NUM_THREADS"))
    lab.env["OMP_NUM_THREADS"] = "7"
    lab.run("--num_gpus", 2, "script.py")
    assert lab.column("OMP_NUM_THREADS") == ["7", "7"]


def test_core_binding(lab):
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        pytest.skip("needs two cores")
    lab.run("--num_gpus", 2, "--bind_cores_to_rank", "--bind_core_list", f"{cpus[1]},{cpus[0]}", "script.py")
    assert [seen["cpus"] for seen in lab.records()] == [[cpus[1]], [cpus[0]]]


@pytest.mark.parametrize(
    "mask, flags, expected",
    [
        (None, [], "0,1,2,3"),
        (None, ["--num_gpus", 2], "0,1"),
        (None, ["--include", "localhost:3,1"], "3,1"),
        (None, ["--exclude", "localhost:1"], "0,2,3"),
        ("3,1", [], "3,1"),
        ("2,3", ["--num_gpus", 1], "2"),
        ("2,3", ["--include", "localhost:3"], "3"),
        ("1,2,3", ["--exclude", "localhost:2"], "1,3"),
        ("GPU-aa,GPU-bb", [], "GPU-aa,GPU-bb"),
        ("GPU-aa,GPU-bb", ["--include", "localhost:1"], "GPU-bb"),
    ],
)
def test_gpu_choice(lab, mask, flags, expected):
    with_four_gpus(lab, mask)
    lab.run(*flags, "script.py")
    assert lab.column("CUDA_VISIBLE_DEVICES") == [expected] * len(expected.split(","))


def with_four_gpus(lab, mask):
    lab.mock("nvidia-smi", "for n in range(4): print(f'GPU {n}: Mock (UUID: GPU-{n})')")
    del lab.env["DS_ACCELERATOR"]
    if mask is not None:
        lab.env["CUDA_VISIBLE_DEVICES"] = mask


def test_hidden_gpus_stay_hidden(lab):
    with_four_gpus(lab, "2")
    assert "CUDA_VISIBLE_DEVICES=2" in lab.run("--include", "localhost:0", "script.py", status=1).last_line
    assert "2 ranks with only" in lab.run("--num_gpus", 2, "script.py").output
    assert lab.column("CUDA_VISIBLE_DEVICES") == ["2", "2"]
    assert lab.column("DS_SHARED_GPUS") == ["1", "1"]
    lab.env["CUDA_VISIBLE_DEVICES"] = ""
    lab.run("--num_gpus", 2, "script.py")
    assert lab.column("CUDA_VISIBLE_DEVICES") == ["", ""]
    assert lab.column("DS_SHARED_GPUS") == [None, None]


def test_mask_limits_a_hostfile(lab):
    with_four_gpus(lab, "2,3")
    lab.write("hostfile", "localhost slots=4")
    lab.run("script.py")
    assert lab.column("CUDA_VISIBLE_DEVICES") == ["2,3", "2,3"]


def test_taken_port_is_refused_if_chosen_and_avoided_if_not(lab):
    with socket.create_server(("127.0.0.1", lab.port)):
        assert f"port {lab.port} is in use" in lab.run("script.py", status=1).last_line
        program = f"from deepspeed.launcher import runner; runner.DEFAULT_PORT = {lab.port}; runner.main()"
        lab.spawn(sys.executable, "-c", program, "-H", "hostfile", "script.py").finish()
    assert lab.column("MASTER_PORT") not in ([], [str(lab.port)])


def test_main_leaves_its_caller_as_it_was_and_imports_no_torch(lab):
    lab.write(
        "caller.py",
        f"""
        import signal, subprocess, sys
        from deepspeed.launcher import runner
        own = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        common = ["-H", "hostfile", "--master_port", "{lab.port}", "--no_python"]
        assert runner.main([*common, "true"]) == 0
        try:
            runner.main([*common, "false"])
        except SystemExit as error:
            print("caught", error.code)
        assert own.poll() is None
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and "torch" not in sys.modules
        """,
    )
    assert lab.spawn(sys.executable, "caller.py").finish().output.count("caught 1") == 1
