"""A checkpoint's weights as an ordinary state dict, in memory or in files that `from_pretrained` reads."""

import json
import re
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from deepspeed._utils.dtypes import find_dtype
from deepspeed._utils.logging import logger
from deepspeed.checkpoint.errors import NeedsPickle, listed
from deepspeed.checkpoint.filesystem import durable_file, make_folder, replacing, write_bytes
from deepspeed.checkpoint.state import SavedState
from deepspeed.checkpoint.stored import StoredTensor
from deepspeed.checkpoint.tensorfile import write_tensors

_UNITS = {"": 1, "B": 1} | {f"{p}{i}B": b**n for n, p in enumerate("KMGT", 1) for i, b in (("", 1000), ("I", 1024))}


@dataclass(eq=False)
class LazyTensor:
    """A tensor that `contiguous()` reads."""

    stored: StoredTensor
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.stored.shape)

    @property
    def nbytes(self) -> int:
        return self.stored.numel * self.dtype.itemsize

    def contiguous(self) -> torch.Tensor:
        return self.stored.read(self.dtype)


def lazy_state_dict(
    state: SavedState, dtype: torch.dtype | None, exclude_frozen: bool = False, for_module: bool = False
) -> dict[str, Any]:
    """Floating-point tensors take `dtype`; None keeps the dtypes of the module. Tied names share one entry.

    for_module: give exactly what the module had listed, for its own loader. Otherwise the weights that it had not
    listed are added in place of any copies of them, and an entry that needs pickle, where that is not allowed, is left
    out.
    """

    def lazy(tensor: StoredTensor, own: torch.dtype) -> LazyTensor:
        return LazyTensor(tensor, dtype if dtype and own.is_floating_point else own)

    entries: dict[str, Any] = {name: lazy(tensor, tensor.dtype) for name, tensor in state.buffers.items()}
    for name, parameter in state.parameters.items():
        if parameter.trained or not exclude_frozen:
            entries[name] = lazy(parameter.tensor, parameter.dtype)
    for key, read in state.extra.items():
        try:
            entries[key] = read()
        except NeedsPickle:
            if for_module:
                raise
    if pickled := [key for key in state.extra if key not in entries]:
        logger.warning(f"Only pickle can restore these entries, so they are left out: {listed(pickled)}")
    names = {key: state.aliases.get(key, key) for key in state.keys}
    result = OrderedDict((key, entries[name]) for key, name in names.items() if name in entries)
    if for_module:
        return result
    copies = state.copies()
    result = OrderedDict((key, entry) for key, entry in result.items() if names[key] not in copies)
    for name, parameter in state.unlisted.items():
        if parameter.trained or not exclude_frozen:
            result.setdefault(name, lazy(parameter.tensor, parameter.dtype))
    for alias, name in state.aliases.items():
        if name in result:
            result.setdefault(alias, result[name])
    return result


def materialize(entries: dict[str, Any], progress: tqdm | None = None) -> dict[str, Any]:
    tensors = {}
    for value in entries.values():
        if isinstance(value, LazyTensor) and id(value) not in tensors:
            tensors[id(value)] = value.contiguous()
            if progress is not None:
                progress.update(value.nbytes)
    return OrderedDict((key, tensors.get(id(value), value)) for key, value in entries.items())


def parse_size(size: int | str | None) -> float:
    if size is None:
        return float("inf")
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([A-Z]*)", str(size).strip().upper())
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise ValueError(f"max_shard_size is {size!r}; give a number of bytes, or a size such as '5GB' or '500MiB'")
    return float(match[1]) * _UNITS[match[2]]


def parse_dtype(dtype: torch.dtype | str) -> torch.dtype:
    found = find_dtype(dtype)
    if found is None or not found.is_floating_point:
        raise ValueError(f"{dtype!r} is not a floating-point dtype such as float32, bfloat16 or float16")
    return found


def write_state_dict(content: dict[str, Any], path: Path, safetensors: bool) -> None:
    """One file, which takes its name only once it is whole."""
    with replacing(path) as temporary:
        if not safetensors:
            with durable_file(temporary) as file:
                torch.serialization.save(content, file)
            return
        others = [key for key, value in content.items() if not isinstance(value, torch.Tensor)]
        if others:
            raise ValueError(f"Safetensors holds only tensors, which these entries are not: {listed(others)}")
        write_tensors(temporary, content)


def write_shards(entries: dict[str, Any], folder: Path, max_shard_size: int | str | None, safetensors: bool) -> None:
    """Write the files that `save_pretrained` would, holding one of them in memory at a time."""
    stem, suffix = ("model", "safetensors") if safetensors else ("pytorch_model", "bin")
    others = [key for key, value in entries.items() if safetensors and not isinstance(value, LazyTensor)]
    if others:
        logger.warning(f"Safetensors holds only tensors, so these entries are left out: {listed(others)}")
    shards = _plan({key: value for key, value in entries.items() if key not in others}, parse_size(max_shard_size))
    names = [f"{stem}-{number:05}-of-{len(shards):05}.{suffix}" for number in range(1, len(shards) + 1)]
    names = [f"{stem}.{suffix}"] if len(shards) == 1 else names
    index = folder / f"{stem}.{suffix}.index.json"
    total = sum({id(value): value.nbytes for value in entries.values() if isinstance(value, LazyTensor)}.values())
    make_folder(folder)
    index.unlink(missing_ok=True)  # An interrupted export must not pass for a whole one.
    with tqdm(desc="Writing weights", total=total, unit="B", unit_scale=True, disable=None) as progress:
        for name, shard in zip(names, shards, strict=True):
            write_state_dict(materialize(shard, progress), folder / name, safetensors)
    for path in folder.iterdir():  # An earlier export's files would be loaded in place of these.
        if re.fullmatch(rf"{stem}(-\d{{5}}-of-\d{{5}})?\.{suffix}", path.name) and path.name not in names:
            path.unlink()
    if not safetensors and any((folder / f"model.safetensors{end}").exists() for end in ("", ".index.json")):
        logger.warning(f"{folder} also holds safetensors weights, which from_pretrained loads in place of these")
    if len(shards) > 1:
        places = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
        with replacing(index) as temporary:
            document = {"metadata": {"total_size": total}, "weight_map": places}
            write_bytes(temporary, json.dumps(document, indent=2).encode())


def _plan(entries: dict[str, Any], limit: float) -> list[dict[str, Any]]:
    shards: list[dict[str, Any]] = [{}]
    homes: dict[int, dict[str, Any]] = {}  # Tied names stay in one file, where they can share their tensor.
    size = 0
    for key, value in entries.items():
        if id(value) not in homes:
            added = value.nbytes if isinstance(value, LazyTensor) else 0
            if size and size + added > limit:
                shards.append({})
                size = 0
            homes[id(value)] = shards[-1]
            size += added
        homes[id(value)][key] = value
    return shards
