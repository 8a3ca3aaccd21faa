"""What `initialize` returns in place of the client's optimizer: a view of it, and of the update around it.

Lightning subclasses this without running the constructor and forwards unknown attributes: all state is in `_updater`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from deepspeed._config.offload import OffloadDeviceEnum, OffloadStateTypeEnum
from deepspeed._sharding import LossScaler, Sharding, Updater
from deepspeed._utils.torch_internals import get_data
from deepspeed._utils.turns import in_turn


class DeepSpeedOptimizer:
    """The client's optimizer, which is `optimizer`, with the loss scale, the clipping and the sharding around it.

    `deepspeed.initialize` makes it. Programs do not.

    Args:
        updater: The core's object that carries out the updates.
    """

    def __init__(self, updater: Updater) -> None:
        self._updater = updater

    @property
    def _sharding(self) -> Sharding:
        return self._updater.facade

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The torch optimizer. Its groups hold this rank's fp32 ranges of the parameters."""
        return self._updater.optimizer

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The torch optimizer's groups."""
        return self._updater.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._updater.optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        """The torch optimizer's state."""
        return self._updater.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self._updater.optimizer.state = state

    @property
    def defaults(self) -> dict[str, Any]:
        """The torch optimizer's defaults."""
        return self._updater.optimizer.defaults

    @property
    def overflow(self) -> bool:
        """Whether the last update was skipped."""
        return self._updater.overflow

    @overflow.setter
    def overflow(self, overflow: bool) -> None:
        """As upstream, the next update finds out for itself."""
        self._updater.overflow = overflow

    @property
    def loss_scaler(self) -> LossScaler:
        """The object that holds the loss scale."""
        return self._updater.scaler

    @property
    def cur_scale(self) -> float:
        """The loss scale."""
        return self._updater.scaler.cur_scale

    @cur_scale.setter
    def cur_scale(self, scale: float) -> None:
        self._sharding.set_loss_scale(scale)

    loss_scale = cur_scale

    @property
    def dynamic_loss_scale(self) -> bool:
        """Whether the loss scale follows the overflows."""
        return self._updater.scaler.dynamic

    @property
    def _global_grad_norm(self) -> float:
        return self._updater.norm or 0.0

    @property
    def bit16_groups(self) -> tuple[tuple[torch.Tensor, ...], ...]:
        """The model's own parameters in each group, in whose place `param_groups` has this rank's fp32 ranges."""
        params = {master: record.param for record, master in self._updater.masters.items()}
        return tuple(tuple(params[each] for each in group["params"] if each in params) for group in self.param_groups)

    fp16_groups = bit16_groups

    @property
    def fp32_partitioned_groups_flat(self) -> tuple[torch.Tensor, ...]:
        """A copy of this rank's fp32 ranges in each group, end to end. `safe_set_local_fp32_param` sets them."""
        self._sharding.adopt_edits()
        masters = set(self._updater.masters.values())
        flats = []
        with torch.inference_mode():  # A write to the copy would be lost, and torch refuses one to such a tensor.
            for group in self.param_groups:
                ranges = [each.flatten() for each in group["params"] if each in masters] or [torch.empty(0)]
                flats.append(torch.cat([each.to(ranges[0].device) for each in ranges]))
        return tuple(flats)

    single_partition_of_fp32_groups = fp32_partitioned_groups_flat

    def override_loss_scale(self, loss_scale: float) -> None:
        """Fix the loss scale, whatever overflows. Call it between an update and the next backward.

        Args:
            loss_scale: The scale from now on.
        """
        self._sharding.set_loss_scale(loss_scale)
        self._updater.scaler.dynamic = False

    @in_turn
    def refresh_fp32_params(self) -> None:
        """Make the fp32 masters follow the weights that the program has changed. Every update does so anyway."""
        self._sharding.adopt_edits()

    @in_turn
    def backward(
        self, loss: torch.Tensor, create_graph: bool = False, retain_graph: bool = False, **kwargs: Any
    ) -> None:
        """`engine.backward`, without the division by the accumulation steps.

        Args:
            loss: A scalar.
            create_graph, retain_graph, **kwargs: Those of torch's `backward`.
        """
        sharding = self._sharding
        sharding.checked_updater()
        with sharding.backward():
            scaled = loss.float() * sharding.window.loss_factor
            scaled.backward(retain_graph=retain_graph or create_graph, create_graph=create_graph, **kwargs)

    @in_turn
    def destroy(self) -> None:
        """Free gradients, masters and optimizer state, and take the hooks off."""
        self._sharding.destroy()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Train more parameters, as with torch's method. All ranks must add the same.

        Args:
            param_group: It has `params`, and the options that differ from the defaults.
        """
        self._updater.optimizer.add_param_group(param_group)

    def get_lr(self) -> float:
        """The first group's learning rate."""
        return self.param_groups[0]["lr"]

    def set_lr(self, lr: float) -> None:
        """Give every group the same learning rate.

        Args:
            lr: That rate.
        """
        for group in self.param_groups:
            group["lr"] = lr

    @in_turn
    def check_overflow(self, partition_gradients: bool = True) -> bool:
        """Collective. Whether the gradients so far would make the update be skipped.

        Args:
            partition_gradients: It has no effect.
        """
        return self._sharding.has_overflow()

    @in_turn
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients of this optimizer's parameters, as `engine.zero_grad` does.

        Args:
            set_to_none: It has no effect: they always become None.
        """
        self._sharding.zero_grad()

    @in_turn
    def step(self, closure: Callable[[], Any] | None = None) -> None:
        """Update at once. `engine.step()` also counts micro-batches and steps the scheduler.

        Args:
            closure: Refused.
        """
        if closure is not None:
            raise NotImplementedError("the engine's optimizer takes no closure; call engine.backward(), then step")
        self._sharding.step()

    @in_turn
    def offload_states(
        self,
        include: Iterable[OffloadStateTypeEnum] | None = None,
        device: OffloadDeviceEnum = OffloadDeviceEnum.cpu,
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Collective. Move state from the device to the host, as `engine.offload_states` does.

        Args:
            include, device, pin_memory, non_blocking: As there.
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
    def state_dict(self) -> dict[str, Any]:
        """This rank's part, for the same layout only. `engine.save_checkpoint` resumes anywhere."""
        updater = self._updater
        self._sharding.adopt_edits()
        return {
            "optimizer_state_dict": updater.optimizer.state_dict(),
            "masters": {record.name: master.detach() for record, master in updater.masters.items()},
            "ranges": self._ranges(),
            "loss_scaler": updater.scaler.state_dict(),
        }

    @in_turn
    def load_state_dict(
        self,
        state_dict: Any = None,
        load_optimizer_states: bool = True,
        load_from_fp32_weights: bool = False,
        checkpoint_folder: Any = None,
        load_serial: Any = None,
        param_shapes: Any = None,
        *,
        state_dict_list: Any = None,
    ) -> None:
        """Go on from what `state_dict()` gave in the same layout.

        Args:
            state_dict: This rank's, or a list or a dict that has it under this data-parallel rank's number.
            load_optimizer_states: Restore the optimizer's own state, and not only the masters and the loss scale.
            load_from_fp32_weights: Set the weights from the masters, which is collective. Stage 3 does so for any list.
                Otherwise a master comes back only where it rounds to the weight, so load the weights too.
            checkpoint_folder: Refused: `engine.load_checkpoint` reads folders.
            load_serial, param_shapes: Hints without effect.
            state_dict_list: Another name for `state_dict`.
        """
        if checkpoint_folder:
            raise ValueError("checkpoint_folder is not supported here; use engine.load_checkpoint() instead")
        updater = self._updater
        sharding = self._sharding
        state = state_dict_list if state_dict is None else state_dict
        if isinstance(state, list | tuple):
            load_from_fp32_weights |= sharding.stage == 3
            transport = sharding.coordinator.transport
            state = state[transport.rank] if len(state) == transport.size else None
        elif isinstance(state, dict) and sharding.coordinator.transport.rank in state:
            load_from_fp32_weights |= sharding.stage == 3
            state = state[sharding.coordinator.transport.rank]
        if not isinstance(state, dict) or state.get("ranges") != self._ranges():
            raise ValueError("this state is not from this rank in this layout; use engine.load_checkpoint() instead")
        if load_from_fp32_weights:
            sharding.flush("load_state_dict()")
        sharding.coordinator.transport.streams.finish()
        if load_optimizer_states:
            updater.load_optimizer_state(state["optimizer_state_dict"])
        updater.scaler.load_state_dict(state["loss_scaler"])
        for record, master in updater.masters.items():
            saved = state["masters"][record.name]
            if load_from_fp32_weights:
                record.shard.copy_(saved.reshape(-1))
                record.mark_written()
            if master.dtype != record.dtype:
                get_data(master).copy_(saved)  # This is no edit, so it must not reach the weight.
        if load_from_fp32_weights:
            sharding.publish()

    def _ranges(self) -> dict[str, list[int]]:
        return {record.name: [record.start, record.stop] for record in self._updater.masters}


