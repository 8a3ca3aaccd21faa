"""Upstream's path for `deepspeed._engine.pipeline_engine`."""

from deepspeed._engine.pipeline_engine import PipelineEngine
from deepspeed._paths import alias

__all__ = ["PipelineEngine"]

alias(__name__, "deepspeed._engine.pipeline_engine")
