"""Chooses the job's nodes and slots from the hostfile and the flags."""

import argparse
import os
import re
import socket
import subprocess

from deepspeed._utils.logging import logger

from .arguments import DEFAULT_HOSTFILE
from .errors import LaunchError
from .files import read_hostfile
from .hardware import gpu_count, mask_name, visible_devices
from .job import Node


def choose_nodes(args: argparse.Namespace) -> list[Node]:
    flag, spec = ("--include", args.include) if args.include else ("--exclude", args.exclude)
    chosen = _parse_filter(flag, spec)
    if os.path.exists(args.hostfile):
        pool = _pool_from_hostfile(args)
    elif args.launcher == "slurm" and "SLURM_JOB_NODELIST" in os.environ and not args.no_ssh:
        if args.hostfile != DEFAULT_HOSTFILE:
            logger.warning(f"there is no hostfile at {args.hostfile}, so the nodes of Slurm's allocation are used")
        pool = _pool_from_allocation(args)
    else:
        if args.hostfile != DEFAULT_HOSTFILE:
            logger.warning(f"there is no hostfile at {args.hostfile}, so only this machine is used")
        here = ("127.0.0.1", socket.gethostname())
        chosen = {"localhost" if host in here else host: slots for host, slots in chosen.items()}
        pool = _pool_without_hostfile(args, chosen.get("localhost", []))
    return _filter(pool, flag, chosen) if chosen else _take_first(pool, args.num_nodes, args.num_gpus)


def _pool_from_hostfile(args: argparse.Namespace) -> list[Node]:
    hosts = read_hostfile(args.hostfile)
    # Our mask goes to every node, except where each has its own: under Slurm and with --no_ssh.
    shared_mask = not (args.no_ssh or args.launcher == "slurm")
    limit = len(visible_devices(os.environ)) if shared_mask else 0
    if 0 < limit < max(hosts.values()) and not (args.num_gpus or ":" in args.include + args.exclude):
        logger.warning(f"{mask_name(os.environ)} limits each node to {limit} of its slots")
        hosts = {host: min(slots, limit) for host, slots in hosts.items()}
    return [Node(host, list(range(slots))) for host, slots in hosts.items()]


def _pool_from_allocation(args: argparse.Namespace) -> list[Node]:
    """The nodes that Slurm has given the job. Each is taken to have as many GPUs as this one."""
    try:
        hosts = subprocess.check_output(["scontrol", "show", "hostnames"], text=True).split()
    except (OSError, subprocess.CalledProcessError) as error:
        raise LaunchError(f"cannot list the nodes of Slurm's allocation, so give a --hostfile: {error}") from None
    # The shell of salloc often runs on a login node, whose GPUs say nothing about the allocation's.
    if not args.num_gpus and os.environ.get("SLURMD_NODENAME") not in hosts:
        raise LaunchError("this machine is not in Slurm's allocation, so give the ranks a node with --num_gpus")
    slots = args.num_gpus or len(visible_devices(os.environ)) or gpu_count(os.environ) or 1
    return [Node(host, list(range(slots))) for host in hosts]


def _pool_without_hostfile(args: argparse.Namespace, named: list[int]) -> list[Node]:
    devices = visible_devices(os.environ)
    if args.num_gpus:
        node = Node("localhost", list(range(args.num_gpus)))
    elif args.include and named:  # Whether these exist is checked as on any other node, when its ranks start.
        node = Node("localhost", named)
    elif devices and all(device.isdecimal() for device in devices):
        node = Node("localhost", [int(device) for device in devices], named=True)
    else:
        node = Node("localhost", list(range(len(devices) or gpu_count(os.environ) or 1)))
    if (args.num_nodes or 1) == 1:
        return [node]
    if not (args.no_ssh and args.master_addr):
        raise LaunchError(f"--num_nodes {args.num_nodes} needs a hostfile, or --no_ssh with --master_addr")
    return [Node(f"node {index}", node.slots, node.named) for index in range(args.num_nodes)]


def _parse_filter(flag: str, spec: str) -> dict[str, list[int]]:
    """The slots of each host in HOST[:SLOT,...][@...]; an empty list stands for all."""
    if not spec:
        return {}
    chosen: dict[str, list[int]] = {}
    for part in spec.split("@"):
        match = re.fullmatch(r"\s*([^\s:,]+)\s*(?::\s*([0-9]+(?:\s*,\s*[0-9]+)*)\s*)?", part)
        if not match:
            raise LaunchError(f"{flag}: {part!r} is not HOST or HOST:SLOT,SLOT,...; hosts are joined with '@'")
        slots = [int(slot) for slot in match[2].split(",")] if match[2] else []
        if match[1] in chosen or len(set(slots)) < len(slots):
            raise LaunchError(f"{flag}: {match[1]}, or one of its slots, is named twice in {spec!r}")
        chosen[match[1]] = slots
    return chosen


def _filter(pool: list[Node], flag: str, chosen: dict[str, list[int]]) -> list[Node]:
    available = {node.host: node.slots for node in pool}
    for host, slots in chosen.items():
        if host not in available:
            raise LaunchError(f"{flag}: there is no host {host}; the hosts are {', '.join(available)}")
        if missing := [slot for slot in slots if slot not in available[host]]:
            raise LaunchError(f"{flag}: {host} has no slot {missing[0]}; its slots are {available[host]}")
    nodes = []
    for node in pool:
        listed = (chosen[node.host] or node.slots) if node.host in chosen else []
        slots = listed if flag == "--include" else [slot for slot in node.slots if slot not in listed]
        if slots:
            nodes.append(Node(node.host, slots, node.named or bool(chosen.get(node.host))))
    if not nodes:
        raise LaunchError("--exclude leaves no slot to run on")
    return nodes


def _take_first(pool: list[Node], num_nodes: int | None, num_gpus: int | None) -> list[Node]:
    if num_nodes and num_nodes > len(pool):
        raise LaunchError(f"--num_nodes is {num_nodes}, but there are only {len(pool)}")
    nodes = pool[:num_nodes]
    if not num_gpus:
        return nodes
    if short := [node.host for node in nodes if len(node.slots) < num_gpus]:
        logger.warning(f"--num_gpus {num_gpus} is more than the hostfile's slots for {', '.join(short)}")
    return [Node(node.host, list(range(num_gpus))) for node in nodes]
