"""Upstream's import paths. Most of the code behind them is in `deepspeed._parallel.tensor`."""

from typing import TYPE_CHECKING

from deepspeed._lazy import lazy_names

if TYPE_CHECKING:
    from deepspeed._parallel.tensor.autotp import tp_model_init as tp_model_init

__getattr__, __dir__ = lazy_names(__name__, {"deepspeed._parallel.tensor.autotp": "tp_model_init"})
