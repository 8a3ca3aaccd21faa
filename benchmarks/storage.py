"""Time loading, saving and resuming the `large` model under ZeRO-3 on two CPU ranks, and print the seconds.

python benchmarks/storage.py            with upstream's interpreter, it times upstream
python benchmarks/storage.py --convert  the peak memory of a conversion, at that size and at ten times the size

Files go to the temporary folder: set TMPDIR to choose the disk.
"""

import argparse
import contextlib
import os
import resource
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from safetensors.torch import load_file, save_file
from workloads import WORKLOADS, Model, batch

import deepspeed

WORK = WORKLOADS["cpu"]["large"]
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "optimizer": {"type": "AdamW", "params": {"lr": WORK.lr, "torch_adam": True}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": WORK.bucket},
}
OURS = hasattr(deepspeed.zero, "load_pretrained")


@contextlib.contextmanager
def timed(label: str) -> Iterator[None]:
    dist.barrier()
    start = time.perf_counter()
    yield
    dist.barrier()
    if dist.get_rank() == 0:
        print(f"{time.perf_counter() - start:7.2f} s  {label}", flush=True)


def fill(model: Model, path: Path) -> None:
    state = load_file(path) if dist.get_rank() == 0 else None
    for prefix, module in model.named_modules():
        with deepspeed.zero.GatheredParameters(list(module.parameters(recurse=False)), modifier_rank=0):
            for name, param in module.named_parameters(prefix, recurse=False):
                if state:
                    param.data.copy_(state[name])


def stepped(model: Model, config: dict[str, Any]) -> Any:
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    ids = batch(WORK, dist.get_rank(), 0, engine.device)
    engine.backward(engine(ids[:, :-1], ids[:, 1:]))
    engine.step()
    os.sync()
    return engine


def measure_times(folder: Path) -> None:
    rank, path = dist.get_rank(), folder / "model.safetensors"
    with timed("limit: copy half of the weight file into new memory"):
        share = [tensor.flatten().chunk(2)[rank].clone() for tensor in load_file(path).values()]
    if OURS:
        with timed("zero.Init(skip_init=True) and load_pretrained"):
            with deepspeed.zero.Init(config_dict_or_path=CONFIG, skip_init=True):
                model = Model(WORK)
            deepspeed.zero.load_pretrained(model, path)
    with timed("zero.Init"), deepspeed.zero.Init(config_dict_or_path=CONFIG):
        model = Model(WORK)
    with timed("fill module by module"):
        fill(model, path)
    engine = stepped(model, CONFIG)
    with timed("limit: write and sync as many bytes as a save"), open(folder / f"limit{rank}", "wb") as file:
        file.writelines(tensor.numpy().data for tensor in share * 3)
        os.fsync(file.fileno())
    del share
    with timed("save_checkpoint, and sync"):
        engine.save_checkpoint(str(folder / "blocking"))
        os.sync()
    with timed("load_checkpoint"):
        engine.load_checkpoint(str(folder / "blocking"))
    if OURS:
        engine.destroy()
        engine = stepped(model, {**CONFIG, "checkpoint": {"async_save": True}})
        for which in "first", "second":
            with timed(f"training held up by the {which} asynchronous save"):
                engine.save_checkpoint(folder / "asynchronous")
            deepspeed.checkpoint.wait_for_saves()


def save_weights(folder: Path) -> None:
    save_file(Model(WORK).state_dict(), folder / "model.safetensors")


def save_larger(folder: Path, times: int) -> None:
    """All parameters are views of one tensor, so that making the checkpoint takes little memory."""
    with torch.device("meta"):
        model = torch.nn.ModuleList(Model(WORK) for _ in range(times))
    memory = torch.randn(max(param.numel() for param in model.parameters()))
    views = {name: memory[: param.numel()].view(param.shape) for name, param in model.named_parameters()}
    model.requires_grad_(False).load_state_dict(views, assign=True)
    deepspeed.initialize(model=model, config={"train_batch_size": 1})[0].save_checkpoint(folder)


def measure_conversion(folder: Path, times: int) -> None:
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    convert_zero_checkpoint_to_fp32_state_dict(folder, folder / "weights", "200MB", safe_serialization=True)
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    size = sum(path.stat().st_size for path in (folder / "weights").iterdir())
    print(f"{size / 1e6:6.0f} MB of weights, in shards of 200 MB: peak memory grew by {growth / 1e6:.0f} MB")


def on_ranks(world: int, function: Callable[..., None], *arguments: Any) -> None:
    def start(rank: int) -> None:
        names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_SIZE": world, "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in names.items()}, MASTER_ADDR="127.0.0.1")
        deepspeed.init_distributed("gloo")
        function(*arguments)
        dist.destroy_process_group()

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    try:
        mp.start_processes(start, nprocs=world, start_method="fork")
    finally:
        for segment in Path("/dev/shm").glob(f"deepspeed*_127.0.0.1_{port}_*"):  # Upstream leaves these behind.
            segment.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--convert", action="store_true", help="measure conversions, which takes 20 GB of disk")
    if parser.parse_args().convert:
        for times in 1, 10:
            with tempfile.TemporaryDirectory() as folder:
                on_ranks(1, save_larger, Path(folder), times)
                on_ranks(1, measure_conversion, Path(folder), times)
    else:
        with tempfile.TemporaryDirectory() as folder:
            on_ranks(1, save_weights, Path(folder))
            on_ranks(2, measure_times, Path(folder))


if __name__ == "__main__":
    main()
