"""Upstream's import paths. Most of the code behind them is in `deepspeed._inference`."""

from typing import TYPE_CHECKING

from deepspeed._lazy import lazy_names

if TYPE_CHECKING:
    from deepspeed.inference.config import DeepSpeedTPConfig as DeepSpeedTPConfig
    from deepspeed.inference.engine import InferenceEngine as InferenceEngine

__getattr__, __dir__ = lazy_names(__name__, {".config": "DeepSpeedTPConfig", ".engine": "InferenceEngine"})
