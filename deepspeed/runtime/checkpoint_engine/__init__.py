"""Upstream's path for names of `deepspeed._engine.checkpoint_engine`."""

from deepspeed._engine.checkpoint_engine import CheckpointCommitInfo, TorchCheckpointEngine
from deepspeed._lazy import lazy_names

__getattr__, __dir__ = lazy_names(__name__, {})
__all__ = ["CheckpointCommitInfo", "TorchCheckpointEngine"]
