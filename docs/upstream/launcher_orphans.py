"""The launcher leaves behind the child processes of a rank that was killed

A rank starts a worker, and then gets SIGKILL, as from the out-of-memory killer.

Kind: crash or hang
Run: DS_ACCELERATOR=cpu python launcher_orphans.py
Expected: the worker ends with the launcher
Actual: the worker is still running 10 s after the launcher ended

Fault: `terminate_process_tree` in `deepspeed/launcher/launch.py` finds a rank's children by walking down from the rank.
Once the rank is dead they have another parent, and the walk finds nothing.

Fix: Start each rank in a process group of its own, and signal the group, which outlasts its first member.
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
import os, subprocess, time
print("pids", os.getpid(), subprocess.Popen(["sleep", "60"]).pid, flush=True)
time.sleep(60)
"""

with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "rank.py").write_text(RANK)
    options = f"--hostfile none --num_gpus 1 --master_addr 127.0.0.1 --master_port {port} rank.py".split()
    command = [sys.executable, "-m", "deepspeed.launcher.runner", *options]
    launcher = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)
    pids = next(line.split()[1:] for line in launcher.stdout if line.startswith("pids "))
    rank, worker = (os.pidfd_open(int(pid)) for pid in pids)  # Each becomes readable when its process ends.
    signal.pidfd_send_signal(rank, signal.SIGKILL)
    launcher.wait()

expected = actual = "the worker ends with the launcher"
if not select.select([worker], [], [], 10)[0]:
    actual = "the worker is still running 10 s after the launcher ended"
    signal.pidfd_send_signal(worker, signal.SIGKILL)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
