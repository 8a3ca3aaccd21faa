"""This machine's GPUs and cores, found without torch, and each rank's share of them."""

import contextlib
import functools
import glob
import math
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from deepspeed._utils.logging import logger

from .errors import LaunchError
from .job import Node

DEVICE_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_DEVICES = Path("/dev")
_CGROUP = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def mask_name(env: Mapping[str, str]) -> str:
    """The variable that chooses among the GPUs. ROCm obeys CUDA's, unless its own is set."""
    cuda, hip = DEVICE_MASKS
    return hip if hip in env and (_DEVICES / "kfd").exists() else cuda


def visible_devices(env: Mapping[str, str]) -> list[str]:
    """The entries of that variable. As for CUDA, the list ends at the first that names no device."""
    devices = []
    for entry in env.get(mask_name(env), "").split(","):
        if not re.fullmatch(r"[0-9]+|(GPU|MIG)-.+", entry.strip()):
            break
        devices.append(entry.strip())
    return devices


def gpu_count(env: Mapping[str, str]) -> int:
    """The machine's GPUs; 0 if the ranks are to run on the CPU."""
    if env.get("DS_ACCELERATOR", "").lower() == "cpu" or (mask_name(env) in env and not visible_devices(env)):
        return 0
    return _installed_gpus()


@functools.cache
def _installed_gpus() -> int:
    """nvidia-smi answers at once. Where there is a GPU's driver and no such answer, torch is asked, which is slower."""
    if count := len(re.findall(r"^GPU \d+:", _output(["nvidia-smi", "-L"]), re.MULTILINE)):
        return count
    if not (glob.glob(f"{_DEVICES}/nvidia[0-9]*") or (_DEVICES / "kfd").exists() or (_DEVICES / "dxg").exists()):
        return 0
    question = "import torch; print('GPUs:', torch.cuda.device_count())"
    answer = re.search(r"^GPUs: (\d+)$", _output([sys.executable, "-c", question]), re.MULTILINE)
    if not answer:
        raise LaunchError(
            "this machine has a GPU's driver, but neither nvidia-smi nor torch can count the GPUs. "
            "Run ds_report to see why, or set DS_ACCELERATOR=cpu to train on the CPU"
        )
    return int(answer[1])


def _output(command: list[str]) -> str:
    """What a program prints when it sees every GPU, or nothing if it cannot run."""
    env = {name: value for name, value in os.environ.items() if name not in DEVICE_MASKS}
    try:
        return subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", timeout=120).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def device_mask(node: Node, env: Mapping[str, str]) -> str | None:
    """The value of `mask_name` for the node's ranks, never wider than it is in `env`; None leaves it as it is."""
    mask = mask_name(env)
    gpus = gpu_count(env)
    wanted = [str(slot) for slot in node.slots]
    if mask not in env and not gpus:
        return ",".join(wanted)
    devices = visible_devices(env) if mask in env else [str(index) for index in range(gpus)]
    by_id = node.named and all(device.isdecimal() for device in devices)
    if by_id and set(wanted) <= set(devices):
        return ",".join(wanted)
    if not by_id and max(node.slots) < len(devices):
        return ",".join(devices[slot] for slot in node.slots)
    if gpus:
        source = f"{mask}={env[mask]}" if mask in env else f"{gpus} GPU(s)"
        if node.named:
            raise LaunchError(f"slots {','.join(wanted)} were asked for, but {node.host} has {source}")
        logger.warning(f"{node.host} runs {len(wanted)} ranks with only {source}")
    return None


def parse_core_list(text: str) -> list[int]:
    cores: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,5})\s*(?:-\s*([0-9]{1,5})\s*)?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or set(span) & set(cores):
            raise LaunchError(f"--bind_core_list: {part!r} is not a new core or a rising range, as in '0-7,16'")
        cores += span
    return cores


def _physical_cores(cpus: list[int]) -> list[list[int]]:
    """The logical CPUs, grouped by the core that they share."""
    cores: dict[str, list[int]] = {}
    for cpu in cpus:
        try:
            siblings = (_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text().strip()
        except OSError:
            siblings = str(cpu)
        cores.setdefault(siblings, []).append(cpu)
    return list(cores.values())


def _allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(psutil.cpu_count() or 1))


def _cpu_quota() -> float:
    """How many cores' worth of time a container may use, which is often far less than the cores that it sees."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = " ".join((_CGROUP / name).read_text() for name in names).split()
            if int(quota) > 0:
                return int(quota) / int(period)
    return math.inf


def thread_count(ranks: int, cpus: list[int] | None = None) -> int:
    """Threads for each of a node's ranks: a share of the physical cores, or all those among the rank's own `cpus`."""
    cores = len(_physical_cores(cpus)) if cpus else len(_physical_cores(_allowed_cpus())) / ranks
    return max(1, int(min(cores, _cpu_quota() / ranks)))


def share_cores(ranks: int, core_list: list[int] | None) -> list[list[int]]:
    """Equal runs of neighbouring cores, so that a rank tends to stay on one socket."""
    if not hasattr(os, "sched_setaffinity"):
        raise LaunchError("--bind_cores_to_rank works only on Linux")
    allowed = _allowed_cpus()
    if outside := sorted(set(core_list or []) - set(allowed)):
        raise LaunchError(f"--bind_core_list: core {outside[0]} is not among those that may be used here, {allowed}")
    cpus = core_list or allowed
    cores = _physical_cores(cpus)
    if len(cores) < ranks:
        cores = [[cpu] for cpu in cpus]
    each = len(cores) // ranks
    if not each:
        raise LaunchError(f"--bind_cores_to_rank: {ranks} ranks cannot each have their own of {len(cpus)} core(s)")
    return [[cpu for core in cores[rank * each : (rank + 1) * each] for cpu in core] for rank in range(ranks)]
