"""This machine's GPUs and cores, found without torch, and each rank's share of them."""

import contextlib
import glob
import math
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

import psutil

from deepspeed._utils.logging import logger

from .errors import LaunchError
from .job import Node

DEVICE_MASK = "CUDA_VISIBLE_DEVICES"
_CGROUP = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def visible_devices(env: Mapping[str, str]) -> list[str]:
    """The entries of CUDA_VISIBLE_DEVICES. As for CUDA, the list ends at the first that names no device."""
    devices = []
    for entry in env.get(DEVICE_MASK, "").split(","):
        if not re.fullmatch(r"[0-9]+|(GPU|MIG)-.+", entry.strip()):
            break
        devices.append(entry.strip())
    return devices


def gpu_count(env: Mapping[str, str]) -> int:
    """The machine's GPUs; 0 if the ranks are to run on the CPU."""
    if env.get("DS_ACCELERATOR", "").lower() == "cpu" or (DEVICE_MASK in env and not visible_devices(env)):
        return 0
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return len(glob.glob("/dev/nvidia[0-9]*"))
    return len(re.findall(r"^GPU \d+:", listing, re.MULTILINE))


def device_mask(node: Node, env: Mapping[str, str]) -> str | None:
    """CUDA_VISIBLE_DEVICES for the node's ranks, never wider than it is in `env`; None leaves it as it is."""
    gpus = gpu_count(env)
    wanted = [str(slot) for slot in node.slots]
    if DEVICE_MASK not in env and not gpus:
        return ",".join(wanted)
    devices = visible_devices(env) if DEVICE_MASK in env else [str(index) for index in range(gpus)]
    by_id = node.named and all(device.isdecimal() for device in devices)
    if by_id and set(wanted) <= set(devices):
        return ",".join(wanted)
    if not by_id and max(node.slots) < len(devices):
        return ",".join(devices[slot] for slot in node.slots)
    if gpus:
        source = f"{DEVICE_MASK}={env[DEVICE_MASK]}" if DEVICE_MASK in env else f"{gpus} GPU(s)"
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
