"""Upstream's path for `deepspeed._sharding.optim.loss_scaler`."""

from deepspeed._paths import alias
from deepspeed._sharding.optim.loss_scaler import DynamicLossScaler, LossScaler

__all__ = ["DynamicLossScaler", "LossScaler"]

alias(__name__, "deepspeed._sharding.optim.loss_scaler")
