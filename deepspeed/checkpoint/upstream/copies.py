"""Finds the entries of a model file that only repeat a weight which upstream has also saved under its path.

Nothing in the files connects a key with a path. A converter has no model to ask, so it goes by the values.
"""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from deepspeed.checkpoint.stored import StoredTensor, memory_of

_COMPARED_ELEMENTS = 4096


def find_copies(entries: Mapping[str, Any], weights: Mapping[str, StoredTensor]) -> set[str]:
    """The keys of the entries that repeat some of `weights`. A nest of dicts counts if all its tensors do."""
    if not weights:
        return set()
    leaves = {key: dict(_leaves(key, entry)) for key, entry in entries.items()}
    unclaimed = {path: tensor for each in leaves.values() for path, tensor in each.items() if tensor.numel}
    alike = collections.defaultdict(list)
    for path, tensor in unclaimed.items():
        alike[_sample(tensor, tensor.dtype)].append(path)
    for name, weight in weights.items():
        dtypes = {tensor.dtype for tensor in unclaimed.values() if tensor.shape == weight.shape}
        paths = [path for dtype in dtypes for path in alike[_sample(weight, dtype)] if path in unclaimed]
        if paths:  # Several may have the same values, as norms do at first. The most similar name then decides.
            steps = set(name.split("."))
            del unclaimed[max(paths, key=lambda path: len(steps.intersection(path.split("."))))]
    return {key for key, each in leaves.items() if each and unclaimed.keys().isdisjoint(each)}


def _leaves(path: str, value: Any) -> Iterator[tuple[str, StoredTensor]]:
    if isinstance(value, StoredTensor):
        yield path, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(f"{path}.{key}", item)


def _sample(tensor: StoredTensor, dtype: torch.dtype) -> tuple[Any, ...]:
    values = torch.empty(min(tensor.numel, _COMPARED_ELEMENTS), dtype=dtype, device="cpu")
    tensor.read_into(values)
    return tensor.shape, dtype, bytes(memory_of(values))
