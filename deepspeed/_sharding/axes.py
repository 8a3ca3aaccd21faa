"""Makes the mesh that a config asks for."""

import math
import socket
from collections import Counter

import torch.distributed as dist

from deepspeed._comm.experts import latest_groups
from deepspeed._comm.grid import group_of, neighbours
from deepspeed._comm.quantized import QuantizedSums
from deepspeed._comm.transport import Transport
from deepspeed._config.zero import DeepSpeedZeroConfig
from deepspeed._utils.logging import warn_once

from .coordinator import coordinator_for
from .mesh import Mesh

# The lowest stage at which each key has anything to act on.
_LOWEST_STAGES = {
    "shard_size": 1,
    "zero_quantized_gradients": 1,
    "zero_quantized_weights": 3,
    "zero_quantized_nontrainable_weights": 3,
}


def make_mesh(everyone: Transport, zero: DeepSpeedZeroConfig, trains: bool) -> Mesh:
    """Collective over all ranks of the job. `everyone` has those that hold the same parameters."""
    for key, lowest in _LOWEST_STAGES.items():
        if zero.stage < lowest and getattr(zero, key) > 0:
            warn_once(f"zero_optimization.{key} has no effect below stage {lowest}")
    mesh = Mesh(everyone)
    if zero.stage and 0 < zero.shard_size < everyone.size:
        shard, replicate = _divide(everyone, zero.shard_size, "shard_size")
        mesh = Mesh(shard, replicate=replicate, both=everyone)
    if zero.stage == 3 and trains and 1 < zero.zero_hpz_partition_size < mesh.shard.size:
        node = neighbours(zero.zero_hpz_partition_size, "zero_hpz_partition_size", mesh.shard.group)
        mesh = mesh._replace(node=_transport(node, everyone))
    if zero.stage and trains and zero.zero_quantized_gradients and everyone.size > 1:
        # Only the slowest link is worth the loss.
        sums = QuantizedSums(mesh.replicate) if mesh.replicate else _sums_between_nodes(everyone)
        mesh = mesh._replace(quantized=sums)
    return mesh


def make_expert_meshes(dense: Mesh) -> dict[dist.ProcessGroup, Mesh]:
    """Collective over all ranks of the job. Under hybrid sharding, the mesh for each group of experts' replicas.

    Those of its ranks that lie in one run of `shard_size` shard the experts, and the other runs replicate them.
    """
    meshes: dict[dist.ProcessGroup, Mesh] = {}
    if dense.replicate is None:
        return meshes
    for _, groups in sorted(latest_groups().items()):
        holders = _transport(groups.replicas, dense.shard)
        ranks = sorted(rank for column in groups.columns for rank in column)
        runs = {rank: place // dense.shard.size for place, rank in enumerate(ranks)}
        counts = [count for column in groups.columns for count in Counter(map(runs.get, column)).values()]
        shard, replicate = _divide(holders, math.gcd(*counts), "shard_size")
        if replicate.size > 1:
            sums = QuantizedSums(replicate) if dense.quantized else None
            meshes[groups.replicas] = Mesh(shard, replicate=replicate, both=holders, quantized=sums)
    return meshes


def _transport(group: dist.ProcessGroup, like: Transport) -> Transport:
    return coordinator_for(group, like.device).transport


def _divide(everyone: Transport, size: int, key: str) -> tuple[Transport, Transport]:
    """The run of `size` consecutive ranks that has this one, and the ranks that have its place in the other runs."""
    run = neighbours(size, key, everyone.group)
    across = group_of(everyone.host.ranks[everyone.rank % size :: size])
    return _transport(run, everyone), _transport(across, everyone)


def _sums_between_nodes(everyone: Transport) -> QuantizedSums:
    names = everyone.host.exchange(socket.gethostname())
    size = names.count(names[0])
    is_even = names == [name for name in dict.fromkeys(names) for _ in range(size)]
    # Making groups is collective over the job, so it is done whatever this group's nodes are.
    within, across = _divide(everyone, size if is_even and size < everyone.size else 1, "the ranks of a node")
    return QuantizedSums(across, within if within.size > 1 else None)
