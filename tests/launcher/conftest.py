"""Starts real launchers in a scratch folder, and a real ssh server of their own on loopback."""

import contextlib
import getpass
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from ranks import free_port

ROOT = Path(__file__).resolve().parents[2]

# Every script starts with this. record() leaves what the process saw in NAME.json.
PRELUDE = """\
import json, os, signal, subprocess, sys, time
rank = int(os.environ.get("RANK", -1))
def record(name=None, pid=None):
    name = name or f"rank{rank}"
    seen = dict(pid=pid or os.getpid(), argv=sys.argv[1:], env=dict(os.environ), cwd=os.getcwd(), parent=os.getppid())
    with open(name + ".tmp", "w") as file:
        json.dump({**seen, "cpus": sorted(os.sched_getaffinity(0))}, file)
    os.rename(name + ".tmp", name + ".json")
def start_worker():
    worker = subprocess.Popen(["sleep", "300"], start_new_session=True, env={"PATH": os.defpath})
    record(f"worker{rank}", worker.pid)
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)
"""


def until(condition, seconds=90):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "gave up waiting"
        time.sleep(0.02)
    return result


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Launch(subprocess.Popen):
    def __init__(self, command, log, **options):
        self.log = log
        with open(log, "w") as file:
            super().__init__(command, stdout=file, stderr=file, start_new_session=True, **options)

    def finish(self, status=0):
        self.wait(240)
        self.output = self.log.read_text(errors="replace")
        self.last_line = self.output.strip().rpartition("\n")[2]
        assert self.returncode == status, self.output
        return self


class Lab:
    until = staticmethod(until)

    def __init__(self, folder):
        self.folder, self.port, self._launches, self._seen = folder, free_port(), [], []
        self.env = {
            "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
            "HOME": str(folder / "home"),
            "PYTHONPATH": str(ROOT),
            "DS_ACCELERATOR": "cpu",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self.env.update({name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ})
        for name in ("bin", "home"):
            (folder / name).mkdir(parents=True)
        self.script("record()")

    def write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text))

    def script(self, body):
        self.write("script.py", PRELUDE + textwrap.dedent(body))

    def mock(self, name, body):
        """Put a Python program of that name first on PATH."""
        self.write(f"bin/{name}", f"#!{sys.executable}\nimport json, os, subprocess, sys\n{textwrap.dedent(body)}")
        (self.folder / "bin" / name).chmod(0o755)

    def spawn(self, *command, **options):
        log = self.folder / f"launch{len(self._launches)}.txt"
        options.setdefault("stdin", subprocess.DEVNULL)
        self._launches.append(Launch(list(map(str, command)), log, cwd=self.folder, env=self.env, **options))
        return self._launches[-1]

    def start(self, *arguments, **options):
        # Never the machine's own hostfile or the default port.
        hostfile = self.folder / "hostfile"
        common = ["--hostfile", hostfile, "--master_port", self.port]
        return self.spawn(sys.executable, "-m", "deepspeed.launcher.runner", *common, *arguments, **options)

    def run(self, *arguments, status=0):
        return self.start(*arguments).finish(status)

    def records(self, pattern="rank*"):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob(pattern + ".json"))]

    def column(self, variable):
        return [seen["env"].get(variable) for seen in self.records()]

    def await_processes(self, count):
        until(lambda: len(self.records("*")) == count or any(launch.poll() for launch in self._launches))
        assert len(self.records("*")) == count, [launch.log.read_text() for launch in self._launches]
        self._seen = [psutil.Process(seen["pid"]) for seen in self.records("*")]
        self._seen += [psutil.Process(seen["parent"]) for seen in self.records()]

    def survivors(self):
        return list(filter(alive, self._seen))

    def close(self):
        for process in [*self._launches, *self.survivors()]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        for launch in self._launches:
            launch.wait()


