"""Sections of features that this package does not have. Clients send them switched off, and then they load."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from deepspeed.runtime.config_spelling import closest
from deepspeed.runtime.config_utils import Amount, Count, Integer, Names, Section, idle, is_auto, lower, refused


def _spelt_right(block: Any) -> Any:
    for key, value in block.items() if isinstance(block, Mapping) else ():
        if key != "enabled" and closest(key, ["enabled"]):
            raise ValueError(f"{key} is not a key; did you mean enabled?")
        _spelt_right(value)
    return block


def _block(value: Any) -> Any:
    if value is not None and not isinstance(value, (Mapping, bool)):
        raise ValueError(f"must be a section, {{...}}, not {value!r:.80}")
    return _spelt_right(value)


# A section of which only the switch matters, so that its other keys are not listed.
Block = Annotated[Any, BeforeValidator(_block)]


def is_enabled(block: Any) -> bool:
    """Whether a block's switch is on; without one of its own, whether any below it is."""
    if not isinstance(block, Mapping):
        return block is True
    if "enabled" in block:
        switch = lower(block["enabled"])
        return bool(switch) and not is_auto(switch) and switch not in ("false", "no", "off", "0")
    return any(is_enabled(inner) for inner in block.values() if isinstance(inner, Mapping))


def above_one(size: int | None) -> bool:
    return size is not None and size > 1


class _FileMonitor(Section):
    enabled: bool = refused(False, "Logging to a monitor.")
    output_path: Any = idle("")
    job_name: str | None = idle("DeepSpeedJobName")


class TensorBoardConfig(_FileMonitor):
    pass


class CSVConfig(_FileMonitor):
    pass


class WandbConfig(Section):
    enabled: bool = refused(False, "Logging to Weights & Biases.")
    group: str | None = idle(None)
    team: str | None = idle(None)
    project: str | None = idle("deepspeed")


class CometConfig(Section):
    enabled: bool = refused(False, "Logging to Comet.")
    samples_log_interval: Count = idle(100)
    project: str | None = idle(None)
    workspace: str | None = idle(None)
    api_key: Annotated[str | None, Field(repr=False)] = idle(None)
    experiment_name: str | None = idle(None)
    experiment_key: str | None = idle(None)
    online: bool | None = idle(None)
    mode: str | None = idle(None)


class FlopsProfilerConfig(Section):
    enabled: bool = refused(False, "The FLOPs profiler.")
    recompute_fwd_factor: Amount = idle(0.0)
    profile_step: Count = idle(1)
    module_depth: Integer = idle(-1)
    top_modules: Count = idle(1)
    detailed: bool = idle(True)
    output_file: str | None = idle(None)


class CommsLoggerConfig(Section):
    enabled: bool = refused(False, "Logging collectives.")
    prof_all: bool = idle(True)
    prof_ops: Names = idle(list)
    verbose: bool = idle(False)
    debug: bool = idle(False)


class HybridEngineConfig(Section):
    enabled: bool = refused(False, "The hybrid engine; `generate` works without it.")
    max_out_tokens: Count = idle(512)
    inference_tp_size: Count = idle(1)
    release_inference_cache: bool = idle(False)
    pin_parameters: bool = idle(True)
    tp_gather_partition_size: Count = idle(8)
    enable_graph_capture: bool = idle(False, "", "enable_cuda_graph")


class PipelineConfig(Section):
    stages: Count | None = refused(None, "Pipeline parallelism, with more than 1 stage.", on=above_one)
    partition: str = idle("best")
    seed_layers: bool = idle(False)
    activation_checkpoint_interval: Count = idle(0)
    pipe_partitioned: bool = idle(True)
    grad_partitioned: bool = idle(True)
    use_reentrant: bool | None = idle(None)
