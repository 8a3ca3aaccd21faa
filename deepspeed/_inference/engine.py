"""`init_inference`. It changes the model in place, so `engine.module` works without the engine."""

import time
from typing import Any

import torch.distributed as dist
from torch import nn

from deepspeed._comm.collectives import init_distributed
from deepspeed._comm.grid import Grid, neighbours
from deepspeed._comm.host import host_group
from deepspeed._comm.startup import select_device
from deepspeed._config.base import DeepSpeedConfigError
from deepspeed._config.files import read_config
from deepspeed._config.inference import DeepSpeedInferenceConfig, DeepSpeedTPConfig
from deepspeed._parallel.tensor import autotp
from deepspeed._parallel.tensor.hooks import generator_of
from deepspeed._sharding import records_of
from deepspeed.accelerator import get_accelerator

from . import policies, weights


def init_inference(model: nn.Module, config: Any = None, **kwargs: Any) -> "InferenceEngine":
    """Cast a model, split it among ranks, load it and move it to the device. Collective if it is split.

    Args:
        model: It is changed in place. It may be on the meta device if the config names a `checkpoint`.
        config: A dict or a path. docs/inference.md describes its keys.
        **kwargs: Further keys of the config.
    """
    values = {} if config is None else dict(read_config(config))
    if both := [key for key in kwargs if key in values and values[key] != kwargs[key]]:
        raise DeepSpeedConfigError(f"{both[0]} is {values[both[0]]!r} in `config`, but {kwargs[both[0]]!r} as argument")
    return InferenceEngine(model, DeepSpeedInferenceConfig(**values | kwargs))


def _choose_group(section: DeepSpeedTPConfig) -> dist.ProcessGroup | None:
    """None if the model stays whole, for which no process group is started."""
    group = section.mpu.get_model_parallel_group() if section.mpu else section.tp_group
    if group is not None and section.tp_size not in (1, group.size()):
        raise DeepSpeedConfigError(f"tp_size is {section.tp_size}, but the given group has {group.size()} rank(s)")
    section.tp_size = section.tp_size if group is None else group.size()
    if not section.enabled or section.tp_size == 1:
        return None
    init_distributed()
    section.tp_group = group or neighbours(section.tp_size, "tensor_parallel.tp_size")
    return section.tp_group


def _check(model: nn.Module, loads: bool) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"init_inference needs a torch.nn.Module as `model`, not {type(model).__name__}")
    if sharded := [record.name for record in records_of(model.parameters()) if record.partitioned]:
        raise ValueError(
            f"{sharded[0]} is partitioned by ZeRO-3. Run such a model through deepspeed.initialize() with no optimizer"
        )
    tensors = (*model.named_parameters(), *model.named_buffers())
    if not loads and (empty := [name for name, tensor in tensors if tensor.is_meta]):
        raise ValueError(f"{empty[0]} is on the meta device, so init_inference needs a `checkpoint` to fill it from")


class InferenceEngine(nn.Module):
    """Made by `deepspeed.init_inference`. Attributes that it lacks, such as `generate`, are looked up on `module`.

    Args:
        model: It becomes `module`.
        config: The checked settings.
    """

    def __init__(self, model: nn.Module, config: DeepSpeedInferenceConfig) -> None:
        super().__init__()
        files = weights.files_of(config.checkpoint, config.base_dir) if config.checkpoint else []
        _check(model, bool(files))
        self.module = model
        self._config = config
        self.training = model.training
        self.is_compiled = False
        self._times: list[float] | None = None
        device = select_device()
        section = config.tensor_parallel
        self.mpu = section.mpu
        self.mp_group = _choose_group(section)
        self._grid = self.mp_group and Grid.splitting_model(self.mp_group)
        layers = policies.section_for(model, section.partition_config, config.injection_policy)
        weights.compute_buffers(model)
        if config.dtype:
            weights.cast(model, config.dtype)
        if self._grid and section.mpu and any(hasattr(p, "tensor_model_parallel") for p in model.parameters()):
            generator = generator_of(device)  # It has split itself, as Megatron's do, and only has to sample alike.
            generator.set_state(host_group(self.mp_group).exchange(generator.get_state())[0])
        elif self._grid:  # Before the load and the move, so that a rank never holds more than its share.
            autotp.split_model(model, layers, self._grid, device, allocate=True)
        if files:
            weights.load(model, files)
        if not config.keep_module_on_host:
            model.to(device)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "module" not in vars(self).get("_modules", ()):
                raise
            return getattr(self.module, name)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Call the model.

        Args:
            *inputs, **kwargs: The model's own arguments.
        """
        return self.module(*inputs, **kwargs)

    def get_data_parallel_rank(self) -> int:
        """Which copy of the model this rank works on. Ranks with one number must be given the same inputs."""
        return self._grid.data.rank() if self._grid else dist.get_rank() if dist.is_initialized() else 0

    def compile(self, backend: Any = "inductor", compile_kwargs: dict[str, Any] | None = None) -> None:
        """Compile the model in place. A second call does nothing.

        Args:
            backend: That of `torch.compile`.
            compile_kwargs: Its other arguments.
        """
        if not self.is_compiled:
            self.module.compile(**{"backend": backend, **(compile_kwargs or {})})
            self.is_compiled = True

    def profile_model_time(self, use_cuda_events: bool = True) -> None:
        """Time each forward from now on, for `model_times`.

        Args:
            use_cuda_events: A hint: the host's clock is read, after a wait for the device.
        """
        if self._times is not None:
            return
        times = self._times = []
        starts: list[float] = []

        def now() -> float:
            get_accelerator().synchronize()
            return 1000 * time.perf_counter()

        self.module.register_forward_pre_hook(lambda *_: starts.append(now()))
        self.module.register_forward_hook(lambda *_: times.append(now() - starts.pop()))

    def model_times(self) -> list[float]:
        """The milliseconds of each forward since the last call."""
        if self._times is None:
            raise RuntimeError("model_times() needs profile_model_time() to be called first")
        times = list(self._times)
        self._times[:] = []
        return times

    def destroy(self) -> None:
        """The engine owns no workspace, so this only returns idle memory to the device."""
        get_accelerator().empty_cache()
