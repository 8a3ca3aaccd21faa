"""Calls into the compiled CPU kernels, which trust the pointers and lengths that they are given."""

import ctypes
import functools
import os
from array import array

import torch

from deepspeed.ops.op_builder import BuildError
from deepspeed.ops.op_builder.cpu import CPUKernelsBuilder
from deepspeed.utils.logging import logger

# The codes of csrc/cpu/convert.h.
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


@functools.cache
def library() -> ctypes.CDLL | None:
    """The kernels, or None where they cannot be built."""
    try:
        return CPUKernelsBuilder().load()
    except BuildError as error:
        if os.environ.get("LOCAL_RANK", "0") == "0":  # Once for each host, since hosts differ in their tools.
            logger.warning(f"Using slower torch operations in place of the CPU kernels: {error}")
        return None


def call(name: str, table: list[int], rows: int, values: "array[float]") -> None:
    """Run a kernel over a table of 64-bit words with a row for each tensor. It reads or fills `values`."""
    words = array("q", table)
    status = getattr(library(), name)(
        ctypes.c_void_p(words.buffer_info()[0]),
        ctypes.c_int64(rows),
        ctypes.c_int(torch.get_num_threads()),
        ctypes.c_void_p(values.buffer_info()[0]),
    )
    if status:
        raise OSError(status, f"{name}: {os.strerror(status)}")
