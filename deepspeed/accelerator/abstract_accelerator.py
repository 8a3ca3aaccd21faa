"""The interface that clients use to stay independent of the device type."""

import abc
import contextlib
import importlib
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import torch


def _constructor(dtype: torch.dtype) -> property:
    return property(lambda self: lambda data: torch.tensor(data, dtype=dtype, device=self.current_device_name()))


def _of_torch(name: str) -> Callable[..., Any]:
    return lambda self: getattr(self._module, name)()


def _of_torch_by_index(name: str) -> Callable[..., Any]:
    """torch calls the argument `device`."""
    return lambda self, device_index=None: getattr(self._module, name)(device_index)


class DeepSpeedAccelerator(abc.ABC):
    """Members that torch's own device module has under the same name are taken from there."""

    _name: str
    _backend: str
    _compile_backend = "inductor"

    BFloat16Tensor = _constructor(torch.bfloat16)
    ByteTensor = _constructor(torch.uint8)
    DoubleTensor = _constructor(torch.float64)
    FloatTensor = _constructor(torch.float32)
    HalfTensor = _constructor(torch.float16)
    IntTensor = _constructor(torch.int32)
    LongTensor = _constructor(torch.int64)

    current_device = _of_torch("current_device")
    device_count = _of_torch("device_count")
    empty_cache = _of_torch("empty_cache")
    is_available = _of_torch("is_available")
    device = _of_torch_by_index("device")
    max_memory_allocated = _of_torch_by_index("max_memory_allocated")
    max_memory_reserved = _of_torch_by_index("max_memory_reserved")
    memory_allocated = _of_torch_by_index("memory_allocated")
    memory_reserved = _of_torch_by_index("memory_reserved")
    reset_peak_memory_stats = _of_torch_by_index("reset_peak_memory_stats")
    set_device = _of_torch_by_index("set_device")
    synchronize = _of_torch_by_index("synchronize")

    @property
    def _module(self) -> Any:
        return getattr(torch, self._name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def manual_seed(self, seed: int) -> None:
        self._module.manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        self._module.manual_seed_all(seed)

    @abc.abstractmethod
    def get_rng_state(self, device_index: int | None = None) -> torch.Tensor: ...

    @abc.abstractmethod
    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None: ...

    @abc.abstractmethod
    def device_name(self, device_index: int | str | None = None) -> str: ...

    @abc.abstractmethod
    def default_generator(self, device_index: int) -> torch.Generator: ...

    @abc.abstractmethod
    def lazy_call(self, callback: Callable[[], None]) -> None: ...

    @abc.abstractmethod
    def pin_memory(self, tensor: torch.Tensor, make_copy: bool = True, match_shape: bool = True) -> torch.Tensor:
        """The tensor in pinned memory. It always has the values and the shape, which the flags only make optional."""

    @abc.abstractmethod
    def total_memory(self, device_index: int | None = None) -> int: ...

    @abc.abstractmethod
    def available_memory(self, device_index: int | None = None) -> int: ...

    @abc.abstractmethod
    def range_push(self, msg: str, domain: Any = None, category: Any = None) -> None:
        """Open a named range in a profile. `domain` and `category` are hints without effect."""

    @abc.abstractmethod
    def range_pop(self, domain: Any = None) -> None:
        """Close the innermost range, if there is one."""

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def communication_backend_name(self) -> str:
        return self._backend

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._name

    def is_fp16_supported(self) -> bool:
        return True

    is_fp64_supported = is_fp16_supported

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.is_pinned()

    def is_synchronized_device(self) -> bool:
        """Whether an operation is over when its call returns."""
        return self._name == "cpu"

    use_host_timers = is_synchronized_device

    def is_triton_supported(self) -> bool:
        return self._name == "cuda" and torch.cuda.get_device_capability() >= (8, 0)

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, *([torch.bfloat16] if self.is_bf16_supported() else [])]

    def create_graph(self) -> Any:
        """An empty CUDA graph. The CPU has no graphs, and gives None."""
        return torch.cuda.CUDAGraph() if self._name == "cuda" else None

    def capture_to_graph(self, graph: Any, pool: Any = None, stream: Any = None) -> contextlib.AbstractContextManager:
        """Record the block's kernels in `graph`. Without a graph the block just runs."""
        return contextlib.nullcontext() if graph is None else torch.cuda.graph(graph, pool, stream)

    def replay_graph(self, graph: Any) -> None:
        """Run what `capture_to_graph` recorded."""
        if graph is not None:
            graph.replay()

    def get_compile_backend(self) -> str:
        """The backend that programs pass to `engine.compile()`."""
        return self._compile_backend

    def set_compile_backend(self, backend: str) -> None:
        """Choose what `get_compile_backend` returns."""
        if backend not in (known := torch.compiler.list_backends(exclude_tags=())):
            raise ValueError(f"{backend!r} is no backend of torch.compile; choose from {', '.join(known)}")
        self._compile_backend = backend

    def visible_devices_envs(self) -> list[str]:
        """The variables that choose a process's devices."""
        return ["CUDA_VISIBLE_DEVICES"]

    def set_visible_devices_envs(
        self, current_env: MutableMapping[str, str], local_accelerator_ids: Iterable[int]
    ) -> None:
        """Set those variables in `current_env`."""
        current_env.update(dict.fromkeys(self.visible_devices_envs(), ",".join(map(str, local_accelerator_ids))))

    def get_op_builder(self, class_name: str) -> type | None:
        # By name and on demand: ops depend on this package, not the reverse.
        return getattr(importlib.import_module("deepspeed.ops.op_builder"), class_name, None)

    def create_op_builder(self, class_name: str) -> Any:
        builder = self.get_op_builder(class_name)
        return builder() if builder else None
