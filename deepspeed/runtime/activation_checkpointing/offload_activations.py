"""Upstream's path for `deepspeed._activations.transformers_offload`."""

from deepspeed._activations.transformers_offload import (
    CheckpointActivationOffloadStats,
    CheckpointHiddenStatesOffload,
    get_checkpoint_hidden_states_offloading_ctx_manager,
    patch_gradient_checkpointing_layer_marker,
)

__all__ = [
    "CheckpointActivationOffloadStats",
    "CheckpointHiddenStatesOffload",
    "get_checkpoint_hidden_states_offloading_ctx_manager",
    "patch_gradient_checkpointing_layer_marker",
]
