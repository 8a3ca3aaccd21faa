"""Upstream's path for names of `deepspeed._profiling.profiler`."""

from deepspeed._profiling.units import (
    duration_to_string,
    flops_to_string,
    macs_to_string,
    number_to_string,
    params_to_string,
)

from .profiler import FlopsProfiler, get_model_profile

__all__ = [
    "FlopsProfiler",
    "duration_to_string",
    "flops_to_string",
    "get_model_profile",
    "macs_to_string",
    "number_to_string",
    "params_to_string",
]
