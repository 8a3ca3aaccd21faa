"""However a job on two hosts ends, a rank has time to save, nothing is left, and the cause is named last."""

import signal

import pytest

BUSY = "start_worker(); record(); time.sleep(300)"
# Ranks take different times, the longest beyond any starter's own patience. They end as a stopped program often does.
SAVES = """
    received = []
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(signal.Signals(number).name))
    record()
    while not {"SIGTERM", "SIGINT"} & set(received):
        with open(f"heard{rank}", "w") as file:
            file.write(" ".join(received))
        time.sleep(0.05)
    time.sleep([6, 0, 1][rank % 3])
    print(f"rank {rank} saved after {' '.join(received)}.")
    sys.exit(143)
"""


def await_heard(lab, text, ranks):
    files = [lab.folder / f"heard{rank}" for rank in range(ranks)]
    for file in files:
        lab.until(lambda file=file: file.exists() and file.read_text() == text, seconds=30)


def test_each_signal_arrives_once_and_ranks_have_time_to_save(lab, starter):
    lab.script(SAVES)
    launch = lab.start(*lab.flags(starter), "script.py")
    lab.await_records(3)
    lab.program(launch).send_signal(signal.SIGUSR1)
    await_heard(lab, "SIGUSR1", 3)
    lab.program(launch).send_signal(signal.SIGUSR2)
    await_heard(lab, "SIGUSR1 SIGUSR2", 3)
    lab.program(launch).terminate()
    assert "stopped by SIGTERM" in launch.finish(143).last_line
    for rank in range(3):
        assert f"rank {rank} saved after SIGUSR1 SIGUSR2 SIGTERM." in launch.output
    lab.await_quiet()


@pytest.mark.parametrize(
    "command",
    [
        "exec deepspeed --launcher slurm --num_gpus 2",
        "exec srun deepspeed --no_ssh --num_nodes 2 --num_gpus 2 --master_addr node1",
    ],
)
def test_slurm_signals_every_process_and_ranks_hear_it_once(lab, command):
    lab.script(SAVES)
    command = command.replace("srun deepspeed", "srun sh -c 'exec deepspeed --node_rank $SLURM_NODEID \"$@\"' -")
    lab.write("job.sh", f"#!/bin/sh\n{command} script.py\n")
    job = lab.spawn("sbatch", "--parsable", "--nodes=2", "--exclusive", "--output=out", "job.sh").finish().last_line
    lab.await_records(4)
    lab.spawn("scancel", "--signal=USR1", job).finish()
    await_heard(lab, "SIGUSR1", 4)
    lab.spawn("scancel", "--signal=USR1", "--batch", job).finish()  # As `#SBATCH --signal=B:USR1@60` does.
    await_heard(lab, "SIGUSR1 SIGUSR1", 4)
    lab.spawn("scancel", job).finish()  # As the time limit does.
    lab.await_quiet()
    for rank in range(4):
        assert f"rank {rank} saved after SIGUSR1 SIGUSR1 SIGTERM." in (lab.folder / "out").read_text()


@pytest.mark.parametrize(
    "ending, status, cause",
    [("sys.exit(3)", 3, "exit status 3"), ("os.kill(os.getpid(), signal.SIGKILL)", 137, "killed by SIGKILL")],
    ids=["exits", "is killed"],
)
def test_rank_dies(lab, starter, ending, status, cause):
    lab.script(f"""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("another rank complains afterwards"))
        start_worker(); record(); wait_for("go")
        if rank == 1:
            {ending}
        time.sleep(300)
    """)
    launch = lab.start(*lab.flags(starter), "script.py")
    lab.await_records(6)
    lab.write("go", "")
    assert launch.finish(status).last_line.endswith(f"rank 1 on node2 failed first: {cause}")
    assert "\x1e" not in launch.output
    lab.await_quiet()


def test_launcher_is_killed(lab, starter):
    lab.script(BUSY)
    launch = lab.start(*lab.flags(starter), "script.py")
    lab.await_records(6)
    lab.program(launch).kill()
    lab.await_quiet()


@pytest.mark.parametrize("starter", ["ssh", "pdsh", "openmpi4", "openmpi5", "mpich", "mvapich", "impi"])
def test_nodes_stop_when_the_launcher_and_its_starter_die_together(lab, starter):
    lab.script(BUSY)
    launch = lab.start(*lab.flags(starter, (2, 0)), "--force_multi", "script.py")
    lab.await_records(4)
    doomed = [lab.program(launch), *lab.program(launch).children(recursive=True)]
    for process in doomed:
        process.suspend()
    for process in reversed(doomed):
        process.kill()
    launch.kill()
    lab.await_quiet()
