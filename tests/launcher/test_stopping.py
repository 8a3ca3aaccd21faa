"""However a job ends, nothing is left, the status is right and the cause is named last."""

import os
import signal

import psutil
import pytest

KINDS = ["local", "ssh"]
BUSY = "start_worker(); record(); time.sleep(300)"
RANK_1_ENDS = """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("rank 0 complains afterwards"))
    start_worker(); record(); wait_for("go")
    if rank == 1:
        {}
    time.sleep(300)
"""
SAVES = """
    def save(*_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(0.5 * rank)
        print("saved", rank)
        sys.exit()
    signal.signal(signal.SIGTERM, save)
    record(); time.sleep(300)
"""


@pytest.fixture
def start(lab, cluster):
    def start(kind, script, processes=4):
        lab.script(script)
        launch = lab.start(*(["--num_gpus", 2] if kind == "local" else cluster()), "script.py")
        lab.await_processes(processes)
        return launch

    return start


@pytest.mark.parametrize("kind", KINDS)
def test_rank_exits(lab, start, kind):
    launch = start(kind, RANK_1_ENDS.format("sys.exit(3)"))
    lab.write("go", "")
    assert "rank 1 on " in launch.finish(3).last_line and "exit status 3" in launch.last_line
    assert "\x1e" not in launch.output
    lab.until(lambda: not lab.survivors())


@pytest.mark.parametrize("kind", KINDS)
def test_rank_is_killed(lab, start, kind):
    launch = start(kind, RANK_1_ENDS.format("os.kill(os.getpid(), signal.SIGKILL)"))
    lab.write("go", "")
    assert "rank 1 on " in launch.finish(137).last_line and "SIGKILL" in launch.last_line
    assert "complains afterwards" in launch.output and not lab.survivors()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_launcher_is_signalled(lab, start, kind, number):
    launch = start(kind, BUSY)
    os.killpg(launch.pid, number)
    launch.finish(-number if number == signal.SIGKILL else 128 + number)
    lab.until(lambda: not lab.survivors())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_terminal_signals(lab, start, number):
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN and number == signal.SIGHUP:
        pytest.skip("the tests run under nohup")
    launch = start("local", BUSY)
    launch.send_signal(number)
    assert number.name in launch.finish(128 + number).last_line and not lab.survivors()


@pytest.mark.parametrize("kind", KINDS)
def test_signalled_ranks_have_time_to_save(start, kind):
    launch = start(kind, SAVES, processes=2)
    launch.terminate()
    assert "saved 0" in launch.finish(143).output and "saved 1" in launch.output


@pytest.mark.parametrize("kind", KINDS)
def test_user_signal_reaches_the_ranks(start, kind):
    launch = start(kind, "signal.signal(signal.SIGUSR1, lambda *_: sys.exit()); record(); time.sleep(300)", 2)
    launch.send_signal(signal.SIGUSR1)
    launch.finish(0)


def test_under_slurm_a_signal_arrives_once_whether_it_was_sent_to_all_or_to_the_launcher(lab, start):
    lab.env["SLURM_JOB_ID"] = "1"
    script = """
        heard = []
        signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
        signal.signal(signal.SIGUSR2, lambda *_: sys.exit(print(f"rank {rank} heard {len(heard)}")))
        record(); time.sleep(300)
    """
    launch = start("local", script, processes=2)
    for process in [psutil.Process(launch.pid), *psutil.Process(launch.pid).children(recursive=True)]:
        process.send_signal(signal.SIGUSR1)
    launch.send_signal(signal.SIGUSR2)
    assert "rank 0 heard 1" in launch.finish().output and "rank 1 heard 1" in launch.output


def test_rank_that_ignores_signals_is_killed(lab, start):
    launch = start("local", "signal.signal(signal.SIGTERM, signal.SIG_IGN);" + BUSY)
    os.kill(lab.records()[0]["pid"], signal.SIGKILL)
    assert "rank 0 on " in launch.finish(137).last_line and not lab.survivors()


def test_suspended_job_resumes_and_can_be_killed(lab, start):
    launch = start("local", BUSY)
    processes = [psutil.Process(pid) for pid in (launch.pid, lab.records()[0]["pid"])]
    for number, stopped in [(signal.SIGTSTP, True), (signal.SIGCONT, False), (signal.SIGTSTP, True)]:
        launch.send_signal(number)
        lab.until(lambda want=stopped: all((p.status() == psutil.STATUS_STOPPED) == want for p in processes))
    launch.kill()
    lab.until(lambda: not lab.survivors())


@pytest.mark.parametrize("kind", KINDS)
def test_guard_is_killed(lab, start, kind):
    launch = start(kind, "record(f'worker{rank}', subprocess.Popen(['sleep', '300']).pid); record(); time.sleep(300)")
    os.kill(lab.records()[1]["parent"], signal.SIGKILL)
    assert "guard" in launch.finish(137).last_line
    lab.until(lambda: not lab.survivors())


def test_nodes_stop_when_everything_on_the_launchers_machine_dies(lab, start):
    launch = start("ssh", BUSY)
    doomed = [psutil.Process(launch.pid), *psutil.Process(launch.pid).children(recursive=True)]
    for process in doomed:
        process.suspend()
    for process in reversed(doomed):
        process.kill()
    lab.until(lambda: not lab.survivors())


def test_success_spares_only_what_was_detached(lab):
    lab.script("start_worker(); record('helper', subprocess.Popen(['sleep', '300']).pid); wait_for('go')")
    launch = lab.start("script.py")
    lab.await_processes(2)
    lab.write("go", "")
    launch.finish()
    assert [process.pid for process in lab.survivors()] == [lab.records("worker0")[0]["pid"]]


@pytest.mark.parametrize("what, victim", [("rank", 2), ("launcher", 0), ("launcher", 2)])
def test_no_ssh_launchers_stop_together(lab, victim, what):
    lab.script(BUSY)
    flags = ["--no_ssh", "--num_nodes", 3, "--num_gpus", 1, "--master_addr", "127.0.0.1", "--log_level", "debug"]
    launches = [lab.start(*flags, "--node_rank", node, "script.py") for node in range(3)]
    lab.await_processes(6)
    # Node 0 can pass a failure on only to the nodes whose greeting has reached it.
    lab.until(lambda: all(f"heard from node {node}" in launches[0].log.read_text() for node in (1, 2)))
    os.kill(lab.records()[victim]["pid"] if what == "rank" else launches.pop(victim).pid, signal.SIGKILL)
    for launch in launches:
        assert f"on node {victim}" in launch.finish(137).last_line and what in launch.last_line
    lab.until(lambda: not lab.survivors())
