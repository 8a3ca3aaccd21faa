"""Upstream's import paths. Most of the code behind them is in `deepspeed._inference`."""

from typing import TYPE_CHECKING

from deepspeed._lazy import lazy_names

if TYPE_CHECKING:
    from deepspeed.inference.engine import InferenceEngine as InferenceEngine

__getattr__, __dir__ = lazy_names(__name__, {".engine": "InferenceEngine"})
