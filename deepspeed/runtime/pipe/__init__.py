"""Upstream's import paths. Most of the code behind them is in `deepspeed._parallel.pipeline`."""

from typing import TYPE_CHECKING

from deepspeed._lazy import lazy_names

if TYPE_CHECKING:
    from deepspeed.runtime.pipe.module import LayerSpec as LayerSpec
    from deepspeed.runtime.pipe.module import PipelineModule as PipelineModule
    from deepspeed.runtime.pipe.module import TiedLayerSpec as TiedLayerSpec
    from deepspeed.runtime.pipe.topology import ProcessTopology as ProcessTopology

__getattr__, __dir__ = lazy_names(
    __name__, {".module": "LayerSpec PipelineModule TiedLayerSpec", ".topology": "ProcessTopology"}
)
