"""Saving, loading and converting checkpoints. docs/checkpoint-format.md describes the files."""

from typing import TYPE_CHECKING

from deepspeed._lazy import lazy_names
from deepspeed.checkpoint.constants import *  # noqa: F403

if TYPE_CHECKING:
    from deepspeed.checkpoint.background import wait_for_saves as wait_for_saves
    from deepspeed.checkpoint.errors import CheckpointError as CheckpointError
    from deepspeed.checkpoint.utils import get_layer_ckpt_name_for_rank as get_layer_ckpt_name_for_rank
    from deepspeed.checkpoint.utils import get_model_ckpt_name_for_rank as get_model_ckpt_name_for_rank
    from deepspeed.checkpoint.utils import get_zero_ckpt_name_for_rank as get_zero_ckpt_name_for_rank

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        ".utils": "get_layer_ckpt_name_for_rank get_model_ckpt_name_for_rank get_zero_ckpt_name_for_rank",
        ".background": "wait_for_saves",
        ".errors": "CheckpointError",
    },
)
