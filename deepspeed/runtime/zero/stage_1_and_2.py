"""Stages 1 and 2, in which every rank keeps all the weights and updates its own shard of them.

Stage 1 leaves gradients on the parameters until the last backward before an update; stage 2 reduces them in every
backward. The optimizer class is in `deepspeed/_engine/optimizer_wrappers.py`. The code that all stages share is in
`deepspeed/_sharding`.
"""

from deepspeed._engine.optimizer_wrappers import DeepSpeedZeroOptimizer
from deepspeed._planning.estimates import (
    estimate_zero2_model_states_mem_needs,
    estimate_zero2_model_states_mem_needs_all_cold,
    estimate_zero2_model_states_mem_needs_all_live,
)

__all__ = [
    "DeepSpeedZeroOptimizer",
    "estimate_zero2_model_states_mem_needs",
    "estimate_zero2_model_states_mem_needs_all_cold",
    "estimate_zero2_model_states_mem_needs_all_live",
]
