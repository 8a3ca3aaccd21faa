"""Calls into the compiled kernels. Every tensor is checked at every call, as the kernels trust their pointers."""

import ctypes
import functools
import os
from array import array
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_char_p, c_int, c_int64, c_void_p, py_object
from typing import Any

import torch
from torch import Tensor

from deepspeed._utils.logging import warn_once
from deepspeed.ops.op_builder import BuildError
from deepspeed.ops.op_builder.cpu import CPUKernelsBuilder
from deepspeed.ops.op_builder.cuda import CUDAKernelsBuilder

# The kinds of csrc/includes/tensor.h.
UNUSABLE = 0
FP32 = 1
BF16 = 2
FP16 = 4
ABSENT = 8
BYTES = 16
SCALES = 32
FLOATS = FP32 | BF16 | FP16
_KINDS = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16, torch.uint8: BYTES}
_WORDS = 3  # size, address and kind
_NORM_BLOCKS = 8192  # several times what a GPU runs at once, so that its processors finish together

Describe = Callable[[list[Any], torch.device], "array[int]"]


@functools.cache
def library() -> ctypes.CDLL | None:
    """The CPU kernels, or None where they cannot be built. They also fill the tables for the CUDA kernels."""
    try:
        return CPUKernelsBuilder().load()
    except BuildError as error:
        # Hosts differ in their tools, so each host reports its own failure.
        warn_once(f"Using slower torch operations in place of the compiled kernels: {error}", each_host=True)
        return None


@functools.cache
def cuda_library(index: int) -> ctypes.CDLL | None:
    """The CUDA kernels for one device, or None where they cannot be built or run."""
    try:
        with torch.cuda.device(index):
            return CUDAKernelsBuilder().load()
    except BuildError as error:
        warn_once(f"Using torch's fused and foreach operations in place of the CUDA kernels: {error}", each_host=True)
        return None


def has_kernels(device: torch.device) -> bool:
    if device.type not in ("cpu", "cuda") or library() is None:
        return False
    return device.type == "cpu" or cuda_library(device.index) is not None


class Table:
    """Tensors in rows, for a kernel. `columns` holds, by type of device, the kinds that it takes in each place.

    The kernel passes over the rows in `rejected`: those whose tensors differ in size or device, are of another
    kind or are not contiguous, and all of those on a device that has no kernels.
    """

    def __init__(self, tensors: list[Any], columns: Mapping[str, Sequence[int]]) -> None:
        self._tensors = tensors  # The addresses are good for as long as these live.
        width = len(columns["cpu"])
        self._rows = len(tensors) // width
        self._words: dict[torch.device, array[int]] = {}  # In each, the rows of other devices are empty.
        self.rejected: Sequence[int] = range(self._rows)
        self.devices = {tensor.device for tensor in tensors[::width]}
        for device in self.devices:
            if has_kernels(device) and (kernels := library()):
                words = _describer(kernels)(tensors, device)
                kinds = array("q", columns[device.type])
                rejected = _zeros(self._rows)
                count = kernels.ds_screen(_at(words), c_int64(self._rows), _at(kinds), c_int64(width), _at(rejected))
                if count < self._rows:
                    self.rejected = sorted({*rejected[:count]} & {*self.rejected}) if self._words else rejected[:count]
                    self._words[device] = words

    @property
    def has_work(self) -> bool:
        return bool(self._words)

    def set_last_column(self, numbers: Sequence[int]) -> None:
        """Give the kernel a number for each row, as the address of the row's last tensor, which must be None."""
        for words in self._words.values():
            row_length = len(words) // self._rows
            words[row_length - _WORDS + 1 :: row_length] = array("q", numbers)

    def step(self, kernel: str, rule: Sequence[float], grad_factor: float | Tensor) -> None:
        for device in self._words:
            if device.type == "cpu":
                self._run(kernel, device, array("f", [float(grad_factor), *rule]))
            elif isinstance(grad_factor, Tensor) and grad_factor.is_cuda:  # Reading it would wait for the device.
                factor = grad_factor.to(device, torch.float32).reshape(())
                settings = array("f", [1, *rule])
                self._launch(kernel, device, _at(settings), c_void_p(factor.data_ptr()))
            else:
                settings = array("f", [float(grad_factor), *rule])
                self._launch(kernel, device, _at(settings), None)

    def sum_of_squares(self, device: torch.device) -> Tensor:
        """Of the rows that were taken on `device`."""
        total = array("d", [0.0])
        if device in self._words and device.type == "cuda":
            sums = torch.zeros(_NORM_BLOCKS, dtype=torch.float64, device=device)
            self._launch("ds_sum_of_squares", device, c_void_p(sums.data_ptr()), c_int(_NORM_BLOCKS))
            return sums.sum()
        if device in self._words:
            self._run("ds_sum_of_squares", device, total)
        return torch.scalar_tensor(total[0], dtype=torch.float64, device=device)

    def _run(self, kernel: str, device: torch.device, values: "array[float]") -> None:
        """Call a CPU kernel, which reads its settings from `values` or leaves its result there."""
        function = getattr(library(), kernel)
        threads = c_int(torch.get_num_threads())
        if status := function(_at(self._words[device]), c_int64(self._rows), threads, _at(values)):
            raise OSError(status, f"{kernel}: {os.strerror(status)}")

    def _launch(self, kernel: str, device: torch.device, *arguments: Any) -> None:
        """Queue a CUDA kernel on the device's current stream."""
        function = getattr(cuda_library(device.index), kernel)
        function.restype = c_char_p
        with torch.cuda.device(device.index):  # The library selects the device too; this restores the caller's.
            stream = c_void_p(torch.cuda.current_stream(device.index).cuda_stream)
            error = function(_at(self._words[device]), c_int64(self._rows), c_int(device.index), stream, *arguments)
        if error:
            raise RuntimeError(f"{kernel} on {device}: {error.decode()}")


def _zeros(count: int) -> "array[int]":
    return array("q", [0]) * count


def _at(values: "array[Any]") -> c_void_p:
    return c_void_p(values.buffer_info()[0])


@functools.cache
def _describer(kernels: ctypes.CDLL) -> Describe:
    """The quick way to fill a table where torch offers DLPack's exchange interface, else the slow one."""
    python = ctypes.pythonapi
    name = b"dlpack_exchange_api"
    capsule = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    try:
        exchange = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", python))(capsule, name)
    except ValueError:
        return _describe_in_python
    if not kernels.ds_can_describe(c_void_p(exchange)):
        return _describe_in_python
    functions = [ctypes.cast(function, c_void_p) for function in (python.PyList_GetItem, python.PyErr_Clear)]
    interpreter = (c_void_p * 4)(exchange, *functions, id(None))
    fill = ctypes.PYFUNCTYPE(None, c_void_p, py_object, c_int64, c_int, c_void_p)(("ds_describe", kernels))

    def describe(tensors: list[Any], device: torch.device) -> "array[int]":
        words = _zeros(_WORDS * len(tensors))
        fill(interpreter, tensors, len(tensors), -1 if device.type == "cpu" else device.index, _at(words))
        return words

    return describe


def _describe_in_python(tensors: list[Any], device: torch.device) -> "array[int]":
    words: list[int] = []
    for tensor in tensors:
        if tensor is None:
            words += (0, 0, ABSENT)
        elif tensor.device == device and tensor.layout is torch.strided and tensor.is_contiguous():
            size = tensor.numel()
            address = tensor.data_ptr()
            words += (size, address, _KINDS.get(tensor.dtype, UNUSABLE) if address or not size else UNUSABLE)
        else:
            words += (0, 0, UNUSABLE)
    return array("q", words)
