"""Safetensors files, streamed out with checksums and opened for reading by range.

The safetensors library writes only what is all in host memory, hides the system's error codes and does not tell where
a tensor lies, so the simple container is handled here. The tests open these files with the library.
"""

import contextlib
import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from deepspeed.checkpoint.errors import CheckpointError, damaged
from deepspeed.checkpoint.filesystem import checksum, durable_file
from deepspeed.checkpoint.stored import BLOCK_BYTES, Extent, StoredTensor, blocks_of, open_stored

_NAMES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64", "BOOL": "bool",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip
_DTYPES = {code: getattr(torch, name) for code, name in _NAMES.items() if hasattr(torch, name)}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_WRITEBACK_BYTES = 32 << 20


Places = dict[str, tuple[int, list[str]]]  # For each tensor, its offset after the header and its blocks' checksums.


class Written(NamedTuple):
    header: bytes
    size: int
    trailer: bytes  # What `describe` made.


def write_tensors(
    path: Path, tensors: Mapping[str, torch.Tensor], describe: Callable[[Places], bytes] | None = None
) -> Written:
    """Write the file from its start to its end, which is all that an object store allows.

    describe: makes the bytes of a last tensor, "index". Their number must not depend on the values of the checksums.
    """
    # The widest elements go first, which aligns every tensor although the container allows no gaps.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
    places: Places = {}
    offset = 0
    for name, tensor in tensors.items():
        places[name] = (offset, [checksum(b"")] * -(-tensor.nbytes // BLOCK_BYTES))
        offset += tensor.nbytes
    last = {"index": torch.empty(len(describe(places)), dtype=torch.uint8, device="meta")} if describe else {}
    header = _header({**tensors, **last})
    flushed = 0
    with durable_file(path) as file:
        file.write(header)
        for name, tensor in tensors.items():
            for number, block in enumerate(blocks_of(tensor)):
                places[name][1][number] = checksum(block)
                file.write(block)
                flushed = _start_writeback(file, flushed)
        index = describe(places) if describe else b""
        file.write(index)
        return Written(header, file.tell(), index)


def _start_writeback(file: BinaryIO, flushed: int) -> int:
    """Let the disk work while the next blocks are hashed. Linux answers this advice by writing dirty pages out."""
    position = file.tell()
    if position - flushed < _WRITEBACK_BYTES or not hasattr(os, "posix_fadvise"):
        return flushed
    with contextlib.suppress(OSError):
        os.posix_fadvise(file.fileno(), flushed, position - flushed, os.POSIX_FADV_DONTNEED)
    return position


def _header(tensors: Mapping[str, torch.Tensor]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in tensors.items():
        code = _CODES.get(tensor.dtype)
        shape = list(tensor.shape)
        if code is None:  # safetensors lacks this dtype, so it is stored as bytes. The manifest has the true one.
            code = "U8"
            shape = [tensor.nbytes]
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def open_tensors(path: Path) -> dict[str, StoredTensor]:
    """The tensors of any safetensors file. Only its header is read."""
    size = path.stat().st_size
    with open_stored(path) as file:
        base = 8 + int.from_bytes(file.read(8), "little")
        if base > size:
            raise damaged(path, "it is truncated, or is not a safetensors file")
        text = file.read(base - 8)
    try:
        entries = json.loads(text)
        entries.pop("__metadata__", None)
        return {name: _locate(path, name, entry, base, size) for name, entry in entries.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(path, f"its header cannot be read ({error!r})") from error


def _locate(path: Path, name: str, entry: dict, base: int, size: int) -> StoredTensor:
    if entry["dtype"] not in _DTYPES:
        raise CheckpointError(f"{name} in {path} has the unsupported dtype {entry['dtype']}")
    dtype = _DTYPES[entry["dtype"]]
    shape = tuple(entry["shape"])
    (first, last) = entry["data_offsets"]
    if first < 0 or last - first != math.prod(shape) * dtype.itemsize:
        raise damaged(path, f"the size of {name} does not fit its shape")
    if base + last > size:
        raise damaged(path, "it is truncated")
    return StoredTensor(shape, dtype, [Extent(0, math.prod(shape), path, base + first)])
