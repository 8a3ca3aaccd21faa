"""The two accelerators."""

import contextlib
import os
import resource
import sys
from collections.abc import Callable
from typing import Any

import psutil
import torch

from .abstract_accelerator import DeepSpeedAccelerator


class CudaAccelerator(DeepSpeedAccelerator):
    _name = "cuda"
    _backend = "nccl"

    def device_name(self, device_index: int | str | None = None) -> str:
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def get_rng_state(self, device_index: int | None = None) -> torch.Tensor:
        return torch.cuda.get_rng_state("cuda" if device_index is None else device_index)

    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None:
        torch.cuda.set_rng_state(new_state, "cuda" if device_index is None else device_index)

    def default_generator(self, device_index: int) -> torch.Generator:
        torch.cuda.init()
        return torch.cuda.default_generators[device_index]

    def lazy_call(self, callback: Callable[[], None]) -> None:
        torch.cuda.init()
        callback()

    def pin_memory(self, tensor: torch.Tensor, make_copy: bool = True, match_shape: bool = True) -> torch.Tensor:
        return tensor.pin_memory()

    def total_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[1]

    def available_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[0]

    def range_push(self, msg: str, domain: Any = None, category: Any = None) -> None:
        torch.cuda.nvtx.range_push(msg)

    def range_pop(self, domain: Any = None) -> None:
        torch.cuda.nvtx.range_pop()


def _largest_resident_size() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class CpuAccelerator(DeepSpeedAccelerator):
    """Each local rank counts as a device, and memory figures are the process's resident size."""

    _name = "cpu"
    _backend = "gloo"

    def __init__(self) -> None:
        self._peak = 0
        self._record_at_reset = _largest_resident_size()  # A process inherits this from the one that started it.
        self._ranges: list[torch.profiler.record_function] = []

    def device_name(self, device_index: int | str | None = None) -> str:
        return "cpu"

    def device(self, device_index: int | None = None) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    def current_device(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    def device_count(self) -> int:
        return int(os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("LOCAL_SIZE", 1)))

    def is_bf16_supported(self) -> bool:
        return True

    def get_rng_state(self, device_index: int | None = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None:
        torch.set_rng_state(new_state)

    def manual_seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def initial_seed(self) -> int:
        return torch.initial_seed()

    def default_generator(self, device_index: int) -> torch.Generator:
        return torch.default_generator

    def lazy_call(self, callback: Callable[[], None]) -> None:
        callback()

    def pin_memory(self, tensor: torch.Tensor, make_copy: bool = True, match_shape: bool = True) -> torch.Tensor:
        return tensor

    def empty_cache(self) -> None:
        """torch caches no CPU memory."""

    def memory_allocated(self, device_index: int | None = None) -> int:
        resident = psutil.Process().memory_info().rss
        self._peak = max(self._peak, resident)
        return resident

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        """The system's record for this process, if it was set since the last reset, or else the most that was read."""
        record = _largest_resident_size()
        return max(self.memory_allocated(), self._peak, record if record > self._record_at_reset else 0)

    memory_reserved = memory_allocated
    max_memory_reserved = max_memory_allocated

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        self._peak = 0
        self._record_at_reset = _largest_resident_size()

    def total_memory(self, device_index: int | None = None) -> int:
        return psutil.virtual_memory().total

    def available_memory(self, device_index: int | None = None) -> int:
        return psutil.virtual_memory().available

    def range_push(self, msg: str, domain: Any = None, category: Any = None) -> None:
        self._ranges.append(torch.profiler.record_function(msg).__enter__())

    def range_pop(self, domain: Any = None) -> None:
        if self._ranges:
            self._ranges.pop().__exit__(None, None, None)
