"""Train at stage 3 for a long time, with branches, saves, loads and failures, and report what grows.

DS_TRANSPORT=collectives deepspeed --num_gpus 2 benchmarks/soak.py [--steps 3000]
"""

import argparse
import contextlib
import gc
import logging
import os
import random
import tempfile
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

import deepspeed
from deepspeed.utils.logging import logger

WIDTH = 64
REPORTS = 6


class PlannedFailure(Exception):
    pass


def fail(_: Tensor) -> None:
    raise PlannedFailure


class Branching(nn.Module):
    """Each rank skips layers of its own choice."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))

    def forward(self, x: Tensor, skipped: set[int], failure: str | None) -> Tensor:
        for index, layer in enumerate(self.layers):
            if index not in skipped:
                x = x + layer(x).tanh()
            if index == 3 and failure == "forward":
                raise PlannedFailure
            if index == 3 and failure == "backward":
                x.register_hook(fail)
        return x.square().mean()


def holdings() -> str:
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    descriptors = len(os.listdir("/proc/self/fd"))
    return f"{resident / 2**20:.1f} | {len(gc.get_objects()):,} | {descriptors} | {threading.active_count()}"


def soak(steps: int, folder: str) -> None:
    zero = {"stage": 3, "param_persistence_threshold": WIDTH, "reduce_bucket_size": WIDTH**2, "max_reuse_distance": 0}
    config = {"train_micro_batch_size_per_gpu": 4, "optimizer": {"type": "AdamW"}, "zero_optimization": zero}
    engine = deepspeed.initialize(model=Branching(), config=config)[0]
    rank = dist.get_rank()
    shared = random.Random(0)
    own = random.Random(1 + rank)
    for step in range(1, steps + 1):
        x = torch.randn(4, WIDTH, device=engine.device)
        skipped = {index for index in range(1, 6) if own.random() < 0.2}
        if shared.random() < 0.05:
            with contextlib.suppress(PlannedFailure):
                engine.backward(engine(x, skipped, own.choice(["forward", "backward"])))
            dist.barrier()  # A rank that failed earlier must not begin its next batch while another is in this one.
            engine.zero_grad()
        engine.backward(engine(x, skipped, None))
        engine.step()
        if step % 10 == 0 and rank == 0:
            assert engine.module.layers[0].weight.detach().norm().isfinite()
        if step % 50 == 0:
            engine.save_checkpoint(folder, "soak")
        if step % 250 == 0:
            engine.load_checkpoint(folder)
        if step % (steps // REPORTS) == 0:
            print(f"| {rank} | {step:,} | {holdings()} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=3000, help="default: %(default)s")
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    logger.setLevel(logging.WARNING)
    deepspeed.init_distributed()
    if dist.get_rank() == 0:
        print(f"| Rank | Step | Resident MiB | Python objects | Descriptors | Threads |\n|{' --- |' * 6}", flush=True)
    with tempfile.TemporaryDirectory() as own_folder:
        folders = [own_folder]
        dist.broadcast_object_list(folders)
        soak(args.steps, folders[0])
        dist.barrier()


if __name__ == "__main__":
    main()
