"""Calls into the compiled CPU kernels. Every tensor is checked at every call, as the kernels trust their pointers."""

import ctypes
import functools
import os
from array import array
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int, c_int64, c_void_p, py_object
from typing import Any

import torch
from torch import Tensor

from deepspeed.ops.op_builder import BuildError
from deepspeed.ops.op_builder.cpu import CPUKernelsBuilder
from deepspeed.utils.logging import logger

# The kinds of csrc/includes/tensor.h.
UNUSABLE, FP32, BF16, FP16, ABSENT = 0, 1, 2, 4, 8
_KINDS = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}
_WORDS = 3  # size, address and kind

Describe = Callable[[list[Any]], "array[int]"]


@functools.cache
def library() -> ctypes.CDLL | None:
    """The kernels, or None where they cannot be built."""
    try:
        return CPUKernelsBuilder().load()
    except BuildError as error:
        if os.environ.get("LOCAL_RANK", "0") == "0":  # Once for each host, since hosts differ in their tools.
            logger.warning(f"Using slower torch operations in place of the CPU kernels: {error}")
        return None


class Table:
    """Tensors in rows, for one call of a kernel. `columns` holds the kinds that the kernel takes in each place.

    The kernel passes over the rows in `rejected`: those with a tensor that is of another kind, size or device,
    or is not contiguous, and all of them when there are no kernels.
    """

    def __init__(self, tensors: list[Any], columns: Sequence[int]) -> None:
        self._tensors = tensors  # The addresses are good for as long as these live.
        self._rows = len(tensors) // len(columns)
        self.rejected: Sequence[int] = range(self._rows)
        if any(tensor.is_cpu for tensor in tensors[:: len(columns)]) and (kernels := library()):
            self._words = _describer(kernels)(tensors)
            kinds, rejected = array("q", columns), _zeros(self._rows)
            count = kernels.ds_screen(
                _at(self._words), c_int64(self._rows), _at(kinds), c_int64(len(kinds)), _at(rejected)
            )
            self.rejected = rejected[:count]

    @property
    def has_work(self) -> bool:
        return len(self.rejected) < self._rows

    def run(self, kernel: str, values: "array[float]") -> None:
        """Call a kernel, which reads its settings from `values` or leaves its result there."""
        function = getattr(library(), kernel)
        if status := function(_at(self._words), c_int64(self._rows), c_int(torch.get_num_threads()), _at(values)):
            raise OSError(status, f"{kernel}: {os.strerror(status)}")


def _zeros(count: int) -> "array[int]":
    return array("q", [0]) * count


def _at(values: "array[Any]") -> c_void_p:
    return c_void_p(values.buffer_info()[0])


@functools.cache
def _describer(kernels: ctypes.CDLL) -> Describe:
    """The quick way to fill a table where torch offers DLPack's exchange interface, else the slow one."""
    python, name = ctypes.pythonapi, b"dlpack_exchange_api"
    capsule = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    try:
        exchange = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", python))(capsule, name)
    except ValueError:
        return _describe_in_python
    if not kernels.ds_can_describe(c_void_p(exchange)):
        return _describe_in_python
    functions = [ctypes.cast(function, c_void_p) for function in (python.PyList_GetItem, python.PyErr_Clear)]
    interpreter = (c_void_p * 4)(exchange, *functions, id(None))
    fill = ctypes.PYFUNCTYPE(None, c_void_p, py_object, c_int64, c_void_p)(("ds_describe", kernels))

    def describe(tensors: list[Any]) -> "array[int]":
        words = _zeros(_WORDS * len(tensors))
        fill(interpreter, tensors, len(tensors), _at(words))
        return words

    return describe


def _describe_in_python(tensors: list[Any]) -> "array[int]":
    words: list[int] = []
    for tensor in tensors:
        if tensor is None:
            words += (0, 0, ABSENT)
        elif tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous():
            size, address = tensor.numel(), tensor.data_ptr()
            words += (size, address, _KINDS.get(tensor.dtype, UNUSABLE) if address or not size else UNUSABLE)
        else:
            words += (0, 0, UNUSABLE)
    return array("q", words)
