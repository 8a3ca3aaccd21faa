"""Runs the real upstream, from its own environment."""

import glob
import json
import os
import subprocess
import time
from pathlib import Path

import pytest
import torch
from ranks import free_port

PYTHON = Path(__file__).parents[2] / ".venv-peer/bin/python"
needs_peer = [pytest.mark.peer, pytest.mark.skipif(not PYTHON.exists(), reason="upstream is not in .venv-peer")]


def environment(**more):
    inherited = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    path = f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}"
    return {**inherited, "PATH": path, "DS_ACCELERATOR": "cpu", **{key: str(value) for key, value in more.items()}}


def run_jobs(cwd, jobs, world=2):
    """See peer_main.py. Returns each job's record."""
    port = free_port()
    path, log = cwd / f"jobs{port}.json", cwd / f"jobs{port}.log"
    path.write_text(json.dumps(jobs, default=str))
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": world, "LOCAL_SIZE": world}
    shared["TORCHDYNAMO_DISABLE"] = 1  # Upstream would compile its Muon.
    command = [PYTHON, Path(__file__).with_name("peer_main.py"), path]
    with open(log, "w") as out:
        environments = [environment(RANK=rank, LOCAL_RANK=rank, **shared) for rank in range(world)]
        ranks = [subprocess.Popen(command, cwd=cwd, env=env, stdout=out, stderr=out) for env in environments]
    try:
        while not any(codes := [rank.poll() for rank in ranks]) and None in codes:
            time.sleep(0.05)
        assert not any(codes), log.read_text()[-4000:]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
        for segment in glob.glob(f"/dev/shm/deepspeed*_127.0.0.1_{port}_*"):  # Upstream leaves these behind.
            os.unlink(segment)
    return torch.load(path.with_suffix(".pt"))
