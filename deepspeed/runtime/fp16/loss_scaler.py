"""Upstream's path for `deepspeed._sharding.optim.loss_scaler`."""

from deepspeed._paths import alias
from deepspeed._sharding.optim.loss_scaler import CreateLossScaler, DynamicLossScaler, LossScaler

__all__ = ["CreateLossScaler", "DynamicLossScaler", "LossScaler"]

alias(__name__, "deepspeed._sharding.optim.loss_scaler")
