"""Pipeline parallelism. docs/pipeline.md describes it."""

from deepspeed._lazy import lazy_names

__getattr__, __dir__ = lazy_names(
    __name__, {".module": "LayerSpec PipelineModule TiedLayerSpec", ".topology": "ProcessTopology"}
)
