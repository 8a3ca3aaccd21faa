"""Upstream's path for names of `deepspeed._engine.optimizer_wrappers`."""

from deepspeed._engine.optimizer_wrappers import DeepSpeedZeRoOffload, PartitionedParameterCoordinator

__all__ = ["DeepSpeedZeRoOffload", "PartitionedParameterCoordinator"]
