"""An independent, drop-in implementation of DeepSpeed. Nothing heavy loads until it is used."""

from . import _absent, _paths
from ._lazy import lazy_names
from ._version import __version__

version = __version__
__version_major__, __version_minor__, __version_patch__ = map(int, __version__.partition("+")[0].split("."))
__git_hash__ = __git_branch__ = "unknown"

_absent.install()
_paths.install()

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        ".accelerator": "get_accelerator",
        "._comm.collectives": "init_distributed",
        ".constants": "TORCH_DISTRIBUTED_DEFAULT_PORT",
        "._config.inference": "DeepSpeedInferenceConfig default_inference_config",
        "._inference.engine": "InferenceEngine init_inference",
        "._engine.arguments": "add_config_arguments",
        "._config.training": "DeepSpeedConfig DeepSpeedConfigError",
        "._engine.dataloader": "DeepSpeedDataLoader",
        "._engine.engine": "DeepSpeedEngine",
        "._engine.optimizer_wrappers": "DeepSpeedOptimizer",
        "._engine.hybrid_engine": "DeepSpeedHybridEngine",
        "._engine.initialize": "initialize",
        "._parallel.pipeline.module": "PipelineModule",
        ".runtime.pipe.dualpipev": "DualPipeVEngine DualPipeVModule",
        "._engine.pipeline_engine": "PipelineEngine",
        "._parallel.tensor.autotp": "tp_model_init",
        "._utils.init_on_device": "OnDevice",
        "._utils.logging": "logger log_dist",
    },
)
