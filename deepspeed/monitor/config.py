"""The monitors' config sections, under the path that clients import."""

from collections.abc import Mapping
from typing import Any

from deepspeed.runtime.config_tools import (
    CometConfig,
    CSVConfig,
    DeepSpeedMonitorConfig,
    TensorBoardConfig,
    WandbConfig,
)

__all__ = ["CSVConfig", "CometConfig", "DeepSpeedMonitorConfig", "TensorBoardConfig", "WandbConfig"]


def get_monitor_config(param_dict: Mapping[str, Any]) -> DeepSpeedMonitorConfig:
    return DeepSpeedMonitorConfig(**{name: param_dict.get(name, {}) for name in DeepSpeedMonitorConfig.model_fields})
