"""Saving, loading and converting checkpoints. docs/checkpoint-format.md describes the files."""

from typing import TYPE_CHECKING

from deepspeed._lazy import lazy_names

if TYPE_CHECKING:
    from deepspeed.checkpoint.background import wait_for_saves as wait_for_saves
    from deepspeed.checkpoint.errors import CheckpointError as CheckpointError

__getattr__, __dir__ = lazy_names(__name__, {".background": "wait_for_saves", ".errors": "CheckpointError"})

# The keys with which Megatron-DeepSpeed describes its tensor splits, inside `client_state`.
UNIVERSAL_CHECKPOINT_INFO = "universal_checkpoint_info"
UNIVERSAL_CHECKPOINT_VERSION_KEY = "universal_checkpoint_version"
UNIVERSAL_CHECKPOINT_VERSION_VALUE = 0.4
ORIGINAL_VOCAB_SIZE = "original_vocab_size"
PADDED_VOCAB_SIZE = "padded_vocab_size"
PARAMETER_WITH_2_SUB_PARAMS_CAT_DIM_0 = "parameter_with_2_sub_params_cat_dim_0"
PARAMETER_WITH_ROW_PARALLELISM_PATTERNS = "parameter_with_row_parallelism_patterns"
PIPELINE_REPLICATED_PARAMETER_PATTERNS = "pipeline_replicated_parameter_patterns"
TP_REPLICATED_PARAMETER_PATTERNS = "tp_replicated_parameter_patterns"
VOCABULARY_PARAMETER_PATTERNS = "vocabulary_parameter_patterns"
