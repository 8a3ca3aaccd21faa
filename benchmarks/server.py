"""Runs jobs in another Python environment. Its server imports torch once, and forks fresh ranks for each request."""

import contextlib
import gc
import json
import multiprocessing
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import shipped
import torch
from measure import OUR_PACKAGE, Job, rank_main

Result = dict[str, Any]  # What measure.py gives, for all ranks together; or {"failed": why}.

# This matches the last line of a traceback, before which torch may put the rank.
_ERROR = r"^(?:\[rank\d+\]: )?((?:[\w.]*(?:Error|Exception)\b|torch\._dynamo\.exc\.\w+:).*)"


class Server:
    """`package` is a folder that holds a `deepspeed` package, if `python` is not to use its own."""

    def __init__(self, python: Path, package: Path | None, logs: Path, timeout: float) -> None:
        inherited = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        path = [package, *(entry for entry in inherited if entry != OUR_PACKAGE.parent)]
        env = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(str(entry) for entry in path if entry),
            "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",  # For ninja.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Asking whether there is a GPU must not start CUDA.
        }
        logs.mkdir(parents=True, exist_ok=True)
        self._outside = tempfile.TemporaryDirectory()
        libraries = sysconfig.get_path("purelib")
        command = [str(python), str(Path(__file__).resolve()), str(logs.resolve()), str(timeout), libraries]
        self._process = subprocess.Popen(
            command, cwd=self._outside.name, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def run(self, jobs: list[Job]) -> Iterator[Result]:
        """One result for each job. They share processes, so they may differ only in their workload."""
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([asdict(job) for job in jobs]), file=self._process.stdin, flush=True)
        for _ in jobs:
            line = self._process.stdout.readline()
            yield json.loads(line) if line else {"failed": f"its Python ended with status {self._process.wait()}"}

    def close(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.wait()
        self._outside.cleanup()


class _Failed(Exception):
    pass


def _serve(logs: Path, timeout: float, libraries: str) -> None:
    """`libraries` is the folder of the packages in the environment that started this server."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import torch._dynamo  # noqa: F401  (every torch optimizer imports it, which takes seconds)

    gc.freeze()
    context = None
    for line in sys.stdin:
        jobs = [Job(**fields) for fields in json.loads(line)]
        if any(job.needs_transformers for job in jobs):
            # Upstream's environment has no transformers, so it borrows ours. Its own packages still come first.
            if libraries not in sys.path:
                sys.path.append(libraries)
            with contextlib.suppress(ImportError):  # The ranks then fail, and report what is missing.
                shipped.import_libraries()
            gc.freeze()
        context = context or _context(jobs[0].device)
        while jobs:
            done = 0
            try:
                for result in _run(jobs, context, logs, timeout):
                    print(json.dumps(result), file=replies, flush=True)
                    done += 1
            except _Failed as failure:
                if not done:  # Otherwise an earlier job may be to blame, and this one gets fresh processes.
                    print(json.dumps({"failed": str(failure)}), file=replies, flush=True)
                    done = 1
            jobs = jobs[done:]


def _context(device: str) -> Any:
    """A fork cannot use CUDA if some import has started it."""
    fork = multiprocessing.get_context("fork")
    if device == "cuda":
        probe = fork.Process(target=torch.cuda.init)
        probe.start()
        probe.join()
        if probe.exitcode:
            return multiprocessing.get_context("spawn")
    return fork


def _run(jobs: list[Job], context: Any, logs: Path, timeout: float) -> Iterator[Result]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    ranks = {}
    try:
        for rank in range(jobs[0].ranks):
            ours, theirs = context.Pipe(duplex=False)
            log = logs / f"{jobs[0].measure}-{jobs[0].workload}-{jobs[0].contender}-rank{rank}.log"
            process = context.Process(target=rank_main, args=(jobs, rank, port, str(log), theirs))
            process.start()
            ranks[ours] = process, log
            theirs.close()
        for _ in jobs:
            yield _combine(_collect(ranks, timeout))
    finally:
        for process, _ in ranks.values():
            process.kill()
        for process, _ in ranks.values():
            process.join()
        for leftover in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_{os.getuid()}_127.0.0.1_{port}_*"):
            leftover.unlink(missing_ok=True)  # Upstream's.


def _collect(ranks: dict[Any, tuple[Any, Path]], timeout: float) -> list[Result]:
    results: dict[Any, Result] = {}
    deadline = time.monotonic() + timeout
    while waiting := [pipe for pipe in ranks if pipe not in results]:
        ready = wait(waiting, max(0, deadline - time.monotonic()))
        if not ready:
            raise _Failed(f"no result within {timeout:g} s")
        for pipe in ready:
            try:
                results[pipe] = pipe.recv()
            except EOFError:
                process, log = ranks[pipe]
                process.join(5)
                errors = re.findall(_ERROR, log.read_text(errors="replace"), re.MULTILINE)
                cause = errors[-1][:200] if errors else f"a rank ended with status {process.exitcode}"
                raise _Failed(f"{cause} (see logs/{log.name})") from None
    return [results[pipe] for pipe in ranks]


def _combine(results: list[Result]) -> Result:
    combined = dict(results[0])
    if "peak_mib" in combined:
        combined["peak_mib"] = max(result["peak_mib"] for result in results)
    if "losses" in combined:
        by_step = zip(*(result["losses"] for result in results), strict=True)
        combined["losses"] = [statistics.fmean(losses) for losses in by_step]
    return combined


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the ranks are ended and cleaned up after.
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        _serve(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3])
