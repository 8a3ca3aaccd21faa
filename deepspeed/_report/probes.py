"""What each rank of `ds_report --cluster` tries. A probe returns plain data, or raises."""

import contextlib
import datetime
import hashlib
import importlib.metadata
import os
import platform
import resource
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import deepspeed
from deepspeed._comm import addresses, startup
from deepspeed._utils.torch_internals import standalone_group
from deepspeed._version import __version__
from deepspeed.accelerator import get_accelerator
from deepspeed.accelerator.real_accelerator import unused_accelerator

from .problems import Problem

_LIBRARIES = ("transformers", "accelerate", "peft", "trl", "lightning", "numpy", "safetensors")
# A GPU's network needs a large message to reach its speed.
_MESSAGE_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}
_REPEATS = 5
_LEAST_LOCKED_BYTES = 1 << 30
_INFINIBAND = Path("/dev/infiniband")


def attempt(seconds: float, probe: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """The probe's result under "value", or else what went wrong under "error". One that hangs is left behind."""
    outcomes: list[dict[str, Any]] = []

    def run() -> None:
        try:
            outcomes.append({"value": probe(*arguments)})
        except Exception as error:
            outcomes.append({"error": str(error).strip() or type(error).__name__})

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    return outcomes[0] if outcomes else {"error": f"no result after {seconds:g} s"}


def identity() -> tuple[str, str]:
    """This rank's host, and the number of its node, if the starter gives one. Cloned machines can share a name."""
    return socket.gethostname(), os.environ.get("CROSS_RANK") or os.environ.get("GROUP_RANK", "")


def describe(own_problems: Callable[[], Iterable[Problem]]) -> dict[str, Any]:
    """What must be the same on all nodes, and what is wrong on this one. `own_problems` are plain ds_report's."""
    versions = {
        "deepspeed": f"{__version__} (source {_source_digest()})",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "accelerator": get_accelerator().device_name(),
    }
    if versions["accelerator"] == "cuda":
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    problems = list(_limits())
    if os.environ.get("LOCAL_RANK", "0") == "0":
        problems += own_problems()
    return {"versions": versions, "problems": problems}


def _source_digest() -> str:
    """Two checkouts can have one version number and different code."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        if "op_builder" not in path.parts:  # A checkout has a link there, which is not followed.
            digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


def _limits() -> Iterable[Problem]:
    if get_accelerator().device_name() == "cpu" and (reason := unused_accelerator()):
        yield Problem(reason, "repair that, leave the node out, or set DS_ACCELERATOR=cpu")
    needed = startup.descriptors_needed(int(os.environ["WORLD_SIZE"]))
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= allowed < needed:
        what = f"a rank may open only {allowed} files and sockets, and this job can need {needed}"
        yield Problem(what, "raise the hard limit (`ulimit -Hn`) of whatever starts the ranks there")
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if get_accelerator().device_name() == "cuda" and _INFINIBAND.exists() and 0 <= locked < _LEAST_LOCKED_BYTES:
        what = f"a rank may lock only {locked >> 10} KiB of memory, which is too little for InfiniBand"
        yield Problem(what, "make `ulimit -l` unlimited there; for a container, pass --ulimit memlock=-1")
    for setting in addresses.SETTINGS:
        if (names := os.environ.get(setting)) and not addresses.interface_address(names):
            what = f"{setting}={names} selects no interface that is up and has an address"
            yield Problem(what, "name one that `ip -brief address` lists on every node, or unset it")


def listen(kept: contextlib.ExitStack) -> tuple[str, int]:
    """Open a port as the host channel does, until `kept` closes. Returns where the others should connect."""
    address = addresses.choose_address(os.environ["MASTER_ADDR"], int(os.environ["WORLD_SIZE"]))
    both = address == addresses.STORE_HOST and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
    listener = kept.enter_context(socket.create_server((address, 0), family=family, dualstack_ipv6=both))
    return address or os.environ["MASTER_ADDR"], listener.getsockname()[1]


def connect(address: str, port: int, seconds: float) -> None:
    """Connect to a port that `listen` has opened."""
    socket.create_connection((address, port), seconds).close()


def time_all_reduce(store: dist.Store, rank: int, size: int) -> float:
    """The bus bandwidth in bytes a second, over the job's backend, among `size` ranks that meet in `store`."""
    device = startup.select_device()
    backend = startup.prepare_backend(None, int(os.environ["WORLD_SIZE"]))
    # NCCL would end the process at its timeout, so `attempt` keeps the time.
    group = standalone_group(backend, store, rank, size, datetime.timedelta(days=1))
    values = torch.empty(_MESSAGE_BYTES[device.type] // 4, device=device)
    times = []
    for _ in range(_REPEATS):
        values.fill_(1)
        get_accelerator().synchronize()
        start = time.perf_counter()
        group.allreduce([values]).wait()
        get_accelerator().synchronize()
        times.append(time.perf_counter() - start)
        if not values.eq(size).all():
            raise RuntimeError("the sum is wrong")
    return values.nbytes * 2 * (size - 1) / size / min(times)


def write_mark(scratch: str, node: int) -> int:
    """Leave this node's file in the folder. Returns the free bytes there."""
    os.makedirs(scratch, exist_ok=True)
    with open(os.path.join(scratch, f"node{node}"), "w") as file:
        file.write(str(node))
        file.flush()
        os.fsync(file.fileno())
    return shutil.disk_usage(scratch).free


def sees_mark(scratch: str, node: int, seconds: float) -> bool:
    """Whether that node's file shows here in time. A network file system may list a folder from its cache."""
    deadline = time.monotonic() + seconds
    while not os.path.exists(os.path.join(scratch, f"node{node}")):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def train_and_save(scratch: str, seconds: float) -> float:
    """Take a step at stage 3, save, take another and load. Returns the seconds that the save took."""
    deepspeed.init_distributed(timeout=datetime.timedelta(seconds=seconds))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    }
    engine = deepspeed.initialize(model=torch.nn.Linear(256, 256), config=config)[0]
    inputs = torch.ones(1, 256, device=engine.device)

    def step() -> torch.Tensor:
        outputs = engine(inputs)
        engine.backward(outputs.sum())
        engine.step()
        return outputs.detach()

    step()
    start = time.perf_counter()
    engine.save_checkpoint(scratch)
    elapsed = time.perf_counter() - start
    saved = step()
    engine.load_checkpoint(scratch)
    if not torch.equal(step(), saved):
        raise RuntimeError("the weights that were loaded are not those that were saved")
    return elapsed
