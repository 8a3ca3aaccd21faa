"""Upstream's path for `deepspeed._parallel.pipeline.module`."""

from deepspeed._parallel.pipeline.module import PipelineError, PipelineModule
from deepspeed._parallel.pipeline.specs import LayerSpec, TiedLayerSpec
from deepspeed._paths import alias

__all__ = ["LayerSpec", "PipelineError", "PipelineModule", "TiedLayerSpec"]

alias(__name__, "deepspeed._parallel.pipeline.module")
