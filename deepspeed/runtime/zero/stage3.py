"""Stage 3, which shards the weights as well as the gradients and the optimizer's state.

The optimizer class is in `deepspeed/_engine/optimizer_wrappers.py`. The code that all stages share is in
`deepspeed/_sharding`.
"""

from deepspeed._engine.optimizer_wrappers import DeepSpeedZeRoOffload, DeepSpeedZeroOptimizer_Stage3
from deepspeed._planning.estimates import (
    estimate_zero3_model_states_mem_needs,
    estimate_zero3_model_states_mem_needs_all_cold,
    estimate_zero3_model_states_mem_needs_all_live,
)
from deepspeed._sharding import unwrap_model_for_generation

__all__ = [
    "DeepSpeedZeRoOffload",
    "DeepSpeedZeroOptimizer_Stage3",
    "estimate_zero3_model_states_mem_needs",
    "estimate_zero3_model_states_mem_needs_all_cold",
    "estimate_zero3_model_states_mem_needs_all_live",
    "unwrap_model_for_generation",
]
