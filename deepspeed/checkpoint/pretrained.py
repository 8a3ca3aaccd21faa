"""Fills a model from weight files. Each rank reads only the ranges that it owns, so none holds the whole model."""

import functools
import json
import re
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from deepspeed._sharding import flush_parameters
from deepspeed._utils.logging import warn_once
from deepspeed.checkpoint.errors import CheckpointError, agree, damaged, listed
from deepspeed.checkpoint.folder import PathLike
from deepspeed.checkpoint.inventory import Inventory, LiveParameter
from deepspeed.checkpoint.model_names import under_model_names
from deepspeed.checkpoint.resplit import sliced
from deepspeed.checkpoint.stacks import own_experts
from deepspeed.checkpoint.stored import StoredTensor
from deepspeed.checkpoint.tensorfile import open_tensors
from deepspeed.checkpoint.torchfile import TorchFile

# What `save_pretrained` writes, in the order in which it is preferred.
_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


class LoadedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def load_pretrained(
    model: torch.nn.Module, path: PathLike, prefix: str | None = None, strict: bool = True
) -> LoadedKeys:
    """Fill a model with saved weights. It is collective if the model is sharded: each rank reads only its own ranges.

    Values are cast to the model's dtypes, and one of several tied names is enough. Names and shapes are checked before
    anything changes. A weight that `zero.Init(skip_init=True)` left empty and that nothing has filled raises when it is
    used.

    Args:
        model: A model or its engine.
        path: A safetensors or .bin file, an index of such files, or a folder that `save_pretrained` wrote.
        prefix: What the file's names have in front of the model's, or the model's in front of the file's. It defaults
            to a transformers model's `base_model_prefix`, if that helps.
        strict: If false, missing and unexpected names are returned, and are no error.
    """
    module = model.get_submodule("module") if "_sharding" in vars(model) else model  # An engine stands for its module.
    params = list(module.parameters())
    hosts = [coordinator.transport.host for coordinator in flush_parameters(params)]

    def together(action: Callable[[], Any]) -> Any:
        for host in hosts:
            action = functools.partial(agree, host, action)
        return action()

    load = together(lambda: _Load(module, Path(path), prefix, strict))
    together(load.write)
    return load.keys


class _Load:
    def __init__(self, module: torch.nn.Module, path: Path, prefix: str | None, strict: bool) -> None:
        inventory = self.inventory = Inventory(module)
        inventory.check_writable()
        entries = under_model_names(_renamed(_open(path), inventory, prefix), module, inventory.entries)
        slices = inventory.slices()
        self.tensors = {k: sliced(v, slices.get(k)) for k, v in entries.items() if isinstance(v, StoredTensor)}
        for each in inventory.parameters:
            self.tensors |= {key: own_experts(self.tensors[key], each) for key in each.keys if key in self.tensors}
        tied = {
            key for each in inventory.parameters if any(key in self.tensors for key in each.keys) for key in each.keys
        }
        self.keys = LoadedKeys(
            [key for key in inventory.entries if key not in self.tensors and key not in tied],
            _unexpected(
                module, (key for key in entries if key not in inventory.entries and not inventory.is_elsewhere(key))
            ),
        )
        problems = {"Wrong shape": inventory.misshapen(self.tensors)}
        if strict:
            problems |= {"Missing keys": self.keys.missing_keys, "Unexpected keys": self.keys.unexpected_keys}
        if lines := [f"{kind}: {listed(names)}." for kind, names in problems.items() if names]:
            raise CheckpointError(" ".join([f"The weights in {path} do not fit the model.", *lines]))

    def write(self) -> None:
        for parameter in self.inventory.parameters:
            if keys := [key for key in parameter.keys if key in self.tensors]:
                _fill(parameter, self.tensors[keys[-1]])
        for buffer in self.inventory.module.buffers():
            if buffer.is_meta and any(self.inventory.entries.get(key) is buffer for key in self.tensors):
                give_memory(buffer)
        wanted = self.inventory.buffers.keys() | self.inventory.extra.keys()
        if rest := {key: tensor.read() for key, tensor in self.tensors.items() if key in wanted}:
            self.inventory.load_rest(rest)


