"""The engine's getters: settings and counters under the names that clients know."""

import os
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from deepspeed._comm import groups
from deepspeed._comm.grid import Grid, Group
from deepspeed._config.base import Status, key_of
from deepspeed._config.training import DeepSpeedConfig, ParsedConfig
from deepspeed._monitor.monitor import MonitorMaster
from deepspeed._profiling.profiler import FlopsProfiler
from deepspeed._sharding import Sharding, Updater, autocast_dtype
from deepspeed._utils.dtypes import DTYPES, find_dtype
from deepspeed._utils.timer import SynchronizedWallClockTimer, ThroughputTimer
from deepspeed.checkpoint.utils import get_model_ckpt_name_for_rank

from .reports import Reports


def _setting(path: str) -> Callable[["Queries"], Any]:
    """A method that returns one key of the config, and has that key's description as its docstring."""
    read = attrgetter(path)
    *sections, key = path.split(".")
    section: Any = ParsedConfig
    for name in sections:
        section = section.subsection(name)
    field = section.model_fields[key]

    def getter(self: "Queries") -> Any:
        return read(self._config)

    hint = " It has no effect here." if key_of(field).status is not Status.WORKS else ""
    getter.__doc__ = f"The config's `{path}`.{hint} {field.description}".strip()
    return getter


def _named(cls: type) -> Any:
    """Give each method that `_setting` made its own name, for `help` and for tracebacks."""
    for name, member in vars(cls).items():
        if getattr(member, "__name__", "") == "getter":
            member.__name__ = name
            member.__qualname__ = f"{cls.__name__}.{name}"
    return cls


