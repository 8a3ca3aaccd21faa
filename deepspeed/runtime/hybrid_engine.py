"""An engine that alternates training with generation."""

from .engine import DeepSpeedEngine


class DeepSpeedHybridEngine(DeepSpeedEngine):
    """Made by `deepspeed.initialize` when `hybrid_engine.enabled` is set."""
