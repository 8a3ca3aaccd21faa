"""Upstream's import paths. Most of the code behind them is in `deepspeed._parallel.sequence`."""

from typing import TYPE_CHECKING

from deepspeed._lazy import lazy_names

if TYPE_CHECKING:
    from deepspeed.sequence.layer import DistributedAttention as DistributedAttention

__getattr__, __dir__ = lazy_names(__name__, {".layer": "DistributedAttention"})
