"""Upstream's path for `deepspeed._config.inference`."""

from deepspeed._config.inference import (
    BaseQuantConfig,
    DeepSpeedInferenceConfig,
    DeepSpeedMoEConfig,
    DeepSpeedTPConfig,
    InferenceCheckpointConfig,
    QKVQuantConfig,
    QuantizationConfig,
    WeightQuantConfig,
)
from deepspeed._paths import alias

__all__ = [
    "BaseQuantConfig",
    "DeepSpeedInferenceConfig",
    "DeepSpeedMoEConfig",
    "DeepSpeedTPConfig",
    "InferenceCheckpointConfig",
    "QKVQuantConfig",
    "QuantizationConfig",
    "WeightQuantConfig",
]

alias(__name__, "deepspeed._config.inference")
