"""The interface that clients use to stay independent of the device type."""

import abc
import importlib
from collections.abc import Callable
from typing import Any

import torch


def _constructor(dtype: torch.dtype) -> property:
    return property(lambda self: lambda data: torch.tensor(data, dtype=dtype, device=self.current_device_name()))


class DeepSpeedAccelerator(abc.ABC):
    """Members that torch's own device module has under the same name are taken from there."""

    _name: str
    _backend: str

    BFloat16Tensor = _constructor(torch.bfloat16)
    ByteTensor = _constructor(torch.uint8)
    DoubleTensor = _constructor(torch.float64)
    FloatTensor = _constructor(torch.float32)
    HalfTensor = _constructor(torch.float16)
    IntTensor = _constructor(torch.int32)
    LongTensor = _constructor(torch.int64)

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(torch, self._name), name)

    @abc.abstractmethod
    def device_name(self, device_index: int | str | None = None) -> str: ...

    @abc.abstractmethod
    def default_generator(self, device_index: int) -> torch.Generator: ...

    @abc.abstractmethod
    def lazy_call(self, callback: Callable[[], None]) -> None: ...

    @abc.abstractmethod
    def pin_memory(self, tensor: torch.Tensor) -> torch.Tensor: ...

    @abc.abstractmethod
    def total_memory(self, device_index: int | None = None) -> int: ...

    @abc.abstractmethod
    def available_memory(self, device_index: int | None = None) -> int: ...

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def communication_backend_name(self) -> str:
        return self._backend

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._name

    def is_fp16_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, *([torch.bfloat16] if self.is_bf16_supported() else [])]

    def get_op_builder(self, class_name: str) -> type | None:
        # By name and on demand: ops depend on this package, not the reverse.
        return getattr(importlib.import_module("deepspeed.ops.op_builder"), class_name, None)

    def create_op_builder(self, class_name: str) -> Any:
        builder = self.get_op_builder(class_name)
        return builder() if builder else None
