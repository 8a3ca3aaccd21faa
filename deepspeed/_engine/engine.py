"""The engine sequences forward, backward and step. The work is done in _sharding/ and checkpoint/."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

from deepspeed._comm import groups
from deepspeed._comm.collectives import get_local_rank, init_distributed
from deepspeed._comm.grid import Grid
from deepspeed._comm.startup import select_device
from deepspeed._config.offload import OffloadDeviceEnum, OffloadStateTypeEnum
from deepspeed._config.training import DeepSpeedConfig, parse_config
from deepspeed._parallel.expert.layer import join_experts
from deepspeed._parallel.expert.utils import has_moe_layers
from deepspeed._parallel.pipeline.module import PipelineModule
from deepspeed._parallel.tensor import autotp
from deepspeed._sharding import GatheredParameters, Sharding, sharding_of
from deepspeed._utils.logging import log_dist, warn_once
from deepspeed.checkpoint import consolidate, loading, saving
from deepspeed.checkpoint.state import COUNTERS
from deepspeed.checkpoint.training_state import TrainingState

from . import summary
from .data_position import EpochSampler
from .dataloader import DeepSpeedDataLoader, position_of
from .lr_schedules import build_scheduler
from .optimizer_wrappers import DeepSpeedOptimizer
from .optimizers import build_optimizer, client_view
from .queries import Queries
from .reports import Reports
from .topology import check_attention, choose_grid

Path = str | os.PathLike


def autocast_if_enabled(engine: "DeepSpeedEngine") -> contextlib.AbstractContextManager:
    dtype = engine.torch_autocast_dtype()
    return torch.autocast(engine.device.type, dtype) if dtype else contextlib.nullcontext()


def _place_buffers(root: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    """Buffers keep their precision, except a norm layer's running statistics, which must match its weights."""
    for module in root.modules():
        is_norm = hasattr(module, "track_running_stats") or "weight" in (*module._parameters, *module._buffers)
        for name, buffer in module._buffers.items():
            if buffer is not None and not buffer.is_meta:
                follows = is_norm and name in ("running_mean", "running_var") and buffer.is_floating_point()
                module._buffers[name] = buffer.to(device, dtype if follows else None)


