"""The engine's getters: settings and counters under the names that clients know."""

import os
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from deepspeed._comm.grid import Grid
from deepspeed._config.training import DeepSpeedConfig
from deepspeed._monitor.monitor import MonitorMaster
from deepspeed._profiling.profiler import FlopsProfiler
from deepspeed._sharding import Sharding, Updater, autocast_dtype
from deepspeed._utils.timer import SynchronizedWallClockTimer, ThroughputTimer
from deepspeed.checkpoint.utils import get_model_ckpt_name_for_rank

from .reports import Reports


def _setting(path: str) -> Callable[["Queries"], Any]:
    read = attrgetter(path)
    return lambda self: read(self._config)


class Queries:
    _config: DeepSpeedConfig
    _reports: Reports
    sharding: Sharding
    updater: Updater | None
    mpu: Any
    grid: Grid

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
    optimizer_name = _setting("optimizer_name")
    optimizer_params = _setting("optimizer_params")
    scheduler_name = _setting("scheduler_name")
    scheduler_params = _setting("scheduler_params")
    fp16_enabled = _setting("fp16.enabled")
    fp16_auto_cast = _setting("fp16.auto_cast")
    loss_scale = _setting("fp16.loss_scale")
    bfloat16_enabled = _setting("bf16.enabled")
    torch_autocast_enabled = _setting("torch_autocast.enabled")
    use_node_local_storage = _setting("checkpoint.use_node_local_storage")
    load_universal_checkpoint = _setting("checkpoint.load_universal")
    zero_optimization = _setting("zero_enabled")
    zero_optimization_stage = _setting("zero_config.stage")
    zero_allow_untested_optimizer = _setting("zero_allow_untested_optimizer")
    zero_force_ds_cpu_optimizer = _setting("zero_force_ds_cpu_optimizer")
    zero_offload_optimizer = _setting("zero_config.offload_optimizer")
    zero_offload_param = _setting("zero_config.offload_param")
    zero_reduce_bucket_size = _setting("zero_config.reduce_bucket_size")
    zero_allgather_bucket_size = _setting("zero_config.allgather_bucket_size")
    zero_prefetch_bucket_size = _setting("zero_config.prefetch_bucket_size")
    zero_max_live_parameters = _setting("zero_config.max_live_parameters")
    zero_max_reuse_distance = _setting("zero_config.max_reuse_distance")
    zero_param_persistence_threshold = _setting("zero_config.param_persistence_threshold")
    zero_model_persistence_threshold = _setting("zero_config.model_persistence_threshold")
    zero_sub_group_size = _setting("zero_config.sub_group_size")
    zero_overlap_comm = _setting("zero_config.overlap_comm")
    zero_contiguous_gradients = _setting("zero_config.contiguous_gradients")
    zero_reduce_scatter = _setting("zero_config.reduce_scatter")
    zero_allgather_partitions = _setting("zero_config.allgather_partitions")
    zero_round_robin_gradients = _setting("zero_config.round_robin_gradients")
    zero_hpz_partition_size = _setting("zero_config.zero_hpz_partition_size")
    zero_quantized_weights = _setting("zero_config.zero_quantized_weights")
    zero_quantized_gradients = _setting("zero_config.zero_quantized_gradients")
    zero_elastic_checkpoint = _setting("zero_config.elastic_checkpoint")
    zero_load_from_fp32_weights = _setting("zero_config.load_from_fp32_weights")
    zero_ignore_unused_parameters = _setting("zero_config.ignore_unused_parameters")
    managed_gradient_accumulation = _setting("managed_gradient_accumulation")
    log_level = _setting("log_level")
    autotp_size = _setting("tensor_parallel.autotp_size")
    flops_profiler_enabled = _setting("flops_profiler.enabled")
    flops_profiler_recompute_fwd_factor = _setting("flops_profiler.recompute_fwd_factor")
    flops_profiler_profile_step = _setting("flops_profiler.profile_step")
    flops_profiler_module_depth = _setting("flops_profiler.module_depth")
    flops_profiler_top_modules = _setting("flops_profiler.top_modules")
    flops_profiler_detailed = _setting("flops_profiler.detailed")
    flops_profiler_output_file = _setting("flops_profiler.output_file")

    def data_efficiency_enabled(self) -> bool:
        """A config that switches it on is refused."""
        return False

    curriculum_learning_enabled = random_ltd_enabled = data_efficiency_enabled

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """Clients ask it under tensor parallelism too, where no key says so."""
        zero = self._config.zero_config
        return zero.gather_16bit_weights_on_model_save or (zero.stage < 3 and self.autotp_size() > 1)

    def zero_optimization_partition_gradients(self) -> bool:
        return self.sharding.stage >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.sharding.stage == 3

    def zero_cpu_offload(self) -> bool:
        return self.sharding.optimizer_offload is not None

    zero_use_cpu_optimizer = zero_cpu_offload

    def zero_nvme_offload_optimizer(self) -> bool:
        return bool((offload := self.sharding.optimizer_offload) and offload.swap)

    def zero_partial_offload(self) -> float:
        return offload.ratio if (offload := self.sharding.optimizer_offload) else 1.0

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """Of the weights, and of gradients as they add up."""
        weights = self._config.dtype or torch.float32
        return weights, self._config.data_types.grad_accum_dtype or weights

    @property
    def communication_data_type(self) -> torch.dtype:
        return self._config.communication_data_type or self.get_data_types()[1]

    def torch_autocast_dtype(self) -> Any:
        return autocast_dtype(self._config)

    def initial_dynamic_scale(self) -> float:
        return 2**self._config.fp16.initial_scale_power

    def dynamic_loss_scale(self) -> bool:
        return self.sharding.window.scaler.dynamic

    def get_batch_info(self) -> tuple[int, int, int]:
        return self.train_batch_size(), self.train_micro_batch_size_per_gpu(), self.gradient_accumulation_steps()

    def get_data_parallel_rank(self) -> int:
        return self.grid.data.rank()

    def get_sequence_parallel_group(self) -> Any:
        return self.grid.sequence

    def get_model_parallel_rank(self) -> int:
        return getattr(self.mpu, "get_model_parallel_rank", self.grid.get_model_parallel_rank)()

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
        prefix = f"zero_pp_rank_{pp_placeholder or self.get_data_parallel_rank()}_" if self.sharding.stage == 3 else ""
        return os.path.join(folder, prefix + name)

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self._groups()]

    def get_mom(self) -> list[Any]:
        return [group.get("betas", group.get("momentum", 0.0)) for group in self._groups()]

    def _groups(self) -> list[dict[str, Any]]:
        return self.updater.optimizer.param_groups if self.updater else []

    def get_global_grad_norm(self) -> float | None:
        """The norm of the last update's gradient, before clipping. None before the first."""
        return self.updater.norm if self.updater else None

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step()` will update."""
        return self.sharding.window.at_boundary()

    def get_wall_clock_timers(self) -> dict[str, float]:
        """Milliseconds in "fwd", "bwd" and "step" during the last update, if `wall_clock_breakdown` is on."""
        return self._reports.last_times

    @property
    def timers(self) -> SynchronizedWallClockTimer:
        return self._reports.timers

    @property
    def tput_timer(self) -> ThroughputTimer:
        return self._reports.throughput

    @property
    def flops_profiler(self) -> FlopsProfiler:
        return self._reports.flops_profiler

    @flops_profiler.setter
    def flops_profiler(self, profiler: FlopsProfiler) -> None:
        self._reports.flops_profiler = profiler

    @property
    def monitor(self) -> MonitorMaster:
        return self._reports.monitor

    @monitor.setter
    def monitor(self, monitor: MonitorMaster) -> None:
        self._reports.monitor = monitor

    @property
    def micro_steps(self) -> int:
        return self.sharding.window.micro_steps

    @micro_steps.setter
    def micro_steps(self, count: int) -> None:
        self.sharding.window.micro_steps = count
