"""Opens a `torch.save` archive without running its pickle's code and without reading its tensors.

Tensors come out as `StoredTensor`s. An object of any class outside a short list comes out as an inert `Opaque`.
"""

import collections
import copy
import functools
import io
import math
import pickle
import struct
import types
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from deepspeed.checkpoint.errors import CheckpointError, NeedsPickle, damaged, missing
from deepspeed.checkpoint.filesystem import appears
from deepspeed.checkpoint.stored import BLOCK_BYTES, Extent, StoredTensor, open_stored

_STORAGES = {
    "Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128, "Untyped": torch.uint8,
}  # fmt: skip
_CONTAINERS: dict[str, Any] = {
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": collections.Counter,
    "__builtin__.set": set,
    "builtins.set": set,
    "torch.Size": torch.Size,
}
_LOCAL_HEADER = struct.Struct("<26xHH")  # This reads the lengths of a zip member's name and extra field.


class Opaque:
    """Stands in for an object of an unknown class. It keeps what pickle gives it, and runs no code."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "Opaque":
        return Opaque(*arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass


class _Storage(NamedTuple):
    dtype: torch.dtype
    offset: int
    size: int


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, path: Path, data: bytes, members: dict[str, tuple[int, int]]) -> None:
        super().__init__(io.BytesIO(data))
        self.path = path
        self.members = members

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        if full in _CONTAINERS:  # The class is wrapped, since pickle can set attributes on whatever it is handed.
            return lambda *arguments: _CONTAINERS[full](*arguments)
        if full in ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"):
            return lambda *arguments: self._tensor(*arguments)
        if full in ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"):
            return lambda tensor, *_: tensor
        if full == "torch._tensor._rebuild_from_type_v2":  # A tensor with attributes, as upstream's masters are.
            return lambda rebuild, kind, arguments, state: rebuild(*arguments)
        if module in ("torch", "torch.storage") and name.removesuffix("Storage") in _STORAGES:
            return _STORAGES[name.removesuffix("Storage")]
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return type(name, (Opaque,), {})

    def persistent_load(self, saved_id: Any) -> _Storage:
        return _Storage(saved_id[1], *self.members[f"data/{saved_id[2]}"])

    def _tensor(self, storage: _Storage, first: int, shape: tuple, strides: tuple, *rest: Any) -> StoredTensor:
        dtype = next((item for item in rest if isinstance(item, torch.dtype)), storage.dtype)
        if not math.prod(shape):
            return StoredTensor(tuple(shape), dtype)
        span = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        if first < 0 or (first + span) * dtype.itemsize > storage.size:
            raise damaged(self.path, "a tensor reaches beyond its storage")
        extents = [Extent(0, span, self.path, storage.offset + first * dtype.itemsize)]
        if torch.empty_strided(shape, strides, device="meta").is_contiguous():
            return StoredTensor(tuple(shape), dtype, extents)
        whole = StoredTensor((span,), dtype, extents)
        return StoredTensor(tuple(shape), dtype, load=lambda: whole.read().as_strided(shape, strides))


class _TrustingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            if module.partition(".")[0] != "deepspeed":
                raise
            return type(name, (Opaque,), {})  # One of upstream's private classes.


class TorchFile:
    def __init__(self, path: Path, allow_pickle: bool = False) -> None:
        self.path = path
        self.allow_pickle = allow_pickle
        if not appears(path):
            raise missing(path)
        try:
            self.content = self._open()
        except (OSError, CheckpointError):
            raise
        except Exception as error:  # Damage surfaces from zipfile and pickle as almost any exception.
            raise damaged(path, f"it is truncated, or not a torch.save archive ({error!r})") from error

    def _open(self) -> Any:
        with open_stored(self.path) as file, zipfile.ZipFile(file) as archive:
            members = {}
            data = b""
            for info in archive.infolist():
                name = info.filename.partition("/")[2]
                if info.compress_type != zipfile.ZIP_STORED and name.startswith("data/"):
                    raise CheckpointError(f"{self.path} has been compressed: load it with torch and save it again")
                if name == "data.pkl":
                    data = archive.read(info)
                file.seek(info.header_offset)
                skipped = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
                members[name] = (info.header_offset + skipped, info.file_size)
        return _InertUnpickler(self.path, data, members).load()

    def verify(self) -> None:
        """Check the CRC that the archive has for each member, and which torch.load ignores."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                for info in archive.infolist():
                    with archive.open(info) as member:
                        while info.CRC and member.read(BLOCK_BYTES):  # torch can be told to write no CRCs.
                            pass
        except (zipfile.BadZipFile, EOFError) as error:
            raise damaged(self.path, f"it fails its checksum ({error})") from error

    def value(self, *keys: Any) -> Any:
        """The real object at `content[keys[0]][keys[1]]...`, unpickled only if it is not plain data."""
        try:
            return plain(functools.reduce(lambda node, key: node[key], keys, self.content))
        except _IsOpaque:
            if not self.allow_pickle:
                raise NeedsPickle from None
        # Copied out of the memory map, since the file may be replaced while the value lives.
        return copy.deepcopy(functools.reduce(lambda node, key: node[key], keys, self._unpickled))

    @functools.cached_property
    def _unpickled(self) -> Any:
        module = types.SimpleNamespace(Unpickler=_TrustingUnpickler, load=pickle.load, __name__="pickle")
        return torch.load(self.path, map_location="cpu", pickle_module=module, weights_only=False, mmap=True)


class _IsOpaque(Exception):
    pass


def plain(value: Any) -> Any:
    """The value with its tensors read from the file. It raises _IsOpaque if that would take pickle."""
    if isinstance(value, StoredTensor):
        return value.read()
    if isinstance(value, Opaque) or callable(value):
        raise _IsOpaque
    if isinstance(value, dict):
        return type(value)({plain(key): plain(item) for key, item in value.items()})
    if type(value) in (list, tuple, set):
        return type(value)(map(plain, value))
    return value
