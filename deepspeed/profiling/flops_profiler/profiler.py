"""Upstream's path for `deepspeed._profiling.profiler`."""

from deepspeed._paths import alias
from deepspeed._profiling.profiler import FlopsProfiler, get_model_profile
from deepspeed._profiling.units import (
    duration_to_string,
    flops_to_string,
    macs_to_string,
    number_to_string,
    params_to_string,
)

__all__ = [
    "FlopsProfiler",
    "duration_to_string",
    "flops_to_string",
    "get_model_profile",
    "macs_to_string",
    "number_to_string",
    "params_to_string",
]

alias(__name__, "deepspeed._profiling.profiler")