class DeepSpeedEngine(Queries, nn.Module):
    """Made by `deepspeed.initialize`. Attributes that it lacks are looked up on `module`."""

    def __init__(
        self,
        args: Any,
        model: nn.Module,
        optimizer: Any = None,
        model_parameters: Any = None,
        training_data: Any = None,
        lr_scheduler: Any = None,
        mpu: Any = None,
        dist_init_required: bool | None = None,
        collate_fn: Callable[..., Any] | None = None,
        config: Any = None,
        *,
        mesh_param: Any = None,
    ) -> None:
        super().__init__()
        if isinstance(model, DeepSpeedEngine):
            raise TypeError("this model is already an engine; pass its `.module` to wrap it again")
        init_distributed(dist_init_required=dist_init_required)
        self.module = model
        self.collate_fn = collate_fn
        self.client_optimizer = optimizer
        self.client_lr_scheduler = lr_scheduler
        self.training_data = training_data
        self.pipeline_parallelism = isinstance(model, PipelineModule)
        self.has_moe_layers = has_moe_layers(model)[0]
        self.global_rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.local_rank = get_local_rank()
        self.device = select_device(getattr(args, "device_rank", None))
        parsed = parse_config(config)
        tensor_parallel = autotp.wanted_for(model, parsed.tensor_parallel)
        mpu = groups.behind(mpu or tensor_parallel.tp.mpu)
        self._join(choose_grid(parsed, tensor_parallel, mpu, mesh_param), mpu)
        check_attention(model, self.grid)
        settled = parsed.model_copy(update={"tensor_parallel": tensor_parallel})
        self._config = DeepSpeedConfig(settled, mpu, world_size=self.dp_world_size)
        self._config.sequence_parallel_size = self.sequence_parallel_size
        if self.grid.sequence and not parsed.communication_data_type:
            self._config.communication_data_type = parsed.seq_parallel_communication_data_type
        self.config = self._config.raw
        self._reports = Reports(self._config, model)
        self.global_steps = self.global_samples = self.skipped_steps = 0
        self._step_applied = self.is_compiled = False

        self.basic_optimizer = self._make_optimizer(optimizer, model_parameters)
        if self.autotp_size() > 1:
            autotp.split_model(model, tensor_parallel, self.grid, self.device, self.basic_optimizer)
        join_experts(model, self.grid, parsed.use_data_before_expert_parallelism)
        self._shard()
        self.lr_scheduler = self._make_scheduler(lr_scheduler)
        self.training_dataloader = None if training_data is None else self.deepspeed_io(training_data)
        saving.prepare_to_save(self._training_state())
        log_dist(summary.describe(self.sharding, self._config, self.grid, self.device), [0])

    def _join(self, grid: Grid, mpu: Any) -> None:
        self.grid = grid
        groups.grid = None if grid == Grid.of(None) else grid  # The default would keep a destroyed group alive.
        self.mpu = groups.mpu = mpu or (grid if grid.model or grid.sequence else None)
        self.data_parallel_group = grid.data
        self.dp_world_size = grid.data.size()
        self.seq_data_parallel_group = grid.replicas
        self.seq_dp_world_size = grid.replicas.size()
        self.seq_parallel_group = grid.sequence
        self.sequence_parallel_size = grid.get_sequence_parallel_world_size()
        self.mp_world_size = groups.get_model_parallel_world_size()

    def _make_optimizer(self, given: Any, params: Any) -> torch.optim.Optimizer | None:
        zero = self._config.zero_config
        if given is None and self._config.optimizer is None:
            return None
        if hasattr(given, "param_groups"):
            optimizer = given.optimizer if isinstance(given, DeepSpeedOptimizer) else given
            if earlier := sharding_of(optimizer):
                if optimizer.state:
                    warn_once("this optimizer was in use by an earlier engine; its sharded state starts afresh")
                earlier.retire()
        else:
            params = list(self.module.parameters() if params is None else params)
            if given is None and not params:  # Lightning's way to ask for an evaluation engine.
                return None
            on_host = self.device.type == "cpu" or bool(zero.stage and zero.offload_optimizer)
            optimizer = given(params) if given else build_optimizer(self._config, params, on_host, self.module)
        return optimizer

    def _shard(self) -> None:
        zero = self._config.zero_config
        for key, lowest in (("offload_optimizer", 1), ("offload_param", 3)):
            if getattr(zero, key) and zero.stage < lowest:
                warn_once(f"zero_optimization.{key} has no effect below stage {lowest}")
        _place_buffers(self.module, self.device, self._config.dtype)
        optimizer = self.basic_optimizer
        mpu = self.mpu if self.grid.model else None
        self.sharding = Sharding(self.module, optimizer, self._config, self.grid.replicas, self.device, mpu)
        self.updater = self.sharding.updater
        self.optimizer = client_view(self.sharding, self._config)
        self._lease = self.sharding.lease()
        # At stage 0 in fp32 the client gets its own optimizer back, and torch's `zero_grad` reaches the gradients.
        if optimizer is not None:
            is_wrapped = self.optimizer is not optimizer
            if is_wrapped:
                vars(self.optimizer)["_lease"] = self._lease
            self.sharding.intercept(takes_over=is_wrapped)

    def _make_scheduler(self, given: Any) -> Any:
        section = self._config.scheduler
        if self.basic_optimizer is None:
            return given if hasattr(given, "step") else None
        if given is not None:
            return given if hasattr(given, "step") else given(self.basic_optimizer)
        return build_scheduler(section.type, self.basic_optimizer, section.params) if section else None

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "module" not in vars(self).get("_modules", ()):
                raise
            return getattr(self.module, name)

    def __getstate__(self) -> Any:
        raise TypeError("an engine cannot be copied or pickled; copy its `.module`, or use save_checkpoint()")

    # Training.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._config.fp16.enabled and self._config.fp16.auto_cast:
            args, kwargs = tree_map_only(
                torch.Tensor, lambda t: t.half() if t.is_floating_point() else t, (args, kwargs)
            )
        with self.sharding.forward(), self._reports.phase("fwd"), autocast_if_enabled(self):
            return self.module(*args, **kwargs)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True, create_graph: bool = False
    ) -> torch.Tensor:
        """Add the gradients of `loss`, averaged over ranks. Returns the loss divided by the accumulation steps."""
        window = self._trainer("backward").window
        if scale_wrt_gas and window.size > 1:
            loss = loss / window.size
        self._reports.note_loss(loss)
        with self._reports.phase("bwd"), self.sharding.backward():
            self._scaled(loss).backward(retain_graph=retain_graph or create_graph, create_graph=create_graph)
        return loss

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """Apply the loss scale, ahead of a plain `.backward()`."""
        scaled = self._scaled(loss)
        if scaled is not loss and scaled.requires_grad:
            scaled.register_hook(self.sharding.window.note_scaled_backward)
        return scaled

    def _scaled(self, loss: torch.Tensor) -> torch.Tensor:
        scale = self.sharding.window.loss_factor
        return loss if scale == 1 else loss.float() * scale

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """End a micro-batch. At the end of an accumulation window: clip, update, clear, and step the scheduler."""
        window = self._trainer("step").window
        boundary = window.at_boundary()
        self._step_applied = False
        if boundary:
            with self._reports.phase("step"):
                self.sharding.step(then=functools.partial(self._count_update, lr_kwargs or {}))
        else:
            window.advance(updated=False)
        self._reports.end_step(self, boundary)

    def _count_update(self, lr_kwargs: dict[str, Any], applied: bool) -> None:
        self._step_applied = applied
        self.global_steps += 1
        self.global_samples += self.train_batch_size()
        self.skipped_steps += not applied
        if applied and self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs)
        self.sharding.window.advance(updated=True)

    def _trainer(self, action: str) -> Sharding:
        if self.updater is None:
            raise RuntimeError(f"{action}() needs an optimizer: pass one to initialize(), or name one in the config")
        self.sharding.checked_updater()
        return self.sharding

    def was_step_applied(self) -> bool:
        return self._step_applied

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.updater:
            self.sharding.zero_grad()
        else:
            self.module.zero_grad(set_to_none)

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Say whether the next `step()` updates, in place of the count. It holds until it is set again."""
        self.sharding.window.boundary = is_boundary

    def no_sync(self) -> contextlib.AbstractContextManager:
        """Keep gradients on this rank, whole, until the next backward or update outside the block."""
        return self.sharding.window.hold()

    @contextlib.contextmanager
    def coalesce_grad_reduction(self) -> Iterator[None]:
        """Reduce the gradients of all the backward passes in the block once, at its end."""
        with self.no_sync():
            yield
        if not self.sharding.window.holding:
            self._trainer("coalesce_grad_reduction").reduce("the end of coalesce_grad_reduction()")

    def allreduce_gradients(self, bucket_size: int = 500_000_000) -> None:
        """Collective. `bucket_size` is a hint without effect: `reduce_bucket_size` has laid the buckets out."""
        self._trainer("allreduce_gradients").reduce("allreduce_gradients()")

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the number of accumulation steps."""
        each = self.train_micro_batch_size_per_gpu() * self.dp_world_size
        if train_batch_size <= 0 or train_batch_size % each:
            raise ValueError(f"train_batch_size {train_batch_size} is no multiple of micro-batch x ranks ({each})")
        window = self.sharding.window
        done = window.micro_steps % window.size
        self._config.train_batch_size = train_batch_size
        self._config.gradient_accumulation_steps = train_batch_size // each
        window.micro_steps += (min(done, window.size - 1) - window.micro_steps) % window.size  # Keep the phase.

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        self._config.train_micro_batch_size_per_gpu = micro_batch_size
        self._config.train_batch_size = micro_batch_size * self.gradient_accumulation_steps() * self.dp_world_size

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[..., Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> DeepSpeedDataLoader:
        """A loader of this rank's share of `dataset`. The routes "eval" and "predict" do not shuffle."""
        rank = self.get_data_parallel_rank()
        if data_sampler is None and route != "train" and hasattr(dataset, "__len__"):
            data_sampler = EpochSampler(dataset, self.dp_world_size, rank, shuffle=False)
        loader = DeepSpeedDataLoader(
            dataset,
            batch_size or self.train_micro_batch_size_per_gpu(),
            pin_memory and self.device.type != "cpu",
            collate_fn=collate_fn or self.collate_fn,
            num_local_io_workers=num_local_io_workers,
            data_sampler=data_sampler,
            data_parallel_world_size=self.dp_world_size,
            data_parallel_rank=rank,
            dataloader_drop_last=self.dataloader_drop_last(),
        )
        position = position_of(loader)
        if position is not None and self.updater is not None:
            position.window = self.sharding.window
        return loader

    def compile(
        self,
        backend: Any = "inductor",
        compile_kwargs: dict[str, Any] | None = None,
        schedule: Any = None,
        compiled_autograd_enabled: bool = False,
    ) -> None:
        """Compile the module in place. Gathers and reductions stay outside the graphs."""
        for name, value in (("schedule", schedule), ("compiled_autograd_enabled", compiled_autograd_enabled)):
            if value:
                raise NotImplementedError(f"engine.compile() does not support `{name}`")
        if not self.is_compiled:
            self.module.compile(**{"backend": backend, **(compile_kwargs or {})})
            self.is_compiled = True

    def empty_partition_cache(self) -> None:
        """Collective. Let go of gathered parameters and idle buffers."""
        self.sharding.empty_caches()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def offload_states(
        self,
        include: Iterable[OffloadStateTypeEnum] | None = None,
        device: OffloadDeviceEnum = OffloadDeviceEnum.cpu,
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Collective. Move the kinds of state in `include`, or all, from the device to the host."""
        self.sharding.offload_states(include, device, pin_memory, non_blocking)

    def reload_states(self, non_blocking: bool = False) -> None:
        self.sharding.reload_states(non_blocking)

    def destroy(self) -> None:
        """Free gradients, masters and optimizer state, and take the hooks off. The model may be wrapped again."""
        saving.wait_for_save(self)
        self.sharding.destroy()

    # Checkpoints. All are collective; docs/checkpoints.md describes them.

    def _training_state(self) -> TrainingState:
        model_parallel_rank = None
        if self.mpu is not None:
            grid = self.grid
            model_parallel_rank = grid.get_tensor_model_parallel_rank() if grid.pipe else self.get_model_parallel_rank()
        position = position_of(self.training_dataloader)
        return TrainingState(
            module=self.module,
            sharding=self.sharding,
            scheduler=self.lr_scheduler,
            counters={name: int(getattr(self, name)) for name in COUNTERS},
            config=self._config,
            client_config=self.config,
            grid=self.grid,
            model_parallel_rank=model_parallel_rank,
            is_tensor_parallel=self.autotp_size() > 1,
            owner=self,
            loader=position.saved() if position else None,
        )

    def save_checkpoint(
        self,
        save_dir: Path,
        tag: Any = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        state = self._training_state()
        return saving.save_checkpoint(state, save_dir, tag, client_state, save_latest, exclude_frozen_parameters)

    def load_checkpoint(
        self,
        load_dir: Path,
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., Any] | None = None,
        load_client_state: bool = True,
    ) -> tuple[str | None, dict[str, Any] | None]:
        state = self._training_state()
        loaded = loading.load_checkpoint(
            state,
            load_dir,
            tag,
            load_module_strict,
            load_optimizer_states,
            load_lr_scheduler_states,
            load_module_only,
            custom_load_fn,
            load_client_state,
        )
        for name, count in state.counters.items():
            setattr(self, name, count)
        position = position_of(self.training_dataloader)
        if position is not None and loaded[0] is not None and not load_module_only:
            # A pipeline takes a whole window's batches before its step. So may a program whose window has been resized.
            takes_window = self.pipeline_parallelism or state.window_was_resized
            position.load(state.loader, self.gradient_accumulation_steps() if takes_window else 1)
        return loaded

    def save_16bit_model(
        self, save_dir: Path, save_filename: str = "pytorch_model.bin", exclude_frozen_parameters: bool = False
    ) -> bool:
        return consolidate.save_16bit_model(self._training_state(), save_dir, save_filename, exclude_frozen_parameters)

    save_fp16_model = save_16bit_model

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        return consolidate.consolidated_state_dict(self._training_state(), exclude_frozen_parameters)

    def _consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        return self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=exclude_frozen_parameters)

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        state = self.module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        for name, param in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not param.requires_grad:
                state.pop(prefix + name, None)
        return state

    def load_module_state_dict(
        self,
        checkpoint: dict[str, Any],
        strict: bool = True,
        custom_load_fn: Callable[..., Any] | None = None,
        fetch_z3_params: bool = False,
    ) -> None:
        """Load the whole weights in `checkpoint["module"]`. With `fetch_z3_params`, stage 3 takes the first rank's."""
        if sharded := self.sharding.stage == 3:
            self.sharding.flush("load_module_state_dict()")  # Ranks that lag still read this one's shards.
        gathers = sharded and (fetch_z3_params or custom_load_fn is not None)
        with GatheredParameters(self.module.parameters(), 0 if fetch_z3_params else None, enabled=gathers):
            if custom_load_fn is None:
                self.module.load_state_dict(checkpoint["module"], strict=strict)
            else:
                custom_load_fn(src=checkpoint["module"], dst=self.module)
