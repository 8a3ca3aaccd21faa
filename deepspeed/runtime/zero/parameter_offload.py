"""The handle through which clients take the stage-3 hooks off a gathered model, and put them back."""

from typing import TYPE_CHECKING, Any

from torch import nn

from .partitioned_param_coordinator import PartitionedParameterCoordinator

if TYPE_CHECKING:
    from .stage3 import Stage3Model


class DeepSpeedZeRoOffload:
    """Also what a stage-3 engine with no optimizer returns in place of one."""

    param_coordinator = PartitionedParameterCoordinator()

    def __init__(self, model: "Stage3Model") -> None:
        self._model, self.module = model, model.module
        self.backward_hooks: list[Any] = []  # Backward needs no module hooks.
        # Clients ask for the list. It is empty because a parameter gathers wherever it is used.
        self.module.ds_external_parameters = tuple  # type: ignore[assignment]

    @property
    def forward_hooks(self) -> list[Any]:
        return self._model.hooks

    @forward_hooks.setter
    def forward_hooks(self, hooks: list[Any]) -> None:
        self._model.hooks = hooks

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        self._model.attach()
