"""The sections of the monitors and profilers."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from .base import Amount, Count, EverydaySection, Integer, Names, Section, works


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_Path = Annotated[str | None, BeforeValidator(_path)]
_Folder = Annotated[str, BeforeValidator(lambda value: _path(value) or "")]


class _FileMonitor(EverydaySection):
    enabled: bool = works(False, "Write events to files in `output_path/job_name`; see [monitoring](monitoring.md).")
    output_path: _Folder = works("", "The folder of all jobs; by default the working directory.")
    job_name: _Folder = works("DeepSpeedJobName", "This job's folder within it.")


class TensorBoardConfig(_FileMonitor):
    """The config's `tensorboard` section."""


class CSVConfig(_FileMonitor):
    """The config's `csv_monitor` section."""


class WandbConfig(EverydaySection):
    """The config's `wandb` section."""

    enabled: bool = works(False, "Send events to Weights & Biases.")
    group: str | None = works(None, "The run's group.")
    team: str | None = works(None, "The run's entity.")
    project: str | None = works("deepspeed", "The run's project.")


class CometConfig(EverydaySection):
    """The config's `comet` section."""

    enabled: bool = works(False, "Send events to Comet.")
    samples_log_interval: Count = works(100, "The fewest samples between two values of one name.")
    project: str | None = works(None, "The experiment's project.")
    workspace: str | None = works(None, "The project's workspace.")
    api_key: Annotated[str | None, Field(repr=False)] = works(None, "Prefer `COMET_API_KEY`: configs get copied.")
    experiment_name: str | None = works(None, "The experiment's name.")
    experiment_key: str | None = works(None, "The experiment to continue, or the key of a new one.")
    online: bool | None = works(None, "`false` writes an archive to upload later.")
    mode: Literal["get", "create", "get_or_create"] | None = works(None, "Whether the experiment is an existing one.")


class DeepSpeedMonitorConfig(Section):
    """Four top-level sections, as `MonitorMaster` takes them."""

    tensorboard: TensorBoardConfig = works(TensorBoardConfig, "")
    wandb: WandbConfig = works(WandbConfig, "")
    csv_monitor: CSVConfig = works(CSVConfig, "")
    comet: CometConfig = works(CometConfig, "")

    @classmethod
    def of(cls, config: Section) -> "DeepSpeedMonitorConfig":
        """The monitors' sections of a whole config. They are shared, and not copied.

        Args:
            config: A `DeepSpeedConfig`.
        """
        return cls.model_construct(**{name: getattr(config, name) for name in cls.model_fields})

    @property
    def enabled(self) -> bool:
        """Whether any monitor is on."""
        return any(section.enabled for _, section in self)


class FlopsProfilerConfig(EverydaySection):
    enabled: bool = works(False, "Print the operations and times of one update; see [monitoring](monitoring.md).")
    recompute_fwd_factor: Amount = works(0.0, "The share of forward that backward repeats.")
    profile_step: Count = works(1, "Updates of this run that go before the profiled one.")
    module_depth: Integer = works(-1, "The depth down to which the costliest classes are listed; -1 means all.")
    top_modules: Count = works(1, "Classes listed at each depth.")
    detailed: bool = works(True, "List every module too.")
    output_file: _Path = works(None, "Write the profile here, and do not print it.")


class CommsLoggerConfig(EverydaySection):
    enabled: bool = works(False, "Count and time collectives, for `deepspeed.comm.log_summary()`.")
    prof_all: bool = works(True, "Log every operation.")
    prof_ops: Names = works(list, "The operations to log when `prof_all` is false.")
    verbose: bool = works(False, "Print a line for each call.")
    debug: bool = works(False, "Count each calling function apart.")


def get_monitor_config(param_dict: Mapping[str, Any]) -> DeepSpeedMonitorConfig:
    """Check the monitors' sections of a config, and return them.

    Args:
        param_dict: A whole config, as a dict. Its other keys are ignored.
    """
    return DeepSpeedMonitorConfig(**{name: param_dict.get(name, {}) for name in DeepSpeedMonitorConfig.model_fields})