class BF16_Optimizer(DeepSpeedOptimizer):
    """What stage 0 returns in bf16."""

    def load_state_dict(  # type: ignore[override]
        self,
        state_dict: Any = None,
        checkpoint_folder: Any = None,
        load_optimizer_states: bool = True,
        load_from_fp32_weights: bool = False,
        load_serial: Any = None,
        param_shapes: Any = None,
        *,
        state_dict_list: Any = None,
    ) -> None:
        """`DeepSpeedOptimizer.load_state_dict`, with the arguments in the order that upstream has for this class.

        Args:
            state_dict, load_optimizer_states, load_from_fp32_weights: As there.
            checkpoint_folder: As there. True or False in its place is taken for `load_optimizer_states`.
            load_serial, param_shapes: Hints without effect.
            state_dict_list: Another name for `state_dict`.
        """
        state = state_dict_list if state_dict is None else state_dict
        if isinstance(checkpoint_folder, bool):  # In bf16 upstream often returns a class that has the other order.
            load_optimizer_states = checkpoint_folder
            checkpoint_folder = None
        super().load_state_dict(state, load_optimizer_states, load_from_fp32_weights, checkpoint_folder)


class FP16_Optimizer(DeepSpeedOptimizer):
    """What stage 0 returns in fp16 around one of this package's own optimizers."""


