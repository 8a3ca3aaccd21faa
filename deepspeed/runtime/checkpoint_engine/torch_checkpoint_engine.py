"""Upstream's path for names of `deepspeed._engine.checkpoint_engine`."""

from deepspeed._engine.checkpoint_engine import TorchCheckpointEngine

__all__ = ["TorchCheckpointEngine"]