@_named
class Queries:
    """The part of the engine that only answers questions."""

    _config: DeepSpeedConfig
    _reports: Reports
    _sharding: Sharding
    _updater: Updater | None
    _grid: Grid
    _mesh_device: DeviceMesh | None
    module: torch.nn.Module
    device: torch.device
    mpu: Any

    train_batch_size = _setting("train_batch_size")
    train_micro_batch_size_per_gpu = _setting("train_micro_batch_size_per_gpu")
    gradient_accumulation_steps = _setting("gradient_accumulation_steps")
    gradient_clipping = _setting("gradient_clipping")
    steps_per_print = _setting("steps_per_print")
    wall_clock_breakdown = _setting("wall_clock_breakdown")
    memory_breakdown = _setting("memory_breakdown")
    dump_state = _setting("dump_state")
    gradient_predivide_factor = _setting("gradient_predivide_factor")
    dataloader_drop_last = _setting("dataloader_drop_last")
    fp16_enabled = _setting("fp16.enabled")
    fp16_auto_cast = _setting("fp16.auto_cast")
    loss_scale = _setting("fp16.loss_scale")
    bfloat16_enabled = _setting("bf16.enabled")
    torch_autocast_enabled = _setting("torch_autocast.enabled")
    use_node_local_storage = _setting("checkpoint.use_node_local_storage")
    load_universal_checkpoint = _setting("checkpoint.load_universal")
    zero_optimization_stage = _setting("zero_optimization.stage")
    zero_allow_untested_optimizer = _setting("zero_allow_untested_optimizer")
    zero_force_ds_cpu_optimizer = _setting("zero_force_ds_cpu_optimizer")
    zero_offload_optimizer = _setting("zero_optimization.offload_optimizer")
    zero_offload_param = _setting("zero_optimization.offload_param")
    zero_reduce_bucket_size = _setting("zero_optimization.reduce_bucket_size")
    zero_allgather_bucket_size = _setting("zero_optimization.allgather_bucket_size")
    zero_prefetch_bucket_size = _setting("zero_optimization.prefetch_bucket_size")
    zero_max_live_parameters = _setting("zero_optimization.max_live_parameters")
    zero_max_reuse_distance = _setting("zero_optimization.max_reuse_distance")
    zero_param_persistence_threshold = _setting("zero_optimization.param_persistence_threshold")
    zero_model_persistence_threshold = _setting("zero_optimization.model_persistence_threshold")
    zero_sub_group_size = _setting("zero_optimization.sub_group_size")
    zero_overlap_comm = _setting("zero_optimization.overlap_comm")
    zero_contiguous_gradients = _setting("zero_optimization.contiguous_gradients")
    zero_reduce_scatter = _setting("zero_optimization.reduce_scatter")
    zero_allgather_partitions = _setting("zero_optimization.allgather_partitions")
    zero_round_robin_gradients = _setting("zero_optimization.round_robin_gradients")
    zero_hpz_partition_size = _setting("zero_optimization.zero_hpz_partition_size")
    zero_quantized_weights = _setting("zero_optimization.zero_quantized_weights")
    zero_quantized_gradients = _setting("zero_optimization.zero_quantized_gradients")
    zero_elastic_checkpoint = _setting("zero_optimization.elastic_checkpoint")
    zero_load_from_fp32_weights = _setting("zero_optimization.load_from_fp32_weights")
    zero_ignore_unused_parameters = _setting("zero_optimization.ignore_unused_parameters")
    managed_gradient_accumulation = _setting("managed_gradient_accumulation")
    log_level = _setting("log_level")
    tensor_parallel_config = _setting("tensor_parallel")
    autotp_size = _setting("tensor_parallel.autotp_size")
    flops_profiler_enabled = _setting("flops_profiler.enabled")
    flops_profiler_recompute_fwd_factor = _setting("flops_profiler.recompute_fwd_factor")
    flops_profiler_profile_step = _setting("flops_profiler.profile_step")
    flops_profiler_module_depth = _setting("flops_profiler.module_depth")
    flops_profiler_top_modules = _setting("flops_profiler.top_modules")
    flops_profiler_detailed = _setting("flops_profiler.detailed")
    flops_profiler_output_file = _setting("flops_profiler.output_file")

    def optimizer_name(self) -> str | None:
        """The config's `optimizer.type` in lower case, or None."""
        return self._config.optimizer_name

    def optimizer_params(self) -> dict[str, Any] | None:
        """The config's `optimizer.params`, or None."""
        return self._config.optimizer_params

    def scheduler_name(self) -> str | None:
        """The config's `scheduler.type`, or None."""
        return self._config.scheduler_name

    def scheduler_params(self) -> dict[str, Any] | None:
        """The config's `scheduler.params`, or None."""
        return self._config.scheduler_params

    def zero_optimization(self) -> bool:
        """Whether the ZeRO stage is above 0."""
        return self._config.zero_enabled

    def aio_config(self) -> dict[str, Any]:
        """The config's `aio` section."""
        return self._config.aio_config

    def postscale_gradients(self) -> bool:
        """The opposite of the config's `prescale_gradients`, which has no effect here."""
        return not self._config.prescale_gradients

    def checkpoint_tag_validation_enabled(self) -> bool:
        """Whether a save under different tags on different ranks draws a warning or an error."""
        return self._config.checkpoint.tag_validation != "ignore"

    def checkpoint_tag_validation_fail(self) -> bool:
        """Whether a save under different tags on different ranks is an error."""
        return self._config.checkpoint.tag_validation == "fail"

    def data_efficiency_enabled(self) -> bool:
        """Always False: curriculum learning and token dropping are refused in the config."""
        return False

    curriculum_learning_enabled = random_ltd_enabled = data_efficiency_enabled

    def is_deepcompile_enabled(self) -> bool:
        """Always False: a config that asks for DeepCompile gets the plain path."""
        return False

    is_deepcompile_active = is_deepcompile_enabled

    def dynamic_loss_scale_args(self) -> dict[str, Any]:
        """The config's `fp16` section, as the arguments of a `DynamicLossScaler`."""
        section = self._config.fp16
        return {
            "init_scale": self.initial_dynamic_scale(),
            "scale_window": section.loss_scale_window,
            "delayed_shift": section.hysteresis,
            "consecutive_hysteresis": section.consecutive_hysteresis,
            "min_scale": section.min_loss_scale,
        }

    def get_type(self) -> list[Any]:
        """The "type" of each of the optimizer's groups, or 0.0 for one that has none."""
        return [group.get("type", 0.0) for group in self._groups()]

    @property
    def param_names(self) -> dict[torch.nn.Parameter, str]:
        """The name of each of the model's parameters."""
        return {param: name for name, param in self.module.named_parameters()}

    @property
    def expert_parallel_group(self) -> dict[str, Group]:
        """The ranks among which experts are divided, under names such as "ep_size_4"."""
        return groups._get_expert_parallel_group_dict()

    @property
    def expert_data_parallel_group(self) -> dict[str, Group]:
        """The ranks that have the same experts as this one, under names such as "ep_size_4"."""
        return groups._get_expert_data_parallel_group_dict()

    @property
    def mesh_device(self) -> DeviceMesh | None:
        """The data- and sequence-parallel groups as a device mesh. It is None without sequence parallelism."""
        grid = self._grid
        if self._mesh_device is None and grid.sequence and not grid.model:
            ranks = torch.arange(grid.replicas.size()).view(grid.data.size(), -1)
            names = ("data_parallel", "sequence_parallel")
            axes = [grid.data, grid.sequence]
            self._mesh_device = DeviceMesh.from_group(axes, self.device.type, ranks, mesh_dim_names=names)
        return self._mesh_device

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """Whether clients should export through a gather: as the config says, and under tensor parallelism."""
        zero = self._config.zero_config
        return zero.gather_16bit_weights_on_model_save or (zero.stage < 3 and self.autotp_size() > 1)

    def zero_optimization_partition_gradients(self) -> bool:
        """Whether the stage is 2 or 3."""
        return self._sharding.stage >= 2

    def zero_optimization_partition_weights(self) -> bool:
        """Whether the stage is 3."""
        return self._sharding.stage == 3

    def zero_cpu_offload(self) -> bool:
        """Whether the optimizer is offloaded, to the host or to NVMe."""
        return self._sharding.optimizer_offload is not None

    zero_use_cpu_optimizer = zero_cpu_offload

    def zero_nvme_offload_optimizer(self) -> bool:
        """Whether the optimizer is offloaded to NVMe."""
        return bool((offload := self._sharding.optimizer_offload) and offload.swap)

    def zero_partial_offload(self) -> float:
        """The offloaded optimizer's `ratio`, or 1.0."""
        return offload.ratio if (offload := self._sharding.optimizer_offload) else 1.0

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """The dtype of the weights, and that in which gradients add up."""
        weights = self._config.dtype or torch.float32
        return weights, self._config.data_types.grad_accum_dtype or weights

    @property
    def communication_data_type(self) -> torch.dtype:
        """The dtype in which gradients are reduced. All ranks may set it alike between two updates."""
        return self._config.communication_data_type or self.get_data_types()[1]

    @communication_data_type.setter
    def communication_data_type(self, dtype: torch.dtype) -> None:
        found = find_dtype(dtype)
        if found is None or found not in DTYPES.values():
            raise ValueError(f"communication_data_type must be fp32, fp16 or bf16, not {dtype!r}")
        self._sharding.set_wire_dtype(found)
        self._config.communication_data_type = found

    def torch_autocast_dtype(self) -> Any:
        """The dtype of `torch_autocast`, or None if that is off."""
        return autocast_dtype(self._config)

    def initial_dynamic_scale(self) -> float:
        """The first dynamic loss scale of fp16."""
        return 2**self._config.fp16.initial_scale_power

    def dynamic_loss_scale(self) -> bool:
        """Whether the loss scale follows the overflows."""
        return self._sharding.window.scaler.dynamic

    def get_batch_info(self) -> tuple[int, int, int]:
        """The train batch size, the micro-batch size and the accumulation steps."""
        return self.train_batch_size(), self.train_micro_batch_size_per_gpu(), self.gradient_accumulation_steps()

    def get_data_parallel_rank(self) -> int:
        """This rank's place among those that get different batches."""
        return self._grid.data.rank()

    def get_sequence_parallel_group(self) -> Any:
        """The ranks that share this one's sequences, or None."""
        return self._grid.sequence

    def get_model_parallel_rank(self) -> int:
        """This rank's place among those that hold the parts of one model."""
        return getattr(self.mpu, "get_model_parallel_rank", self._grid.get_model_parallel_rank)()

    get_tensor_parallel_rank = get_model_parallel_rank

    def _get_ckpt_name(
        self, checkpoints_path: Any, tag: Any, mp_placeholder: str | None = None, pp_placeholder: str | None = None
    ) -> str:
        """The file with the `client_state` of a checkpoint saved here; for any other, upstream's model file."""
        folder = os.path.join(checkpoints_path, str(tag))
        part = f"{self.get_model_parallel_rank():02}"
        name = f"mp_rank_{mp_placeholder or part}_model_states.pt"
        own = get_model_ckpt_name_for_rank(folder, part)
        if not (mp_placeholder or pp_placeholder or own.endswith(name)):
            return own
        prefix = f"zero_pp_rank_{pp_placeholder or self.get_data_parallel_rank()}_" if self._sharding.stage == 3 else ""
        return os.path.join(folder, prefix + name)

    def get_lr(self) -> list[float]:
        """The learning rate of each of the optimizer's groups."""
        return [group["lr"] for group in self._groups()]

    def get_mom(self) -> list[Any]:
        """The betas, or else the momentum, of each of the optimizer's groups."""
        return [group.get("betas", group.get("momentum", 0.0)) for group in self._groups()]

    def _groups(self) -> list[dict[str, Any]]:
        return self._updater.optimizer.param_groups if self._updater else []

    def get_global_grad_norm(self) -> float | None:
        """The norm of the last update's gradient, before clipping. None before the first."""
        return self._updater.norm if self._updater else None

    @property
    def _global_grad_norm(self) -> float | None:
        return self.get_global_grad_norm()

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step()` will update."""
        return self._sharding.window.at_boundary()

    def get_wall_clock_timers(self) -> dict[str, float]:
        """Milliseconds in "fwd", "bwd" and "step" during the last update, if `wall_clock_breakdown` is on."""
        return self._reports.last_times

    @property
    def timers(self) -> SynchronizedWallClockTimer:
        """The timers of `wall_clock_breakdown`. A program may add its own."""
        return self._reports.timers

    @timers.setter
    def timers(self, timers: SynchronizedWallClockTimer) -> None:
        self._reports.timers = timers

    @property
    def tput_timer(self) -> ThroughputTimer:
        """The timer that measures samples a second."""
        return self._reports.throughput

    @tput_timer.setter
    def tput_timer(self, timer: ThroughputTimer) -> None:
        self._reports.throughput = timer

    @property
    def flops_profiler(self) -> FlopsProfiler:
        """The profiler that the config's `flops_profiler` section drives."""
        return self._reports.flops_profiler

    @flops_profiler.setter
    def flops_profiler(self, profiler: FlopsProfiler) -> None:
        self._reports.flops_profiler = profiler

    @property
    def monitor(self) -> MonitorMaster:
        """Writes events to the monitors that the config switches on."""
        return self._reports.monitor

    @monitor.setter
    def monitor(self, monitor: MonitorMaster) -> None:
        self._reports.monitor = monitor

    @property
    def micro_steps(self) -> int:
        """The number of calls of `step()` so far."""
        return self._sharding.window.micro_steps

    @micro_steps.setter
    def micro_steps(self, count: int) -> None:
        self._sharding.window.micro_steps = count
