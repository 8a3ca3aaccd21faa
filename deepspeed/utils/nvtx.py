"""Upstream's path for `deepspeed._utils.nvtx`."""

from deepspeed._paths import alias
from deepspeed._utils.nvtx import instrument_w_nvtx

__all__ = ["instrument_w_nvtx"]

alias(__name__, "deepspeed._utils.nvtx")
