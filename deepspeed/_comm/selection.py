"""Chooses the transport for a process group."""

import os
import sys

import torch
import torch.distributed as dist

from .host import host_group
from .shared_memory import SharedMemoryTransport
from .sockets import Sockets
from .transport import DirectTransport, Transport

_CHOICES = ("auto", "torch", "collectives")
_MOST_SHARING_RANKS = 16  # A rank maps several segments of every peer, and each costs an open file.


def open_transport(group: dist.ProcessGroup, device: torch.device) -> Transport:
    """Collective. DS_TRANSPORT=torch rules out shared memory; `collectives` takes NCCL's path on any backend."""
    choice = os.environ.get("DS_TRANSPORT") or "auto"
    if choice not in _CHOICES:
        raise ValueError(f"DS_TRANSPORT={choice} is not one of {', '.join(_CHOICES)}")
    host = host_group(group)
    if host.size == 1 and choice != "collectives":
        return DirectTransport(group, device)  # With no peers it sends nothing, on any device.
    if device.type != "cpu" or "gloo" not in dist.get_backend_config(group) or choice == "collectives":
        return Transport(group, device)
    willing = choice == "auto" and sys.platform == "linux" and hasattr(os, "memfd_create")
    if all(host.exchange(willing)) and host.size <= _MOST_SHARING_RANKS and (sockets := Sockets.connect(host)):
        shared = SharedMemoryTransport(group, sockets)
        if all(host.exchange(shared.usable)):
            return shared
    return DirectTransport(group, device)
