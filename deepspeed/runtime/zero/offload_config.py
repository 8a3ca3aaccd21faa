"""The offload_optimizer and offload_param sections."""

import enum
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator

from deepspeed.runtime.config_utils import Count, Fraction, Section, Size, hint, idle, lower, refused, works


class OffloadDeviceEnum(str, enum.Enum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


class OffloadStateTypeEnum(str, enum.Enum):
    """The kinds of state that `offload_states` can move."""

    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"


class _Offload(Section):
    device: Annotated[OffloadDeviceEnum, BeforeValidator(lambda value: lower(value) or "none")] = refused(
        "none", 'Offload to NVMe; "cpu" and "none" work.', on=lambda device: device == "nvme"
    )
    pin_memory: bool = works(True, "Page-lock the host memory, for faster copies to and from a GPU.")
    nvme_path: Path | None = idle(None)


class DeepSpeedZeroOffloadParamConfig(_Offload):
    buffer_count: Count = hint(5)
    buffer_size: Size = hint(100_000_000)
    max_in_cpu: Size = hint(1_000_000_000)


class DeepSpeedZeroOffloadOptimizerConfig(_Offload):
    buffer_count: Count = hint(4)
    pipeline_read: bool = hint(False)
    pipeline_write: bool = hint(False)
    fast_init: bool = hint(False)
    ratio: Fraction = hint(1.0, "All of the optimizer's state is offloaded.")
    super_offload: bool = hint(False)
    cpuadam_cores_perc: Fraction = hint(0.8)
