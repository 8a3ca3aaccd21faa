"""Upstream's import paths. Most of the code behind them is in `deepspeed._inference`."""

from deepspeed._lazy import lazy_names

__getattr__, __dir__ = lazy_names(__name__, {".engine": "InferenceEngine"})
