"""Stages 1 and 2 are the shared core as it stands (model.py): weights are resident, and updates are sharded.

Stage 1 leaves gradients on the parameters until the last backward of a window; stage 2 reduces them in every backward.
"""

from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer

from .estimates import (  # noqa: F401  (clients import them from here)
    estimate_zero2_model_states_mem_needs,
    estimate_zero2_model_states_mem_needs_all_cold,
    estimate_zero2_model_states_mem_needs_all_live,
)


class DeepSpeedZeroOptimizer(DeepSpeedOptimizer):
    @property
    def partition_gradients(self) -> bool:
        return self._updater.model.stage == 2
