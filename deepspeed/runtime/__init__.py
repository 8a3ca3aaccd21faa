"""Upstream's import paths. Most of the code behind them is in `deepspeed._engine`."""

from typing import TYPE_CHECKING

from deepspeed._lazy import lazy_names

if TYPE_CHECKING:
    from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer as DeepSpeedOptimizer

__getattr__, __dir__ = lazy_names(__name__, {".base_optimizer": "DeepSpeedOptimizer"})
