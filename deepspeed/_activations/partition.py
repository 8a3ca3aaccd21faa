"""Divides the inputs of checkpointed calls among tensor-parallel ranks, which each keep one share until backward.

That is right only for an input that is the same on all of them, which under Megatron's sequence parallelism, say, it is
not. So the shares are joined once in the forward too, and each rank compares the result with its own input, byte for
byte. An input that differs stays whole. The host reads the verdict only after it has queued the call's own work, so the
device does not run dry.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from deepspeed._comm import collectives as comm
from deepspeed._comm.host import host_group
from deepspeed._comm.streams import streams_for
from deepspeed._comm.transport import as_bytes
from deepspeed._utils.logging import warn_once

from .offload import SavedInput


def tensor_parallel_group(mpu: Any) -> dist.ProcessGroup | None:
    """That of an `mpu`, if it has more than one rank. Megatron's model-parallel group spans the pipeline too."""
    for kind in ("tensor_model", "slice", "model"):
        if hasattr(mpu, f"get_{kind}_parallel_world_size") and hasattr(mpu, f"get_{kind}_parallel_group"):
            is_split = getattr(mpu, f"get_{kind}_parallel_world_size")() > 1
            return getattr(mpu, f"get_{kind}_parallel_group")() if is_split else None
    return None


def _memory(dense: Tensor) -> Tensor:
    return as_bytes(dense.resolve_conj().resolve_neg().as_strided((dense.numel(),), (1,)))


def _joined(share: Tensor, group: dist.ProcessGroup) -> Tensor:
    whole = share.new_empty(len(share) * group.size())
    comm.all_gather_into_tensor(whole, share, group)
    return whole


def _rebuilt(share: Tensor, like: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _joined(share, group)[: like.nbytes].view(like.dtype).as_strided(like.shape, like.stride())


class Division:
    """The inputs of one call. All ranks of the group make it before the call, and `finish` it afterwards."""

    def __init__(self, inputs: Sequence[Tensor], group: dist.ProcessGroup) -> None:
        self._group = group
        self._shares: dict[int, Tensor] = {}  # By the input's identity.
        layouts = [(tuple(each.shape), each.stride(), str(each.dtype)) for each in inputs]
        if any(other != layouts for other in host_group(group).exchange(layouts)):
            _warn_of_difference()
        elif inputs:
            verdicts = torch.stack([self._try(each) for each in inputs])
            self._read_verdicts = streams_for(verdicts.device).start_reading(verdicts)

    def _try(self, tensor: Tensor) -> Tensor:
        """Take this rank's share, and return whether the shares of all ranks give the tensor again."""
        memory = _memory(tensor.detach())
        length = -(-tensor.numel() // self._group.size()) * tensor.itemsize
        own = memory[self._group.rank() * length :][:length]
        share = torch.cat([own, own.new_zeros(length - len(own))])
        self._shares[id(tensor)] = share
        return (_joined(share, self._group)[: len(memory)] == memory).all()

    def finish(self, saved: Sequence[tuple[int, SavedInput]]) -> None:
        """Replace the inputs that are alike on all ranks by their shares. Each comes with its tensor's identity."""
        if not self._shares:
            return
        by_rank = host_group(self._group).exchange(self._read_verdicts())
        is_alike = dict(zip(self._shares, map(all, zip(*by_rank, strict=True)), strict=True))
        if not all(is_alike.values()):
            _warn_of_difference()
        for identity, each in saved:
            if is_alike[identity] and each.values is not None:
                like = torch.empty_like(each.values, device="meta")
                each.replace(self._shares[identity], functools.partial(_rebuilt, like=like, group=self._group))


def _warn_of_difference() -> None:
    warn_once(
        "partition_activations: an input of a checkpointed call differs between the tensor-parallel ranks, "
        "so each of them keeps its own whole"
    )
