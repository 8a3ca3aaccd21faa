"""Upstream's path for `deepspeed._parallel.pipeline.topology`."""

from deepspeed._parallel.pipeline.topology import (
    PipeDataParallelTopology,
    PipelineParallelGrid,
    PipeModelDataParallelTopology,
    ProcessTopology,
)
from deepspeed._paths import alias

__all__ = ["PipeDataParallelTopology", "PipeModelDataParallelTopology", "PipelineParallelGrid", "ProcessTopology"]

alias(__name__, "deepspeed._parallel.pipeline.topology")