def _fill(parameter: LiveParameter, source: StoredTensor) -> None:
    record = parameter.record
    if record is None:
        if parameter.param.is_meta:
            give_memory(parameter.param)
        source.read_into(parameter.param)
        return
    if record.full is None:
        source.read_into(record.shard, record.start)
    else:
        source.read_into(record.full)
    record.mark_written()


def give_memory(tensor: torch.Tensor) -> None:
    """Move a meta tensor to the CPU. It stays the same object, so ties hold."""
    real = torch.empty_like(tensor, device="cpu")
    if isinstance(tensor, torch.nn.Parameter):
        real = torch.nn.Parameter(real, tensor.requires_grad)
    vars(real).update(vars(tensor))
    torch.utils.swap_tensors(tensor, real)


def _open(path: Path) -> dict[str, Any]:
    if path.is_dir():
        found = [path / name for name in _FILES if (path / name).exists()]
        found = found or sorted(path.glob("*.index.json")) or sorted(path.glob("*.safetensors"))
        if not found or (len(found) > 1 and found[0].name not in _FILES):
            raise FileNotFoundError(f"{path} has none of {listed(_FILES)}, nor a single other weight file or index")
        path = found[0]
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}")
    return _open_index(path) if path.suffix == ".json" else _open_file(path)


def _open_index(path: Path) -> dict[str, Any]:
    try:
        places = dict(json.loads(path.read_bytes())["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, f"it is not an index with a weight_map ({error!r})") from error
    for name in places.values():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{path} names {name}, which is outside its folder")
    files = {name: _open_file(path.parent / name) for name in dict.fromkeys(places.values())}
    if absent := [f"{key} in {name}" for key, name in places.items() if key not in files[name]]:
        raise CheckpointError(f"{path} promises what is not there: {listed(absent)}")
    return {key: files[name][key] for key, name in places.items()}


def _open_file(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        start = file.read(9)
    if path.suffix == ".safetensors" or start[8:] == b"{":
        return open_tensors(path)
    if start[:1] == b"\x80" and not zipfile.is_zipfile(path):
        warn_once(f"{path} is in torch's format from before 1.6, which every rank has to read whole")
        content = torch.load(path, map_location="cpu", weights_only=True)
    else:
        content = TorchFile(path).content
    if not isinstance(content, dict) or not all(isinstance(key, str) for key in content):
        raise CheckpointError(f"{path} does not hold a state dict")
    return {key: _stored(value) if torch.is_tensor(value) else value for key, value in content.items()}


def _stored(tensor: torch.Tensor) -> StoredTensor:
    return StoredTensor(tuple(tensor.shape), tensor.dtype, load=lambda: tensor)


def _renamed(entries: dict[str, Any], inventory: Inventory, prefix: str | None) -> dict[str, Any]:
    """The file's entries under the model's names. Those outside a prefix that was asked for are not meant."""
    text = getattr(inventory.module, "base_model_prefix", "") if prefix is None else prefix
    if not text:
        return entries
    text = text.removesuffix(".") + "."
    stripped = {key.removeprefix(text): value for key, value in entries.items() if key.startswith(text) or not prefix}
    added = {text + key: value for key, value in entries.items()}
    choices = [stripped, added] if prefix else [entries, stripped, added]
    best = max(choices, key=lambda choice: len(choice.keys() & inventory.entries.keys()))
    if prefix and not best.keys() & inventory.entries.keys():
        raise CheckpointError(f"With the prefix {prefix!r} no name matches. The file has {listed(entries, 4)}")
    return best


def _unexpected(module: torch.nn.Module, keys: Iterable[str]) -> list[str]:
    """Old files hold buffers that the model now computes, and transformers models list what else to pass over."""
    computed = dict(module.named_buffers(remove_duplicate=False))
    patterns = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    return [key for key in keys if key not in computed and not any(re.search(pattern, key) for pattern in patterns)]
