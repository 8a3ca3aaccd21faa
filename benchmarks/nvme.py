"""Train a model whose state is twice a memory cap, and compare a step with the disk's and the memory's own pace.

    python benchmarks/nvme.py FOLDER [--layers N] [--width N] [--batch N] [--params cpu] [--offload cpu]

One rank trains checkpointed square layers in bf16 with AdamW at stage 3: 16 bytes of state a parameter. Each run
is a process of its own. On a CPU the kernel enforces the cap (RLIMIT_DATA), and a run without offload must fail under
it. The peak resident size during the timed steps, which counts mapped files too, is shown beside it.

The raw disk time is that of as many bytes as a step moved, read and written in turn by eight threads with direct I/O.
"""

import argparse
import concurrent.futures
import json
import mmap
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any

import psutil

MIB = 1 << 20


def train(options: argparse.Namespace) -> dict[str, Any]:
    import torch

    import deepspeed

    class Layer(torch.nn.Linear):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return deepspeed.checkpointing.checkpoint(self.product, x)

        def product(self, x: torch.Tensor) -> torch.Tensor:
            """In fp32, since many CPUs multiply in bf16 so slowly that any disk would look fast."""
            return torch.nn.functional.linear(x.float(), self.weight.float(), self.bias.float()).to(x.dtype)

    zero: dict[str, Any] = {"stage": 3, "max_reuse_distance": 0}
    zero |= dict.fromkeys(("reduce_bucket_size", "prefetch_bucket_size"), options.width**2 + options.width)
    if options.run == "offloaded":
        zero["offload_optimizer"] = {"device": options.offload, "nvme_path": options.folder}
        zero["offload_param"] = {"device": options.params, "nvme_path": options.folder}
    config = {
        "train_batch_size": options.batch,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": zero,
    }
    torch.manual_seed(0)
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = torch.nn.Sequential()
        for _ in range(options.layers):
            model.extend([Layer(options.width, options.width), torch.nn.LayerNorm(options.width)])
    engine = deepspeed.initialize(model=model, config=config)[0]
    x = torch.randn(options.batch, options.width).to(engine.device, torch.bfloat16)

    def step() -> tuple[float, float]:
        start = time.perf_counter()
        loss = (engine(x) - x).float().square().mean()
        engine.backward(loss)
        engine.step()
        deepspeed.get_accelerator().synchronize()
        return time.perf_counter() - start, loss.item()

    step()
    process, resident = psutil.Process(), [0]

    def watch() -> None:
        while True:
            resident[0] = max(resident[0], process.memory_info().rss)
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    before = process.io_counters()
    seconds, losses = zip(*(step() for _ in range(options.steps)), strict=True)
    after = process.io_counters()
    return {
        "seconds": statistics.median(seconds),
        "losses": losses,
        "resident": resident[0],
        "read": (after.read_chars - before.read_chars) // options.steps,
        "written": (after.write_chars - before.write_chars) // options.steps,
    }


def raw_disk_seconds(folder: str, read: int, written: int) -> float:
    local, blocks = threading.local(), max(written // MIB, 1)
    with tempfile.NamedTemporaryFile(dir=folder) as file, concurrent.futures.ThreadPoolExecutor(8) as threads:
        descriptor = os.open(file.name, os.O_RDWR | os.O_DIRECT)
        os.posix_fallocate(descriptor, 0, blocks * MIB)

        def move(call: Any, block: int) -> None:
            if not hasattr(local, "memory"):
                local.memory = mmap.mmap(-1, MIB)
                local.memory.write(os.urandom(MIB))
            call(descriptor, [local.memory], block % blocks * MIB)

        list(threads.map(move, [os.pwritev] * blocks, range(blocks)))
        work = [(block / read, os.preadv, block // MIB) for block in range(0, read, MIB)]
        work += [(block / written, os.pwritev, block // MIB + blocks // 2) for block in range(0, written, MIB)]
        work.sort(key=lambda each: each[0])
        start = time.perf_counter()
        list(threads.map(lambda each: move(*each[1:]), work))
        os.close(descriptor)
        return time.perf_counter() - start


def run(kind: str, cap: int | None) -> subprocess.CompletedProcess:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": str(probe.getsockname()[1])}
    return subprocess.run(
        [sys.executable, *sys.argv, "--run", kind],
        # Without the threshold, glibc's heap fragments, and its holes count against the cap.
        env={**os.environ, **rank, "MASTER_ADDR": "127.0.0.1", "MALLOC_MMAP_THRESHOLD_": str(MIB)},
        preexec_fn=(lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))) if cap else None,
        capture_output=True,
        text=True,
    )


def figures(result: subprocess.CompletedProcess) -> dict[str, Any]:
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="on the disk to measure")
    for name, default in (("layers", 40), ("width", 2048), ("batch", 8), ("steps", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--offload", choices=["cpu", "nvme"], default="nvme", help="where the optimizer's state goes")
    parser.add_argument("--params", choices=["none", "cpu", "nvme"], default="nvme", help="where parameters go")
    parser.add_argument("--no-cap", action="store_true", help="needed on a GPU, whose driver reserves far more")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        print(json.dumps(train(options)), flush=True)
        return

    count = options.layers * options.width * (options.width + 3)
    cap = None if options.no_cap else 8 * count
    print(f"{count / 1e6:.0f}M parameters, {16 * count // MIB} MiB of state, cap {cap and cap // MIB} MiB")
    if cap:
        print(f"without offload, under the cap: {'fails' if run('plain', cap).returncode else 'RUNS'}")
    plain, offloaded = figures(run("plain", None)), figures(run("offloaded", cap))
    for name, each in (("in memory", plain), ("offloaded", offloaded)):
        losses = " ".join(f"{loss:.5f}" for loss in each["losses"])
        print(f"{name}: {each['seconds']:.3f} s a step, peak {each['resident'] // MIB} MiB, losses {losses}")
    if offloaded["written"] > MIB:
        disk = raw_disk_seconds(options.folder, offloaded["read"], offloaded["written"])
        print(f"raw disk: {disk:.3f} s to read {offloaded['read'] // MIB} and write {offloaded['written'] // MIB} MiB")
        print(f"step / max(raw disk, in memory) = {offloaded['seconds'] / max(disk, plain['seconds']):.2f}")


if __name__ == "__main__":
    main()
