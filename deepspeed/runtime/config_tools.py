"""The sections of the monitors and profilers."""

from typing import Annotated, Any

from pydantic import Field

from deepspeed.runtime.config_utils import Amount, Count, Integer, Names, Section, idle, refused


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
