"""Helpers that clients import from this path."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copy every tensor in nested containers into storage of its own.

    Parameters are views of large flat buffers, and `torch.save` writes the whole buffer behind a view.
    """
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
    """The file of a tag folder that holds a model-parallel rank's `client_state`."""
    from deepspeed.checkpoint import manifest

    path = Path(base_folder, manifest.MANIFEST)
    if path.is_file():
        return os.path.join(
            base_folder, manifest.parse(path.read_bytes(), path).parts[int(mp_rank_str)].ranks[0].client
        )
    return os.path.join(base_folder, f"mp_rank_{mp_rank_str}_model_states.pt")
