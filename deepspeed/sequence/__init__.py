"""Upstream's import paths. Most of the code behind them is in `deepspeed._parallel.sequence`."""

from deepspeed._lazy import lazy_names

__getattr__, __dir__ = lazy_names(__name__, {".layer": "DistributedAttention"})
