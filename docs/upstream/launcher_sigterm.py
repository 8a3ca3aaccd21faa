"""On one host, SIGTERM ends the launcher and leaves the ranks running

A scheduler or `kill` that signals only the `deepspeed` process does not stop the job.

Kind: crash or hang
Run: DS_ACCELERATOR=cpu python launcher_sigterm.py
Expected: the rank ends with the launcher
Actual: the rank is still running 10 s after the launcher ended

Fault: `main` in `deepspeed/launcher/runner.py` installs its signal handlers only for a multi-node run over pdsh.
Otherwise it dies at once, and the `launch.py` that it started, which would stop the ranks, is told nothing.

Fix: Always pass SIGTERM and SIGINT on to the child, wait for it, and exit with a status that is not zero.
"""

import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

RANK = """
import os, time
print("pid", os.getpid(), flush=True)
time.sleep(60)
"""

with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "rank.py").write_text(RANK)
    options = f"--hostfile none --num_gpus 1 --master_addr 127.0.0.1 --master_port {port} rank.py".split()
    command = [sys.executable, "-m", "deepspeed.launcher.runner", *options]
    launcher = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)
    pid = next(int(line.split()[1]) for line in launcher.stdout if line.startswith("pid "))
    rank = os.pidfd_open(pid)  # Becomes readable when that process ends.
    launcher.terminate()
    launcher.wait()

expected = actual = "the rank ends with the launcher"
if not select.select([rank], [], [], 10)[0]:
    actual = "the rank is still running 10 s after the launcher ended"
    signal.pidfd_send_signal(rank, signal.SIGKILL)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
