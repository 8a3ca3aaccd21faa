"""The offload_optimizer and offload_param sections."""

import enum
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, model_validator

from deepspeed._paths import pickled_as

from .base import Count, Fraction, Section, Size, hint, lower, speedup, works


@pickled_as("deepspeed.runtime.zero.offload_config")
class OffloadDeviceEnum(str, enum.Enum):
    """The values of `device` in the two offload sections."""

    none = "none"
    cpu = "cpu"
    nvme = "nvme"


@pickled_as("deepspeed.runtime.zero.offload_config")
class OffloadStateTypeEnum(str, enum.Enum):
    """The kinds of state that `offload_states` can move."""

    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"


class _Offload(Section):
    device: Annotated[OffloadDeviceEnum, BeforeValidator(lambda value: lower(value) or "none")] = works(
        "none", '"cpu" for host memory, "nvme" for a swap file, or "none".'
    )
    pin_memory: bool = works(True, "Page-lock the host memory, for faster copies to and from a GPU.")
    nvme_path: Path | None = works(None, 'The folder for the swap file, with device "nvme". It is made if need be.')

    @model_validator(mode="after")
    def _needs_a_folder(self) -> "_Offload":
        if self.device == "nvme" and self.nvme_path in (None, Path("none")):  # Accelerate's word for no path.
            raise ValueError('device "nvme" needs nvme_path, a folder on a local disk')
        return self


@pickled_as("deepspeed.runtime.zero.offload_config")
class DeepSpeedZeroOffloadParamConfig(_Offload):
    """The config's `zero_optimization.offload_param` section."""

    buffer_count: Count = works(5, "Most blocks that are read ahead from NVMe; `prefetch_bucket_size` bounds them too.")
    buffer_size: Size = hint(100_000_000, "Staging buffers take the size of what they hold.")
    max_in_cpu: Size = hint(1_000_000_000, "With NVMe, only persistent parameters stay in memory.")


@pickled_as("deepspeed.runtime.zero.offload_config")
class DeepSpeedZeroOffloadOptimizerConfig(_Offload):
    """The config's `zero_optimization.offload_optimizer` section."""

    buffer_count: Count = works(4, "Sub-groups of state from NVMe that are in memory at a time, kept within 3 to 6.")
    ratio: Fraction = works(1.0, "The share of the optimizer that is offloaded; the rest stays on the device.")
    pipeline_read: bool = hint(False, "Reads always run ahead.")
    pipeline_write: bool = hint(False, "Writes always run behind.")
    fast_init: bool = hint(False)
    super_offload: bool = speedup(False, "SuperOffload.")
    cpuadam_cores_perc: Fraction = hint(0.8)
