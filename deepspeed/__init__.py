"""An independent, drop-in implementation of DeepSpeed. Nothing heavy loads until it is used."""

from typing import TYPE_CHECKING

from . import _paths
from ._lazy import lazy_names
from ._version import __version__

version = __version__
__version_major__, __version_minor__, __version_patch__ = map(int, __version__.partition("+")[0].split("."))
__git_hash__ = __git_branch__ = git_hash = git_branch = "unknown"

_paths.install()

# Editors and type checkers read these imports. A running program loads the same names from the table below.
if TYPE_CHECKING:
    from deepspeed import accelerator as accelerator
    from deepspeed import checkpoint as checkpoint
    from deepspeed import checkpointing as checkpointing
    from deepspeed import comm as comm
    from deepspeed import inference as inference
    from deepspeed import moe as moe
    from deepspeed import monitor as monitor
    from deepspeed import ops as ops
    from deepspeed import pipe as pipe
    from deepspeed import profiling as profiling
    from deepspeed import runtime as runtime
    from deepspeed import sequence as sequence
    from deepspeed import utils as utils
    from deepspeed import zero as zero
    from deepspeed._comm.collectives import init_distributed as init_distributed
    from deepspeed._config.inference import DeepSpeedInferenceConfig as DeepSpeedInferenceConfig
    from deepspeed._config.inference import default_inference_config as default_inference_config
    from deepspeed._config.training import MUON_OPTIMIZER as MUON_OPTIMIZER
    from deepspeed._config.training import DeepSpeedConfig as DeepSpeedConfig
    from deepspeed._config.training import DeepSpeedConfigError as DeepSpeedConfigError
    from deepspeed._engine.arguments import add_config_arguments as add_config_arguments
    from deepspeed._engine.dataloader import DeepSpeedDataLoader as DeepSpeedDataLoader
    from deepspeed._engine.engine import DeepSpeedEngine as DeepSpeedEngine
    from deepspeed._engine.hybrid_engine import DeepSpeedHybridEngine as DeepSpeedHybridEngine
    from deepspeed._engine.initialize import initialize as initialize
    from deepspeed._engine.optimizer_wrappers import DeepSpeedOptimizer as DeepSpeedOptimizer
    from deepspeed._engine.pipeline_engine import PipelineEngine as PipelineEngine
    from deepspeed._inference.engine import InferenceEngine as InferenceEngine
    from deepspeed._inference.engine import init_inference as init_inference
    from deepspeed._parallel.pipeline.module import PipelineModule as PipelineModule
    from deepspeed._parallel.tensor.autotp import tp_model_init as tp_model_init
    from deepspeed._utils.init_on_device import OnDevice as OnDevice
    from deepspeed._utils.logging import log_dist as log_dist
    from deepspeed._utils.logging import logger as logger
    from deepspeed.accelerator import get_accelerator as get_accelerator
    from deepspeed.constants import TORCH_DISTRIBUTED_DEFAULT_PORT as TORCH_DISTRIBUTED_DEFAULT_PORT

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        ".accelerator": "get_accelerator",
        "._comm.collectives": "init_distributed",
        ".constants": "TORCH_DISTRIBUTED_DEFAULT_PORT",
        "._config.inference": "DeepSpeedInferenceConfig default_inference_config",
        "._inference.engine": "InferenceEngine init_inference",
        "._engine.arguments": "add_config_arguments",
        "._config.training": "DeepSpeedConfig DeepSpeedConfigError MUON_OPTIMIZER",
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
