"""Starts real launchers in a scratch folder."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
from ranks import free_port

ROOT = Path(__file__).resolve().parents[1]

# Every script starts with this. record() leaves what the process saw in NAME.json.
PRELUDE = """\
import json, os, signal, subprocess, sys, time
rank = int(os.environ.get("RANK", -1))
def record(name=None, pid=None):
    name = name or f"rank{rank}"
    seen = dict(pid=pid or os.getpid(), argv=sys.argv[1:], env=dict(os.environ), cwd=os.getcwd(), parent=os.getppid())
    with open(name + ".tmp", "w") as file:
        json.dump({**seen, "host": os.uname().nodename, "cpus": sorted(os.sched_getaffinity(0))}, file)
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