@pytest.fixture
def lab(tmp_path):
    # The name is awkward on purpose: it passes through every shell on the way to a node.
    with contextlib.closing(Lab(tmp_path / "it's a %h $job")) as made:
        yield made


def need(*programs):
    paths = [shutil.which(program, path=os.environ["PATH"] + ":/usr/sbin") for program in programs]
    if not all(paths):
        pytest.skip(f"needs {' and '.join(programs)}")
    return paths[0]


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    """A server with its own keys and config. Gives its port, and a client config that leads every host to it."""
    program = need("sshd", "ssh", "ssh-keygen")
    folder, port = tmp_path_factory.mktemp("sshd"), free_port()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known").write_text("test-server " + (folder / "host.pub").read_text())
    (folder / "server").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nPidFile none\n"
        f"StrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nPermitUserRC no\n"
        f"SetEnv HOME={folder} ARRIVED_BY_SSH=1\n"
    )
    client = (
        f"HostName 127.0.0.1\nUser {getpass.getuser()}\nIdentityFile {folder}/user\nIdentitiesOnly yes\n"
        f"IdentityAgent none\nHostKeyAlias test-server\nUserKnownHostsFile {folder}/known\n"
        f"GlobalKnownHostsFile /dev/null\nKexAlgorithms curve25519-sha256\n"
    )
    (folder / "client").write_text(client + f"Port {port}\n")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # An empty folder that sshd insists on when root runs it.
    with open(folder / "log", "w") as log:
        server = subprocess.Popen([program, "-D", "-e", "-f", folder / "server"], stderr=log)
    try:
        until(lambda: "listening" in (folder / "log").read_text() or server.poll() is not None)
        assert server.poll() is None, (folder / "log").read_text()
        yield port, folder / "client"
    finally:
        server.terminate()
        server.wait()


MOCK_SRUN = """
    options = dict(word.split("=", 1) for word in sys.argv if word.startswith("--") and "=" in word)
    assert options["--distribution"] == "arbitrary" and options["--export"] == "ALL"
    hosts = options["--nodelist"].split(",")
    assert len(hosts) == int(sys.argv[sys.argv.index("-n") + 1]) and len(set(hosts)) == int(options["--nodes"])
    command = sys.argv[sys.argv.index("bash"):]
    tasks = [subprocess.Popen(command, env={**os.environ, "SLURM_PROCID": str(n)}) for n in range(len(hosts))]
    sys.exit(max(task.wait() for task in tasks))
"""


@pytest.fixture
def cluster(lab, request):
    """cluster(kind, slots) makes a hostfile of two nodes, both this machine, and gives the flags that reach them."""

    def make(kind, slots=(1, 1)):
        lab.write("hostfile", f"127.0.0.2 slots={slots[0]}\n127.0.0.3 slots={slots[1]}\n")
        flags = ["--master_addr", "127.0.0.1", "--launcher", kind]
        if kind == "slurm":
            lab.mock("srun", MOCK_SRUN)
            return flags
        need({"ssh": "ssh", "pdsh": "pdsh", "openmpi": "mpirun.openmpi", "mpich": "mpiexec.hydra"}[kind])
        port, config = request.getfixturevalue("sshd")
        # Every program finds this ssh first, so none reads the user's own settings or reaches another server.
        wrapper = config.parent / "bin" / "ssh"
        wrapper.parent.mkdir(exist_ok=True)
        wrapper.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {config} "$@"\n')
        wrapper.chmod(0o755)
        lab.env["PATH"] = f"{wrapper.parent}:{os.environ['PATH']}"
        extra = {
            "openmpi": f"--allow-run-as-root --mca plm_rsh_agent {wrapper} --mca plm_rsh_no_tree_spawn 1 "
            "--mca oob_tcp_if_include lo --mca rtc ^hwloc",
            "mpich": f"-launcher ssh -launcher-exec {wrapper} -localhost 127.0.0.1",
        }
        return [*flags, "--ssh_port", port, "--launcher_args", extra.get(kind, "")]

    return make
