"""Saving, loading and converting checkpoints. docs/checkpoint-format.md describes the files."""

from deepspeed.checkpoint import utils
from deepspeed.checkpoint.errors import CheckpointError

__all__ = ["CheckpointError", "utils"]
