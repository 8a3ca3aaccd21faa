"""Gives a model the weights that it will run with: cast, and read from `checkpoint`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from deepspeed._utils.fp32_names import kept_in_fp32
from deepspeed._utils.logging import warn_once
from deepspeed.checkpoint.errors import CheckpointError, listed
from deepspeed.checkpoint.pretrained import load_pretrained


def _kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """What `from_pretrained` would leave so. Other models' code may not expect mixed dtypes."""
    for module in model.modules():
        if hasattr(module, "base_model_prefix"):
            yield from kept_in_fp32(module, dtype)
            yield from (buffer for name, buffer in module.named_buffers() if name.endswith("inv_freq"))


def cast(model: nn.Module, dtype: torch.dtype) -> None:
    """As `model.to(dtype)`, but for what transformers keeps in fp32, such as rotary tables."""
    kept = {tensor for tensor in _kept_in_fp32(model, dtype) if tensor.dtype is torch.float32 or tensor.is_meta}

    def changes(tensor: torch.Tensor) -> bool:
        # Below 16 bits a float is a quantized weight, which only its own module can interpret.
        wanted = torch.float32 if tensor in kept else dtype
        return tensor.is_floating_point() and tensor.element_size() > 1 and tensor.dtype is not wanted

    # A model that is in this dtype already has chosen its buffers' precision itself.
    others = (*model.parameters(), *model.buffers()) if any(map(changes, set(model.parameters()) - kept)) else ()
    for tensor in filter(changes, (*kept, *others)):
        tensor.data = tensor.data.to(torch.float32 if tensor in kept else dtype)


def compute_buffers(module: nn.Module, initialise: Any = None, prefix: str = "") -> None:
    """No file holds a non-persistent buffer, so those on the meta device are made as transformers makes them."""
    initialise = getattr(module, "_init_weights", None) if hasattr(module, "base_model_prefix") else initialise
    blanks = {
        name: torch.empty_like(buffer, device="cpu")
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if buffer.is_meta and name in module._non_persistent_buffers_set
    }
    if blanks and initialise:
        module._buffers.update(blanks)
        with torch.no_grad():
            initialise(module)
    if unset := [name for name, blank in blanks.items() if not blank._version]:
        raise ValueError(
            f"the buffer {prefix}{unset[0]} is on the meta device, and no checkpoint holds it. Build the model with "
            "only its parameters there, as accelerate.init_empty_weights() does"
        )
    for name, child in module.named_children():
        compute_buffers(child, initialise, f"{prefix}{name}.")


def files_of(checkpoint: str | Mapping[str, Any], base_dir: str) -> list[Path]:
    """What `load_pretrained` takes, or a description that lists such files, as a dict or in a JSON file."""
    if isinstance(checkpoint, str):
        path = Path(checkpoint)
        if (path / "latest").is_file() or (path / "manifest.json").is_file():
            raise CheckpointError(f"{path} is a training checkpoint; export its weights with zero_to_fp32.py first")
        if path.suffix != ".json" or path.name.endswith(".index.json"):
            return [path]
        try:
            checkpoint = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"{path} is not a JSON description of a checkpoint: {error}") from error
    names, kind = checkpoint.get("checkpoints"), str(checkpoint.get("type", "ds_model"))
    if isinstance(names, Mapping) or checkpoint.get("parallelization") == "tp" or kind.lower() == "megatron":
        raise NotImplementedError(
            "`checkpoint` describes weights that are split already, by Megatron or save_mp_checkpoint_path, which is "
            "not supported; give whole weights"
        )
    if not names or not isinstance(names, (list, tuple)):
        raise CheckpointError(f'`checkpoint` must list its files under "checkpoints", but that is {names!r:.80}')
    return [Path(base_dir or checkpoint.get("base_dir") or "", name) for name in names]


def load(model: nn.Module, files: list[Path]) -> None:
    """Between them the files must hold every weight. A split model takes its own slices."""
    results = [load_pretrained(model, file, strict=False) for file in files]
    if missing := [key for key in results[0].missing_keys if all(key in each.missing_keys for each in results)]:
        raise CheckpointError(
            f"`checkpoint` lacks some of the model's weights: {listed(missing)}. If transformers renames or computes "
            "them as it loads, use from_pretrained in place of `checkpoint`"
        )
    if spare := [key for each in results for key in each.unexpected_keys]:
        warn_once(f"`checkpoint` has weights that the model does not use: {listed(spare)}")
