"""What one rank does: run jobs, and measure them."""

import gc
import os
import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import contenders
import probes
import torch
import torch.distributed as dist
from shipped import Case
from workloads import WORKLOADS, batch, build

OUR_PACKAGE = Path(__file__).resolve().parents[1] / "deepspeed"


@dataclass(frozen=True)
class Job:
    contender: str
    workload: str
    device: str
    ranks: int
    threads: int
    warmup: int
    steps: int
    measure: str = "time"  # Any other is one of `probes.PROBES`, for which `workload` names a `shipped.Case`.

    @property
    def needs_transformers(self) -> bool:
        return self.measure != "time" or WORKLOADS[self.device][self.workload].case is not None


def rank_main(jobs: list[Job], rank: int, port: int, log: str, results: Connection) -> None:
    """The jobs differ only in their workload."""
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    device = _join(jobs[0], rank, port)
    for job in jobs:
        if job.measure == "time":
            results.send(_measure(job, device))
        else:
            results.send(probes.PROBES[job.measure](job.contender, Case.parse(job.workload)))
    time.sleep(60)  # The parent ends all ranks at once, so that none leaves a peer inside a collective.


def _join(job: Job, rank: int, port: int) -> torch.device:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE", "LOCAL_WORLD_SIZE"), str(job.ranks)))
    os.environ.update(DS_ACCELERATOR=job.device, DS_TRANSPORT="torch" if job.contender.endswith("-torch") else "auto")
    if job.measure != "time":
        probes.take_the_path_of_nccl(job.contender)
    os.environ["OMP_NUM_THREADS"] = str(job.threads)
    torch.set_num_threads(job.threads)
    device, backend = torch.device("cpu"), "gloo"
    if job.device == "cuda":
        device, backend = torch.device("cuda", rank), "nccl"
        torch.cuda.set_device(device)
    uses_deepspeed = job.contender.startswith(("ours", "upstream"))
    if uses_deepspeed:
        import deepspeed.runtime.engine  # Now, so that the set-up time holds no imports.

        if (Path(deepspeed.__file__).resolve().parent == OUR_PACKAGE) != job.contender.startswith("ours"):
            raise RuntimeError(f"{job.contender} found the wrong package: {deepspeed.__file__}")
    if job.measure == "clock":
        probes.join_fake_group(Case.parse(job.workload))
    elif uses_deepspeed:
        deepspeed.init_distributed(backend)
    else:
        dist.init_process_group(backend)
    return device


def _measure(job: Job, device: torch.device) -> dict[str, Any]:
    work, on_gpu = WORKLOADS[job.device][job.workload], device.type == "cuda"

    def clock() -> float:
        if job.ranks > 1:
            dist.barrier()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    gc.collect()
    if on_gpu:
        torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated() if on_gpu else _peak_resident()
    close: Callable[[], None]
    if work.task == "adam":
        parameters, start = work.vocab * work.width, clock()
        step, close = contenders.adam_step(job.contender, work), lambda: None
    else:
        model = build(work, device)
        parameters, start = sum(param.numel() for param in model.parameters()), clock()
        step, close = contenders.prepare(job.contender, work, model, device)
    setup = clock() - start
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()

    seconds, losses = [], []
    for index in range(job.warmup + job.steps):
        ids = batch(work, dist.get_rank(), index, device)
        start = clock()
        losses.append(step(ids).item())
        seconds.append(clock() - start)
    peak = (torch.cuda.max_memory_allocated() if on_gpu else _peak_resident()) - before
    close()
    return {
        "ms": 1000 * statistics.median(seconds[job.warmup :]),
        "each_ms": [round(1000 * each, 3) for each in seconds[job.warmup :]],
        **({"bubble": step.bubble(job.warmup)} if hasattr(step, "bubble") else {}),
        "setup_s": setup,
        "peak_mib": peak / 2**20,
        "losses": losses,
        "parameters": parameters,
        "torch": str(torch.__version__),
        "gpu": torch.cuda.get_device_name() if on_gpu else None,
    }


def _peak_resident() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
