"""What `initialize` returns in place of the client's optimizer: a view of it, and of the update around it.

Lightning subclasses this without running the constructor and forwards unknown attributes: all state is in `_updater`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from deepspeed._config.offload import OffloadDeviceEnum, OffloadStateTypeEnum
from deepspeed._sharding import LossScaler, Sharding, Updater


class DeepSpeedOptimizer:
    def __init__(self, updater: Updater) -> None:
        self._updater = updater

    @property
    def _sharding(self) -> Sharding:
        return self._updater.facade

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._updater.optimizer

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._updater.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._updater.optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        return self._updater.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self._updater.optimizer.state = state

    @property
    def defaults(self) -> dict[str, Any]:
        return self._updater.optimizer.defaults

    @property
    def overflow(self) -> bool:
        """Whether the last update was skipped."""
        return self._updater.overflow

    @property
    def loss_scaler(self) -> LossScaler:
        return self._updater.scaler

    @property
    def cur_scale(self) -> float:
        return self._updater.scaler.cur_scale

    loss_scale = cur_scale

    @property
    def dynamic_loss_scale(self) -> bool:
        return self._updater.scaler.dynamic

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._updater.optimizer.add_param_group(param_group)

    def get_lr(self) -> float:
        """The first group's."""
        return self.param_groups[0]["lr"]

    def set_lr(self, lr: float) -> None:
        for group in self.param_groups:
            group["lr"] = lr

    def check_overflow(self, partition_gradients: bool = True) -> bool:
        """Collective. Whether the gradients so far would make the update be skipped, however they are partitioned."""
        return self._sharding.has_overflow()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._sharding.zero_grad()

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        """Update at once. `engine.step()` also counts micro-batches and steps the scheduler."""
        if closure is not None:
            raise NotImplementedError("the engine's optimizer takes no closure; call engine.backward(), then step")
        self._sharding.step()

    def offload_states(
        self,
        include: Iterable[OffloadStateTypeEnum] | None = None,
        device: OffloadDeviceEnum = OffloadDeviceEnum.cpu,
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        self._sharding.offload_states(include, device, pin_memory, non_blocking)

    def reload_states(self, non_blocking: bool = False) -> None:
        self._sharding.reload_states(non_blocking)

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

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Masters come back only where they round to the weights, so load the model's weights as well."""
        updater = self._updater
        if not isinstance(state_dict, dict) or state_dict.get("ranges") != self._ranges():
            raise ValueError("this state is not from this rank in this layout; use engine.load_checkpoint() instead")
        self._sharding.coordinator.transport.streams.finish()
        updater.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        updater.scaler.load_state_dict(state_dict["loss_scaler"])
        for record, master in updater.masters.items():
            if master.dtype != record.dtype:
                master.detach().copy_(state_dict["masters"][record.name])

    def _ranges(self) -> dict[str, list[int]]:
        return {record.name: [record.start, record.stop] for record in self._updater.masters}


class BF16_Optimizer(DeepSpeedOptimizer):
    """What stage 0 returns in bf16."""


class FP16_Optimizer(DeepSpeedOptimizer):
    """What stage 0 returns in fp16 around one of this package's own optimizers."""


class FP16_UnfusedOptimizer(DeepSpeedOptimizer):
    """What stage 0 returns in fp16 around any other optimizer."""


class DeepSpeedZeroOptimizer(DeepSpeedOptimizer):
    @property
    def partition_gradients(self) -> bool:
        return self._sharding.stage == 2


class PartitionedParameterCoordinator:
    """A plan is checked against every pass and mends itself (plan.py), so there is never anything to invalidate."""

    def is_invalid_trace(self) -> bool:
        return False

    def _invalidate_trace(self) -> None:
        pass


class DeepSpeedZeRoOffload:
    """The handle through which clients take the stage-3 hooks off a gathered model, and put them back.

    A stage-3 engine with no optimizer returns it in place of one.
    """

    param_coordinator = PartitionedParameterCoordinator()

    def __init__(self, model: Sharding) -> None:
        self._hooks = model.hooks
        self.module = model.model.module
        self.backward_hooks: list[Any] = []  # Backward needs no module hooks.
        # Clients ask for the list. It is empty because a parameter gathers wherever it is used.
        self.module.ds_external_parameters = tuple  # type: ignore[assignment]

    @property
    def forward_hooks(self) -> list[Any]:
        return self._hooks.handles

    @forward_hooks.setter
    def forward_hooks(self, hooks: list[Any]) -> None:
        self._hooks.handles = hooks

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        self._hooks.attach()


class DeepSpeedZeroOptimizer_Stage3(DeepSpeedOptimizer):
    def __init__(self, updater: Updater, model: Sharding) -> None:
        super().__init__(updater)
        self.parameter_offload = DeepSpeedZeRoOffload(model)
