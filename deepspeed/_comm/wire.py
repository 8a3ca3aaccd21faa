"""Values as bytes, for the host channel. Reading a message runs no code that the sender chose.

A message is the length of a JSON text, that text, and then the raw bytes of its tensors, arrays and byte strings.
None, numbers and text stand for themselves in the JSON. Any other value is a list that begins with its kind.
"""

import dataclasses
import enum
import json
import pathlib
import sys
from typing import Any

import numpy as np
import torch

_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}


class NotPlain(TypeError):
    """The value is of a class that only pickle could rebuild."""


def encode(value: Any) -> bytes:
    blobs: list[Any] = []
    text = json.dumps([_describe(value, blobs), [len(blob) for blob in blobs]], separators=(",", ":")).encode()
    return b"".join([len(text).to_bytes(8, "little"), text, *blobs])


def decode(message: bytes) -> Any:
    """Tensors come back on the host, contiguous, and in memory of their own."""
    position = 8 + int.from_bytes(message[:8], "little")
    description, lengths = json.loads(message[8:position])
    blobs = []
    for length in lengths:
        blobs.append(memoryview(message)[position : position + length])
        position += length
    return _build(description, blobs)


def _describe(value: Any, blobs: list[Any]) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if _COLLECTIONS.get(kind.__name__) is kind:
        return [kind.__name__, *[each if type(each) in _SCALARS else _describe(each, blobs) for each in value]]
    if kind is dict:
        return ["dict", *[_describe(each, blobs) for pair in value.items() for each in pair]]
    if kind is bytes:
        blobs.append(value)
        return ["bytes", len(blobs) - 1]
    if kind is torch.dtype:
        return ["dtype", str(value).removeprefix("torch.")]
    if kind in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided and not value.is_quantized:
        flat = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach()).view(-1)
        blobs.append(flat.view(torch.uint8).numpy().data if flat.numel() else b"")
        return ["tensor", len(blobs) - 1, _describe(value.dtype, blobs), list(value.shape)]
    if kind is np.ndarray and value.dtype.kind in "biufc":
        blobs.append(value.tobytes())
        return ["array", len(blobs) - 1, value.dtype.str, value.shape]
    if isinstance(value, pathlib.Path):
        return ["path", str(value)]
    if kind.__module__.startswith("deepspeed.") and (fields := _fields(value)) is not None:
        return ["record", kind.__module__, kind.__qualname__, *[_describe(each, blobs) for each in fields]]
    raise NotPlain(f"a {kind.__module__}.{kind.__qualname__} cannot be sent between ranks as plain data")


def _fields(record: Any) -> list[Any] | None:
    """The arguments that rebuild one of this package's named tuples, enums and dataclasses."""
    if isinstance(record, tuple):
        return list(record)
    if isinstance(record, enum.Enum):
        return [record.value]
    if dataclasses.is_dataclass(record):
        return [getattr(record, field.name) for field in dataclasses.fields(record)]
    return None


def _build(description: Any, blobs: list[memoryview]) -> Any:
    if type(description) is not list:
        return description
    kind, *parts = description
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind]([_build(each, blobs) if type(each) is list else each for each in parts])
    if kind == "dict":
        built = [_build(each, blobs) for each in parts]
        return dict(zip(built[::2], built[1::2], strict=True))
    if kind == "bytes":
        return bytes(blobs[parts[0]])
    if kind == "dtype" and isinstance(dtype := vars(torch).get(parts[0]), torch.dtype):
        return dtype
    if kind == "tensor":
        tensor = torch.empty(parts[2], dtype=_build(parts[1], blobs), device="cpu")
        if tensor.numel():
            tensor.view(-1).view(torch.uint8).numpy().data[:] = blobs[parts[0]]
        return tensor
    if kind == "array":
        return np.frombuffer(blobs[parts[0]], dtype=parts[1]).reshape(parts[2]).copy()
    if kind == "path":
        return pathlib.Path(parts[0])
    if kind == "record":
        return _record_class(parts[0], parts[1])(*[_build(each, blobs) for each in parts[2:]])
    raise ValueError(f"a message from another rank holds an unknown {kind}; all ranks need the same version")


def _record_class(module: str, name: str) -> Any:
    """Nothing is imported, and only a class that holds nothing but its fields is admitted."""
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    is_ours = isinstance(found, type) and found.__module__.startswith("deepspeed.")
    if is_ours and (issubclass(found, tuple | enum.Enum) or dataclasses.is_dataclass(found)):  # type: ignore[arg-type]
        return found
    raise ValueError(f"a message from another rank holds an unknown {name}; all ranks need the same version")
