"""Upstream's import paths. Most of the code behind them is in `deepspeed._parallel.tensor`."""

from deepspeed._lazy import lazy_names

__getattr__, __dir__ = lazy_names(__name__, {"deepspeed._parallel.tensor.autotp": "tp_model_init"})
