"""`deepspeed.zero` is `deepspeed.runtime.zero`."""

import sys
from typing import TYPE_CHECKING

from deepspeed.runtime import zero

# Editors and type checkers do not follow the last line, so they are told the names here.
if TYPE_CHECKING:
    from deepspeed.checkpoint.pretrained import load_pretrained as load_pretrained
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload as DeepSpeedZeRoOffload
    from deepspeed.runtime.zero.partition_parameters import GatheredParameters as GatheredParameters
    from deepspeed.runtime.zero.partition_parameters import Init as Init
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus as ZeroParamStatus
    from deepspeed.runtime.zero.partition_parameters import ZeroParamType as ZeroParamType
    from deepspeed.runtime.zero.partition_parameters import gather_rows as gather_rows
    from deepspeed.runtime.zero.partition_parameters import register_external_parameter as register_external_parameter
    from deepspeed.runtime.zero.partition_parameters import unwrap_model_for_generation as unwrap_model_for_generation
    from deepspeed.runtime.zero.tiling import TiledLinear as TiledLinear
    from deepspeed.runtime.zero.tiling import TiledLinearReturnBias as TiledLinearReturnBias

sys.modules[__name__] = zero
