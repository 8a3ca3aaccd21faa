"""The interface that clients use to stay independent of the device type."""

import abc
import contextlib
import importlib
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import torch


def _constructor(dtype: torch.dtype) -> property:
    return property(
        lambda self: lambda data: torch.tensor(data, dtype=dtype, device=self.current_device_name()),
        doc=f"A function that makes a `{dtype}` tensor of given values, on the current device.",
    )


def _of_torch(name: str, summary: str) -> Callable[..., Any]:
    def method(self: Any) -> Any:
        return getattr(self._module, name)()

    method.__name__ = method.__qualname__ = name
    method.__doc__ = summary
    return method


def _of_torch_by_index(name: str, summary: str) -> Callable[..., Any]:
    """torch calls the argument `device`."""

    def method(self: Any, device_index: int | None = None) -> Any:
        return getattr(self._module, name)(device_index)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"{summary}\n\nArgs:\n    device_index: A device of this node. By default it is the current one."
    return method


class DeepSpeedAccelerator(abc.ABC):
    """One interface to GPUs and CPUs, which `get_accelerator` returns.

    Any other member of torch's own device module, such as `torch.cuda`, is taken from there.
    """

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

    current_device = _of_torch("current_device", "The index of this process's device.")
    device_count = _of_torch("device_count", "The number of devices on this node.")
    empty_cache = _of_torch("empty_cache", "Give idle cached memory back to the device.")
    is_available = _of_torch("is_available", "Whether this kind of device can be used.")
    device = _of_torch_by_index("device", "A `with` block in which a device is the current one.")
    max_memory_allocated = _of_torch_by_index("max_memory_allocated", "The peak of `memory_allocated`.")
    max_memory_reserved = _of_torch_by_index("max_memory_reserved", "The peak of `memory_reserved`.")
    memory_allocated = _of_torch_by_index("memory_allocated", "The bytes that tensors take.")
    memory_reserved = _of_torch_by_index("memory_reserved", "The bytes that torch holds, in use or cached.")
    reset_peak_memory_stats = _of_torch_by_index("reset_peak_memory_stats", "Start new peaks.")
    set_device = _of_torch_by_index("set_device", "Make a device the current one.")
    synchronize = _of_torch_by_index("synchronize", "Wait until a device has done all its work.")

    @property
    def _module(self) -> Any:
        return getattr(torch, self._name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def manual_seed(self, seed: int) -> None:
        """Seed the current device's random generator.

        Args:
            seed: The new seed.
        """
        self._module.manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        """Seed the random generators of all devices.

        Args:
            seed: The new seed.
        """
        self._module.manual_seed_all(seed)

    @abc.abstractmethod
    def get_rng_state(self, device_index: int | None = None) -> torch.Tensor:
        """The state of a device's random generator.

        Args:
            device_index: A device of this node. By default it is the current one.
        """

    @abc.abstractmethod
    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None:
        """Restore a device's random generator.

        Args:
            new_state: What `get_rng_state` returned.
            device_index: A device of this node. By default it is the current one.
        """

    @abc.abstractmethod
    def device_name(self, device_index: int | str | None = None) -> str:
        """torch's name for a device, such as "cuda:1" or "cpu".

        Args:
            device_index: Without it, the name is that of the kind of device.
        """

    @abc.abstractmethod
    def default_generator(self, device_index: int) -> torch.Generator:
        """A device's random generator.

        Args:
            device_index: A device of this node.
        """

    @abc.abstractmethod
    def lazy_call(self, callback: Callable[[], None]) -> None:
        """Start the device if need be, and call a function.

        Args:
            callback: It takes no arguments.
        """

    @abc.abstractmethod
    def pin_memory(self, tensor: torch.Tensor, make_copy: bool = True, match_shape: bool = True) -> torch.Tensor:
        """The tensor in pinned memory, where there is a GPU.

        Args:
            tensor: A tensor on the host.
            make_copy, match_shape: Hints. The result always has the values and the shape, which these only make
                optional.
        """

    @abc.abstractmethod
    def total_memory(self, device_index: int | None = None) -> int:
        """The bytes that a device has.

        Args:
            device_index: A device of this node. By default it is the current one.
        """

    @abc.abstractmethod
    def available_memory(self, device_index: int | None = None) -> int:
        """The bytes that are free on a device.

        Args:
            device_index: A device of this node. By default it is the current one.
        """

    @abc.abstractmethod
    def range_push(self, msg: str, domain: Any = None, category: Any = None) -> None:
        """Open a named range in a profile.

        Args:
            msg: Its name.
            domain, category: Hints without effect.
        """

    @abc.abstractmethod
    def range_pop(self, domain: Any = None) -> None:
        """Close the innermost range, if there is one.

        Args:
            domain: A hint without effect.
        """

    def current_device_name(self) -> str:
        """torch's name for the current device."""
        return self.device_name(self.current_device())

    def communication_backend_name(self) -> str:
        """ "nccl" on GPUs, and "gloo" on CPUs."""
        return self._backend

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is on this kind of device.

        Args:
            tensor: Any tensor.
        """
        return tensor.device.type == self._name

    def is_fp16_supported(self) -> bool:
        """True, on both kinds of device."""
        return True

    is_fp64_supported = is_fp16_supported

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is in pinned memory.

        Args:
            tensor: Any tensor.
        """
        return tensor.is_pinned()

    def is_synchronized_device(self) -> bool:
        """Whether an operation is over when its call returns."""
        return self._name == "cpu"

    use_host_timers = is_synchronized_device

    def is_triton_supported(self) -> bool:
        """Whether the device is a GPU of compute capability 8.0 or later."""
        return self._name == "cuda" and torch.cuda.get_device_capability() >= (8, 0)

    def supported_dtypes(self) -> list[torch.dtype]:
        """The floating-point dtypes in which the device can train."""
        return [torch.float32, torch.float16, *([torch.bfloat16] if self.is_bf16_supported() else [])]

    def create_graph(self) -> Any:
        """An empty CUDA graph. The CPU has no graphs, and gives None."""
        return torch.cuda.CUDAGraph() if self._name == "cuda" else None

    def capture_to_graph(self, graph: Any, pool: Any = None, stream: Any = None) -> contextlib.AbstractContextManager:
        """Record the block's kernels in `graph`. Without a graph the block just runs.

        Args:
            graph: What `create_graph` returned.
            pool, stream: Those of `torch.cuda.graph`.
        """
        return contextlib.nullcontext() if graph is None else torch.cuda.graph(graph, pool, stream)

    def replay_graph(self, graph: Any) -> None:
        """Run what `capture_to_graph` recorded.

        Args:
            graph: What `create_graph` returned.
        """
        if graph is not None:
            graph.replay()

    def get_compile_backend(self) -> str:
        """The backend that programs pass to `engine.compile()`."""
        return self._compile_backend

    def set_compile_backend(self, backend: str) -> None:
        """Choose what `get_compile_backend` returns.

        Args:
            backend: One that `torch.compile` knows.
        """
        if backend not in (known := torch.compiler.list_backends(exclude_tags=())):
            raise ValueError(f"{backend!r} is no backend of torch.compile; choose from {', '.join(known)}")
        self._compile_backend = backend

    def visible_devices_envs(self) -> list[str]:
        """The variables that choose a process's devices."""
        return ["CUDA_VISIBLE_DEVICES"]

    def set_visible_devices_envs(
        self, current_env: MutableMapping[str, str], local_accelerator_ids: Iterable[int]
    ) -> None:
        """Set the variables that choose a process's devices.

        Args:
            current_env: The environment, which is changed in place.
            local_accelerator_ids: The devices that the process is to see.
        """
        current_env.update(dict.fromkeys(self.visible_devices_envs(), ",".join(map(str, local_accelerator_ids))))

    def get_op_builder(self, class_name: str) -> type | None:
        """The class of an op's builder, or None if there is none.

        Args:
            class_name: Its name in `deepspeed.ops.op_builder`, such as "FusedAdamBuilder".
        """
        # By name and on demand: ops depend on this package, not the reverse.
        return getattr(importlib.import_module("deepspeed.ops.op_builder"), class_name, None)

    def create_op_builder(self, class_name: str) -> Any:
        """An instance of an op's builder, or None if there is none.

        Args:
            class_name: Its name in `deepspeed.ops.op_builder`, such as "FusedAdamBuilder".
        """
        builder = self.get_op_builder(class_name)
        return builder() if builder else None