class FP16_UnfusedOptimizer(DeepSpeedOptimizer):
    """What stage 0 returns in fp16 around any other optimizer."""


class DeepSpeedZeroOptimizer(DeepSpeedOptimizer):
    """What stages 1 and 2 return."""

    @property
    def partition_gradients(self) -> bool:
        """Whether the stage is 2."""
        return self._sharding.stage == 2


class PartitionedParameterCoordinator:
    """A plan is checked against every pass and mends itself (plan.py), so there is never anything to invalidate."""

    def is_invalid_trace(self) -> bool:
        """Always False."""
        return False

    def _invalidate_trace(self) -> None:
        pass


class DeepSpeedZeRoOffload:
    """The handle through which clients take the stage-3 hooks off a gathered model, and put them back.

    A stage-3 engine with no optimizer returns it in place of one.

    Args:
        model: The core's handle on the sharded model.
    """

    param_coordinator = PartitionedParameterCoordinator()

    def __init__(self, model: Sharding) -> None:
        self._hooks = model.hooks
        self._sharding = model
        self.module = model.model.module
        self.backward_hooks: list[Any] = []  # Backward needs no module hooks.
        # Clients ask for the list. It is empty because a parameter gathers wherever it is used.
        self.module.ds_external_parameters = tuple  # type: ignore[assignment]

    @property
    def forward_hooks(self) -> list[Any]:
        """The handles of the hooks, each of which has `remove()`."""
        return self._hooks.handles

    @forward_hooks.setter
    def forward_hooks(self, hooks: list[Any]) -> None:
        self._hooks.handles = hooks

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        self._hooks.attach()

    def setup_zero_stage3_hooks(self) -> None:
        """Put the hooks back on the model."""
        self._hooks.attach()

    @in_turn
    def empty_partition_cache(self) -> None:
        """Collective. Let go of gathered parameters and idle buffers."""
        self._sharding.empty_caches()


class DeepSpeedZeroOptimizer_Stage3(DeepSpeedOptimizer):
    """What stage 3 returns.

    Args:
        updater: The core's object that carries out the updates.
        model: The core's handle on the sharded model.
    """

    def __init__(self, updater: Updater, model: Sharding) -> None:
        super().__init__(updater)
        self.parameter_offload = DeepSpeedZeRoOffload(model)

    def empty_partition_cache(self) -> None:
        """Collective. Let go of gathered parameters and idle buffers."""
        self.parameter_offload.empty_partition_cache()
