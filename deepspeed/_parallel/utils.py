"""Helpers that clients import from this path: gradient norms across model-parallel ranks, partitions, memory."""

import copy
import itertools
import math
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

from deepspeed._comm.experts import latest_groups
from deepspeed._comm.grid import counts_in_norm
from deepspeed._comm.splits import Split
from deepspeed._parallel.norms import joined_norm
from deepspeed._parallel.pipeline.partition import partition_uniform
from deepspeed._sharding import ZeroParamStatus, holds_gradient
from deepspeed._utils.logging import print_dist, warn_once
from deepspeed._utils.timer import SynchronizedWallClockTimer
from deepspeed.accelerator import get_accelerator


@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor], max_norm: float, norm_type: float = 2, mpu: Any = None
) -> torch.Tensor:
    """torch's function of that name, with the norm taken over all experts and `mpu`'s model-parallel group.

    It raises if ZeRO holds the gradients. Set `gradient_clipping` in the config then.

    Args:
        parameters: Those whose `.grad` is scaled in place.
        max_norm: The limit of their joint norm.
        norm_type: The order of the norm.
        mpu: The program's process groups.
    """
    params = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if any(map(holds_gradient, params)):
        raise RuntimeError('ZeRO holds these gradients, not `.grad`; set "gradient_clipping" in the config instead')
    device = get_accelerator().current_device_name()
    known = latest_groups() if dist.is_initialized() else {}
    # Gradients are sorted by the name of their expert group. Those of all other parameters are under "".
    grads: dict[str, list[torch.Tensor]] = {"": []}
    for param in params:
        name = vars(param).get("group_name", "")
        found = grads.setdefault(name if name in known else "", [])
        if param.grad is not None and (mpu is None or counts_in_norm(param, mpu)):
            found.append(param.grad)
    norm = torch.nn.utils.get_total_norm(grads.pop(""), norm_type).float()
    for name in sorted(grads):
        own = torch.nn.utils.get_total_norm(grads[name], norm_type).float()
        theirs = joined_norm(own, norm_type, known[name].parallel)
        norm = torch.stack([norm.to(device), theirs]).norm(norm_type)
    if mpu is not None:
        norm = joined_norm(norm, norm_type, mpu.get_model_parallel_group())
    torch.nn.utils.clip_grads_with_norm_(params, max_norm, norm)
    return norm


def get_global_norm(norm_list: Iterable[float]) -> float:
    """The 2-norm of a vector, from the norms of its parts.

    Args:
        norm_list: The 2-norm of each part.
    """
    return math.hypot(*norm_list)


def set_random_seed(seed: int) -> None:
    """Seed Python, NumPy and torch.

    Args:
        seed: It is reduced to the range that each accepts.
    """
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**63)


def see_memory_usage(message: str, force: bool = False) -> None:
    """Print the device's and the host's memory on rank 0, and start a new peak.

    Args:
        message: It begins the line.
        force: Without it, nothing happens.
    """
    if force:
        host = psutil.virtual_memory()
        used = f"host: {(host.total - host.available) / 2**20:.0f} of {host.total / 2**20:.0f}"
        print_dist(f"{message}: {SynchronizedWallClockTimer.memory_usage()} | {used}", [0])
        get_accelerator().reset_peak_memory_stats()


def memory_status(msg: str, print_rank: int = -1, reset_max: bool = False) -> None:
    """Print the device's memory.

    Args:
        msg: It begins the line.
        print_rank: The rank that prints, or -1 for all.
        reset_max: Start a new peak first.
    """
    if reset_max:
        get_accelerator().reset_peak_memory_stats()
    print_dist(f"{msg}: {SynchronizedWallClockTimer.memory_usage()}", [print_rank])


def empty_cache() -> None:
    """Give the allocator's idle memory back to the device, and start a new peak."""
    get_accelerator().empty_cache()
    get_accelerator().reset_peak_memory_stats()


