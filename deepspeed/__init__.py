"""An independent, drop-in implementation of DeepSpeed. Nothing heavy loads until it is used."""

from . import _absent
from ._lazy import lazy_names
from ._version import __version__

version = __version__
__version_major__, __version_minor__, __version_patch__ = map(int, __version__.partition("+")[0].split("."))
__git_hash__ = __git_branch__ = "unknown"

_absent.install()

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        ".accelerator": "get_accelerator",
        ".comm": "init_distributed",
        ".constants": "TORCH_DISTRIBUTED_DEFAULT_PORT",
        ".inference.config": "DeepSpeedInferenceConfig default_inference_config",
        ".inference.engine": "InferenceEngine init_inference",
        ".runtime.arguments": "add_config_arguments",
        ".runtime.config": "DeepSpeedConfig DeepSpeedConfigError",
        ".runtime.dataloader": "DeepSpeedDataLoader",
        ".runtime.engine": "DeepSpeedEngine",
        ".runtime.base_optimizer": "DeepSpeedOptimizer",
        ".runtime.hybrid_engine": "DeepSpeedHybridEngine",
        ".runtime.initialize": "initialize",
        ".runtime.pipe": "PipelineModule",
        ".runtime.pipe.dualpipev": "DualPipeVEngine DualPipeVModule",
        ".runtime.pipe.engine": "PipelineEngine",
        ".runtime.tensor_parallel": "tp_model_init",
        ".utils.init_on_device": "OnDevice",
        ".utils.logging": "logger log_dist",
    },
)
