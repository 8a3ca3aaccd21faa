"""Helpers that clients import from this path."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from deepspeed._comm.collectives import get_local_rank
from deepspeed._sharding import AllExperts


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copy every tensor in nested containers into storage of its own.

    Parameters are views of large flat buffers, and `torch.save` writes the whole buffer behind a view. Every rank
    calls this under Accelerate, so of experts that are divided, only a node's first rank gets those of all ranks.

    Args:
        item: A tensor, or containers to any depth.
        device: Where the copies go.
    """
    if isinstance(item, AllExperts) and get_local_rank():
        item = item.param
    if isinstance(item, torch.Tensor):
        return item.detach().to(device, copy=True)
    if isinstance(item, Mapping):
        result: Any = copy.copy(item) if isinstance(item, dict) else {}  # A copy keeps a state dict's `_metadata`.
        for key, value in item.items():
            result[key] = clone_tensors_for_torch_save(value, device)
        return result
    if isinstance(item, list | tuple):
        clones = [clone_tensors_for_torch_save(value, device) for value in item]
        return type(item)(*clones) if hasattr(item, "_fields") else type(item)(clones)
    return item


def get_model_ckpt_name_for_rank(base_folder: str | os.PathLike[str], mp_rank_str: str) -> str:
    """The file of a tag folder that holds a model-parallel rank's `client_state`.

    Args:
        base_folder: The tag folder.
        mp_rank_str: That rank in two digits, such as "00".
    """
    from deepspeed.checkpoint import manifest
    from deepspeed.checkpoint.ranges import Ranges

    path = Path(base_folder, manifest.MANIFEST)
    if path.is_file():
        ranges = Ranges(path.parent, manifest.parse(path.read_bytes(), path))
        return os.path.join(base_folder, ranges.state_file(int(mp_rank_str)).name)
    return os.path.join(base_folder, f"mp_rank_{mp_rank_str}_model_states.pt")


def get_zero_ckpt_name_for_rank(base_folder: str | os.PathLike[str], dp_rank: int, mp_rank: int) -> str:
    """The optimizer file of a rank, in a tag folder that upstream wrote.

    Args:
        base_folder: The tag folder.
        dp_rank: The data-parallel rank.
        mp_rank: The model-parallel rank.
    """
    return os.path.join(base_folder, f"zero_pp_rank_{dp_rank}_mp_rank_{mp_rank:02}_optim_states.pt")


def get_layer_ckpt_name_for_rank(base_folder: str | os.PathLike[str], layer_id: str, tp_rank: int) -> str:
    """Upstream's name for the file of a pipeline's layer.

    Args:
        base_folder: The tag folder.
        layer_id: A name such as "layer_03".
        tp_rank: The tensor-parallel rank.
    """
    return os.path.join(base_folder, f"{layer_id}-model_{tp_rank:02}_model_states.pt")
