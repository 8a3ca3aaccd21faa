"""The engine sequences forward, backward and step. The work is done in _sharding/."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

from deepspeed._absent import refuse
from deepspeed._comm import groups
from deepspeed._comm.collectives import get_local_rank, init_distributed
from deepspeed._comm.grid import Grid
from deepspeed._comm.startup import select_device
from deepspeed._config.offload import OffloadDeviceEnum, OffloadStateTypeEnum
from deepspeed._config.training import DeepSpeedConfig, parse_config
from deepspeed._parallel.expert.joining import divide_experts
from deepspeed._parallel.expert.layer import MoE
from deepspeed._parallel.expert.utils import has_moe_layers
from deepspeed._parallel.pipeline.module import PipelineModule
from deepspeed._parallel.tensor import autotp
from deepspeed._parallel.utils import DummyOptim
from deepspeed._sharding import Sharding, place_buffers, sharding_of
from deepspeed._utils.logging import log_dist, warn_once
from deepspeed._utils.turns import in_turn
from deepspeed.checkpoint import saving

from . import summary
from .checkpoint_engine import CheckpointEngine, TorchCheckpointEngine
from .checkpoints import Checkpoints
from .data_position import EpochSampler
from .dataloader import DeepSpeedDataLoader, position_of
from .lr_schedules import build_scheduler, step_scheduler
from .optimizer_wrappers import DeepSpeedOptimizer
from .optimizers import build_optimizer, client_view
from .reports import Reports
from .topology import check_attention, choose_grid

DeepSpeedOptimizerCallable = Callable[[Any], torch.optim.Optimizer]
DeepSpeedSchedulerCallable = Callable[[torch.optim.Optimizer], Any]

# Upstream's engine has no such attributes, so a model's own come first. The engine keeps each under a private name.
_AFTER_THE_MODELS = ("grid", "sharding", "updater")


def autocast_if_enabled(engine: "DeepSpeedEngine") -> contextlib.AbstractContextManager:
    """The `torch.autocast` that the engine's `torch_autocast` section asks for, or a context that does nothing.

    Args:
        engine: Any training engine.
    """
    dtype = engine.torch_autocast_dtype()
    return torch.autocast(engine.device.type, dtype) if dtype else contextlib.nullcontext()


class DeepSpeedEngine(Checkpoints, nn.Module):
    """Wraps a model for training. `deepspeed.initialize` makes it, and programs seldom do.

    A step of training is `loss = engine(batch)`, `engine.backward(loss)` and `engine.step()`. All ranks must call
    alike the methods that say that they are collective. Attributes that the engine lacks are looked up on `module`.
    Threads that call engines take turns.

    Args:
        args, model, optimizer, model_parameters, training_data, lr_scheduler: As in `initialize`.
        mpu, dist_init_required, collate_fn, config, mesh_param: As in `initialize`.
        config_class: A `DeepSpeedConfig`, which is used if `config` is None.
        mesh_device: A device mesh with the dimensions "data_parallel" and "sequence_parallel", for `mesh_param`.
        dont_change_device: Raise, in place of moving a model that is not on this rank's device.

    Attributes:
        module: The model.
        optimizer: What `initialize` returns in place of the client's optimizer, which is `basic_optimizer`.
        lr_scheduler: The scheduler that `step` advances, or None.
        device: This rank's device.
        global_steps: The updates so far, with the `skipped_steps` whose gradients were not finite.
        global_samples: The samples in those updates, over all ranks.
    """

    @in_turn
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
        config_class: DeepSpeedConfig | None = None,
        mesh_device: Any = None,
        dont_change_device: bool = False,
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
        if dont_change_device and any(param.device != self.device for param in model.parameters()):
            raise ValueError(f"dont_change_device is set, but the model is not all on this rank's {self.device}")
        parsed = parse_config(config_class if config is None else config)
        if mesh_device is not None:
            mesh_param = [mesh_device[name].size() for name in ("data_parallel", "sequence_parallel")]
        self._mesh_device = mesh_device
        tensor_parallel = autotp.wanted_for(model, parsed.tensor_parallel)
        mpu = groups.behind(mpu or tensor_parallel.tp.mpu)
        self._join(choose_grid(parsed, tensor_parallel, mpu, mesh_param), mpu)
        check_attention(model, self._grid)
        settled = parsed.model_copy(update={"tensor_parallel": tensor_parallel})
        self._config = DeepSpeedConfig(settled, mpu, world_size=self.dp_world_size)
        self._config.sequence_parallel_size = self.sequence_parallel_size
        if self._grid.sequence and not parsed.communication_data_type:
            self._config.communication_data_type = parsed.seq_parallel_communication_data_type
        self.config = self._config.raw
        self._reports = Reports(self._config, model)
        self.global_steps = self.global_samples = self.skipped_steps = 0
        self._step_applied = self.is_compiled = False
        self._backwards = 0  # Since the last update.
        self._checkpoint_engine: CheckpointEngine = TorchCheckpointEngine()

        self.basic_optimizer = self._make_optimizer(optimizer, model_parameters)
        divide_experts(model, parsed, self._grid, self.device, self.basic_optimizer)
        if self.autotp_size() > 1:
            autotp.split_model(model, tensor_parallel, self._grid, self.device, self.basic_optimizer)
        self._shard()
        self.lr_scheduler = self._make_scheduler(lr_scheduler)
        self.training_dataloader = None if training_data is None else self.deepspeed_io(training_data)
        if self._updater is not None:
            self._reports.begin_training(self._grid.replicas, self.device)
        saving.prepare_to_save(self._training_state())
        log_dist(summary.describe(self._sharding, self._config, self._grid, self.device), [0])

    def _join(self, grid: Grid, mpu: Any) -> None:
        self._grid = grid
        self.mpu = mpu or (grid if grid.model or grid.sequence else None)
        groups._remember(None if grid == Grid.of(None) else grid, self.mpu)
        self.data_parallel_group = grid.data
        self.dp_world_size = grid.data.size()
        self.seq_data_parallel_group = grid.replicas
        self.seq_dp_world_size = grid.replicas.size()
        self.seq_parallel_group = grid.sequence
        self.sequence_parallel_size = grid.get_sequence_parallel_world_size()
        self.mp_world_size = groups.get_model_parallel_world_size()

    def _make_optimizer(self, given: Any, params: Any) -> torch.optim.Optimizer | None:
        zero = self._config.zero_config
        if isinstance(given, DummyOptim) or (given is None and self._config.optimizer is None):
            return None
        if hasattr(given, "param_groups"):
            optimizer = given.optimizer if isinstance(given, DeepSpeedOptimizer) else given
            if earlier := sharding_of(optimizer):
                if optimizer.state:
                    warn_once("this optimizer was in use by an earlier engine; its sharded state starts afresh")
                earlier.destroy()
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
        place_buffers(self.module, self.device, self._config)
        optimizer = self.basic_optimizer
        mpu = self.mpu if self._grid.model else None
        self._sharding = Sharding(self.module, optimizer, self._config, self._grid.replicas, self.device, mpu)
        self._updater = self._sharding.updater
        self.optimizer = client_view(self._sharding, self._config)
        self._lease = self._sharding.lease()
        # At stage 0 in fp32 the client gets its own optimizer back, and torch's `zero_grad` reaches the gradients.
        if optimizer is not None:
            is_wrapped = self.optimizer is not optimizer
            if is_wrapped:
                vars(self.optimizer)["_lease"] = self._lease
            self._sharding.intercept(takes_over=is_wrapped)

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
        if name in _AFTER_THE_MODELS and not hasattr(self.module, name):
            return getattr(self, f"_{name}")
        return getattr(self.module, name)

    @property
    def moe_layers(self) -> list[MoE]:
        """The model's `MoE` layers."""
        return [layer for layer in self.module.modules() if isinstance(layer, MoE)]

    @property
    def num_experts(self) -> list[int]:
        """The number of experts in each of `moe_layers`."""
        return [layer.num_experts for layer in self.moe_layers]

    def __getstate__(self) -> Any:
        raise TypeError("an engine cannot be copied or pickled; copy its `.module`, or use save_checkpoint()")

    # Training.

    @in_turn
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model, under `torch_autocast` or `fp16.auto_cast` if the config asks.

        Args:
            *args, **kwargs: The model's own arguments.
        """
        if self._config.fp16.enabled and self._config.fp16.auto_cast:
            args, kwargs = tree_map_only(
                torch.Tensor, lambda t: t.half() if t.is_floating_point() else t, (args, kwargs)
            )
        with self._sharding.forward(), self._reports.phase("fwd"), autocast_if_enabled(self):
            return self.module(*args, **kwargs)

    @in_turn
    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True, create_graph: bool = False
    ) -> torch.Tensor:
        """Add the gradients of `loss`, averaged over ranks, or summed if `gradient_allreduce_op` says so.

        Args:
            loss: This rank's loss for one micro-batch. The engine applies the loss scale.
            retain_graph: Keep the graph for another backward, as in torch.
            scale_wrt_gas: Divide the loss by `gradient_accumulation_steps`.
            create_graph: Record the backward, as in torch.

        Returns:
            The loss after that division.
        """
        window = self._trainer("backward").window
        if scale_wrt_gas and window.size > 1:
            loss = loss / window.size
        self._reports.note_loss(loss)
        self._backwards += 1
        with self._reports.phase("bwd"), self._sharding.backward():
            self._scaled(loss).backward(retain_graph=retain_graph or create_graph, create_graph=create_graph)
        return loss

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """Multiply a loss by the loss scale, ahead of a plain `.backward()` on the result.

        Args:
            loss: That of one micro-batch.
        """
        self._backwards += 1
        scaled = self._scaled(loss)
        if scaled is not loss and scaled.requires_grad:
            scaled.register_hook(self._sharding.window.note_scaled_backward)
        return scaled

    def _scaled(self, loss: torch.Tensor) -> torch.Tensor:
        scale = self._sharding.window.loss_factor
        return loss if scale == 1 else loss.float() * scale

    @in_turn
    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """End a micro-batch. At the end of an accumulation window: clip, update, clear, and step the scheduler.

        With `managed_gradient_accumulation` false, every call ends a window. A call that ends one is collective.

        Args:
            lr_kwargs: Keywords for the scheduler's `step`. Without them, a scheduler that needs an argument gets
                the number of samples in the update.
        """
        window = self._trainer("step").window
        boundary = window.at_boundary() or not self._config.managed_gradient_accumulation
        self._step_applied = False
        if boundary:
            position = position_of(self.training_dataloader)
            epoch = position.training_epoch if position else None
            with self._reports.phase("step"):
                self._sharding.step(then=functools.partial(self._count_update, lr_kwargs or {}), epoch=epoch)
        else:
            window.advance(updated=False)
        self._reports.end_step(self, boundary)

    def _count_update(self, lr_kwargs: dict[str, Any], applied: bool) -> None:
        self._step_applied = applied
        self.global_steps += 1
        samples = self.train_batch_size()
        if self._backwards and not self._config.managed_gradient_accumulation:
            samples = self._backwards * self.train_micro_batch_size_per_gpu() * self.dp_world_size
        self._backwards = 0
        self.global_samples += samples
        self.skipped_steps += not applied
        if applied and self.lr_scheduler is not None:
            step_scheduler(self.lr_scheduler, samples, lr_kwargs)
        self._sharding.window.advance(updated=True)

    def _trainer(self, action: str) -> Sharding:
        if self._updater is None:
            raise RuntimeError(f"{action}() needs an optimizer: pass one to initialize(), or name one in the config")
        self._sharding.checked_updater()
        return self._sharding

    def was_step_applied(self) -> bool:
        """Whether the last `step()` changed the weights: it ended a window, and the gradients were finite."""
        return self._step_applied

    @in_turn
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients so far, unless `step()` has accepted them all into a window that is still open.

        After an exception, a call on all ranks drops that window too, and starts it again.

        Args:
            set_to_none: As in torch, for an engine with no optimizer. The gradients of any other always become None.
        """
        if self._updater:
            self._sharding.zero_grad(beyond_optimizer=True)
            self._backwards = 0
        else:
            self.module.zero_grad(set_to_none)

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Say whether the next `step()` updates, in place of the count. It holds until it is set again.

        Args:
            is_boundary: None goes back to the count. With `managed_gradient_accumulation` false every `step()` updates,
                and True only lets stages 0 and 1 reduce during the backward.
        """
        self._sharding.window.boundary = is_boundary

    def no_sync(self) -> contextlib.AbstractContextManager:
        """Keep gradients on this rank, whole, until the next backward or update outside the block."""
        return self._sharding.window.hold()

    @property
    def enable_backward_allreduce(self) -> bool:
        """While this is set to False, gradients stay on this rank until `allreduce_gradients()` or an update."""
        return self._sharding.window.reduces_in_backward

    @enable_backward_allreduce.setter
    def enable_backward_allreduce(self, enabled: bool) -> None:
        self._sharding.window.reduces_in_backward = enabled

    @contextlib.contextmanager
    def coalesce_grad_reduction(self) -> Iterator[None]:
        """Reduce the gradients of all the backward passes in the block once, at its end."""
        with self.no_sync():
            yield
        if not self._sharding.window.holding:
            self._trainer("coalesce_grad_reduction").reduce("the end of coalesce_grad_reduction()")

    @in_turn
    def allreduce_gradients(self, bucket_size: int = 500_000_000) -> None:
        """Collective. Reduce the gradients that are still on this rank.

        Args:
            bucket_size: A hint without effect: `reduce_bucket_size` has laid the buckets out.
        """
        self._trainer("allreduce_gradients").reduce("allreduce_gradients()")

    @in_turn
    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the number of accumulation steps.

        Args:
            train_batch_size: The samples in an update: a multiple of those in a micro-batch of all ranks.
        """
        each = self.train_micro_batch_size_per_gpu() * self.dp_world_size
        if train_batch_size <= 0 or train_batch_size % each:
            raise ValueError(f"train_batch_size {train_batch_size} is no multiple of micro-batch x ranks ({each})")
        window = self._sharding.window
        done = window.micro_steps % window.size
        self._config.train_batch_size = train_batch_size
        self._config.gradient_accumulation_steps = train_batch_size // each
        window.micro_steps += (min(done, window.size - 1) - window.micro_steps) % window.size  # Keep the phase.

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """Change the batch size that the engine counts and reports. Loaders that exist already keep theirs.

        Args:
            micro_batch_size: The samples in one forward on one rank. The number of accumulation steps stays.
        """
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
        """A loader of this rank's share of a dataset.

        Args:
            dataset: A torch dataset.
            batch_size: By default the micro-batch size.
            route: "train" shuffles; "eval" and "predict" do not.
            pin_memory: Put batches in pinned memory, if the device is a GPU.
            data_sampler: Chooses this rank's samples, in place of the engine's sampler.
            collate_fn: Makes a batch of samples; by default the one given to `initialize`.
            num_local_io_workers: The number of worker processes.
        """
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
        if position is not None and self._updater is not None:
            position.window = self._sharding.window
        return loader

    def set_data_post_process_func(self, post_process_func: Callable[..., Any]) -> None:
        """Refused, as is all of curriculum learning.

        Args:
            post_process_func: It would adapt each batch to the present difficulty.
        """
        refuse("set_data_post_process_func", "data efficiency (curriculum learning and token dropping)")

    def compile(
        self,
        backend: Any = "inductor",
        compile_kwargs: dict[str, Any] | None = None,
        schedule: Any = None,
        compiled_autograd_enabled: bool = False,
    ) -> None:
        """Compile the module in place. Gathers and reductions stay outside the graphs.

        Args:
            backend: The backend of `torch.compile`.
            compile_kwargs: Its other keywords.
            schedule: DeepCompile's passes, which have no effect here but a warning.
            compiled_autograd_enabled: Likewise without effect.
        """
        for name, value in (("schedule", schedule), ("compiled_autograd_enabled", compiled_autograd_enabled)):
            if value:
                warn_once(f"`{name}` of engine.compile() has no effect, and plain torch.compile runs")
        if not self.is_compiled:
            self.module.compile(**{"backend": backend, **(compile_kwargs or {})})
            self.is_compiled = True

    @in_turn
    def empty_partition_cache(self) -> None:
        """Collective. Let go of gathered parameters and idle buffers."""
        self._sharding.empty_caches()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    @in_turn
    def offload_states(
        self,
        include: Iterable[OffloadStateTypeEnum] | None = None,
        device: OffloadDeviceEnum = OffloadDeviceEnum.cpu,
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Collective. Move state from the device to the host. It comes back with `reload_states`, or when it is needed.

        Args:
            include: The kinds of state to move; by default all.
            device: Where to: "cpu", or "none" to move nothing.
            pin_memory: Use pinned host memory, which is quicker to copy.
            non_blocking: Return before the copies have ended.
        """
        self._sharding.offload_states(include, device, pin_memory, non_blocking)

    @in_turn
    def reload_states(self, non_blocking: bool = False) -> None:
        """Bring back what `offload_states` moved.

        Args:
            non_blocking: Return before the copies have ended.
        """
        self._sharding.reload_states(non_blocking)

    @in_turn
    def destroy(self) -> None:
        """Free gradients, masters and optimizer state, and take the hooks off. The model may be wrapped again."""
        saving.wait_for_save(self)
        self._sharding.destroy()