def get_inactive_params(param_list: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The stage-3 parameters that are not gathered now.

    Args:
        param_list: The parameters to choose from.
    """
    return [param for param in param_list if getattr(param, "ds_status", None) is ZeroParamStatus.NOT_AVAILABLE]


def apply_to_tensors_only(
    function: Callable[[torch.Tensor], Any], value: Any, warning_msg_fn: Callable[[Any], str] | None = None
) -> Any:
    """`value`, with `function` applied to each tensor in its nested containers.

    Args:
        function: It takes a tensor, and returns what replaces it.
        value: A tensor, or containers to any depth.
        warning_msg_fn: It words a warning about an object that may hide tensors, since its class is no container.
    """

    def visit(leaf: Any) -> Any:
        if torch.is_tensor(leaf):
            return function(leaf)
        if isinstance(leaf, dict):  # A subclass that torch does not know as a container.
            mapped = copy.copy(leaf)
            for key, item in leaf.items():
                mapped[key] = tree_map(visit, item)
            return mapped
        if warning_msg_fn and type(leaf).__module__ != "builtins":
            warn_once(warning_msg_fn(leaf))
        return leaf

    return tree_map(visit, value)


class DummyOptim:
    """Stands for no optimizer. An engine that is given one only evaluates.

    Args:
        params: The members of its one group.
    """

    def __init__(self, params: Any) -> None:
        self.param_groups = [{"params": params}]


def move_to_device(item: Any, device: Any, criterion_func: Callable[[Any], bool] | None = None) -> Any:
    """A copy of nested containers, with their tensors on a device.

    Args:
        item: A tensor, or containers to any depth.
        device: Where they go.
        criterion_func: It picks the objects to move, if they are not just the tensors.
    """
    wanted = criterion_func or torch.is_tensor
    return tree_map(lambda leaf: leaf.to(device) if wanted(leaf) else leaf, item, is_leaf=wanted)


class PartitionedTensor:
    """This rank's part of a flattened tensor that all ranks of a group had in full.

    Args:
        tensor: The full tensor. The part is copied.
        group: The ranks that divide it.
    """

    def __init__(self, tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
        self.group = group
        self.orig_size = list(tensor.shape)
        self.orig_device = tensor.device
        self.partition = partition_uniform(tensor.numel(), group.size())
        start, stop = self.partition[group.rank() :][:2]
        self.local_data = tensor.detach().reshape(-1)[start:stop].clone()

    @classmethod
    def from_meta(
        cls, meta: torch.Tensor, local_part: torch.Tensor, group: dist.ProcessGroup, device: Any = None
    ) -> "PartitionedTensor":
        """Rebuild one from its data and layout, for example after both were sent to another stage.

        Args:
            meta: What `to_meta` returned.
            local_part: What `data` returned.
            group: A group of the same size, in which this rank has the same place.
            device: Where `full` puts the tensor. By default it is the part's.
        """
        dimensions, *numbers = meta.tolist()
        shape = numbers[:dimensions]
        (ranks, rank, *partition) = numbers[dimensions:]
        if (rank, ranks) != (group.rank(), group.size()):
            raise ValueError(f"this is the part of rank {rank} of {ranks}, not of {group.rank()} of {group.size()}")
        made = cls(local_part.new_empty(0), group)
        made.orig_size = shape
        made.partition = partition
        made.local_data = local_part.detach()
        made.orig_device = torch.device(device or local_part.device)
        return made

    def to_meta(self) -> torch.Tensor:
        """The layout, as a tensor of integers."""
        numbers = [len(self.orig_size), *self.orig_size, self.group.size(), self.group.rank(), *self.partition]
        return torch.tensor(numbers, device=self.orig_device)

    def full(self, device: Any = None) -> torch.Tensor:
        """The full tensor again. Collective.

        Args:
            device: Where to put it. By default it goes where it was.
        """
        split = Split(self.group, 0, [[span] for span in itertools.pairwise(self.partition)])
        return split.join(self.local_data).view(self.orig_size).to(device or self.orig_device)

    def data(self) -> torch.Tensor:
        """This rank's part."""
        return self.local_data

    def local_size(self) -> torch.Size:
        """The shape of this rank's part."""
        return self.local_data.shape

    def full_size(self) -> list[int]:
        """The shape of the full tensor."""
        return self.orig_size
