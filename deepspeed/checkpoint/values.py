"""Small Python values as JSON, and back without loss: scheduler state, hyperparameters, step counts.

What JSON lacks is written as `{"$": kind, "value": ...}`. Only an object of the client's own class needs pickle.
Large tensors go to a store, if there is one, and leave only their key in the JSON.
"""

import base64
import collections
import io
import math
from collections.abc import Callable
from typing import Any

import torch

from deepspeed._utils.dtypes import dtype_name, find_dtype
from deepspeed.checkpoint.errors import CheckpointError, NeedsPickle
from deepspeed.checkpoint.stored import blocks_of, memory_of

Store = Callable[[torch.Tensor], str]
Fetch = Callable[[str], torch.Tensor]

_INLINE_BYTES = 256
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": collections.OrderedDict, "Counter": collections.Counter}


def named_dtype(name: str) -> torch.dtype:
    dtype = find_dtype(name)
    if dtype is None:
        raise CheckpointError(f"The checkpoint holds the dtype {name!r}, which torch {torch.__version__} lacks")
    return dtype


def pickled(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.serialization.save(value, buffer)  # Some clients replace torch.save while they save.
    return buffer.getvalue()


def unpickled(data: bytes) -> Any:
    return torch.serialization.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def encode(value: Any, store: Store | None = None) -> Any:
    """The value in a form that JSON can hold.

    Without a store the result is only a description: an object that would need pickle is replaced by its text.
    """
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else _tagged("float", repr(value))
    if kind is list:
        return [encode(item, store) for item in value]
    if kind is dict and "$" not in value and all(type(key) is str for key in value):
        return {key: encode(item, store) for key, item in value.items()}
    if kind in _SEQUENCES.values():
        return _tagged(kind.__name__, [encode(item, store) for item in value])
    if kind in _MAPPINGS.values():
        return _tagged(kind.__name__, [[encode(key, store), encode(item, store)] for key, item in value.items()])
    if kind is bytes:
        return _tagged("bytes", encode(bytes_as_tensor(value), store))
    if kind is torch.dtype:
        return _tagged("dtype", dtype_name(value))
    if kind in (torch.Tensor, torch.nn.Parameter) and is_dense(value):
        if store and value.nbytes > _INLINE_BYTES:
            return _tagged("stored", store(value))
        text = base64.b64encode(b"".join(blocks_of(value))).decode()
        return _tagged("tensor", [dtype_name(value.dtype), list(value.shape), text])
    if kind.__module__ == "numpy" and getattr(value, "shape", None) == ():
        return encode(value.item(), store)
    return _tagged("pickle", encode(bytes_as_tensor(pickled(value)), store)) if store else str(value)


def decode(value: Any, fetch: Fetch | None = None, allow_pickle: bool = False) -> Any:
    if isinstance(value, list):
        return [decode(item, fetch, allow_pickle) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {key: decode(item, fetch, allow_pickle) for key, item in value.items()}
    kind = value["$"]
    content = decode(value["value"], fetch, allow_pickle)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](content)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(content))
    if kind == "stored" and fetch:
        return fetch(content)
    if kind == "pickle" and not allow_pickle:
        raise NeedsPickle
    return _DECODERS[kind](content)


def is_scalar(encoded: Any) -> bool:
    if isinstance(encoded, dict):
        return encoded.get("$") == "float" or (encoded.get("$") == "tensor" and not encoded["value"][1])
    return not isinstance(encoded, list)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor is just its elements, unlike sparse and quantized ones."""
    return tensor.layout == torch.strided and not tensor.is_quantized and not hasattr(tensor, "__tensor_flatten__")


def _tagged(kind: str, content: Any) -> dict[str, Any]:
    return {"$": kind, "value": content}


def bytes_as_tensor(data: bytes) -> torch.Tensor:
    tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    memory_of(tensor)[:] = data
    return tensor


def _tensor(content: list[Any]) -> torch.Tensor:
    dtype, shape, text = content
    tensor = torch.empty(shape, dtype=named_dtype(dtype), device="cpu")
    memory_of(tensor)[:] = base64.b64decode(text)
    return tensor


_DECODERS: dict[str, Any] = {
    "float": float,
    "bytes": lambda tensor: bytes(memory_of(tensor)),
    "dtype": named_dtype,
    "tensor": _tensor,
    "pickle": lambda tensor: unpickled(bytes(memory_of(tensor))),
}
