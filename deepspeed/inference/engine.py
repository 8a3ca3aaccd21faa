"""Upstream's path for `deepspeed._inference.engine`."""

from deepspeed._inference.engine import InferenceEngine
from deepspeed._paths import alias

__all__ = ["InferenceEngine"]

alias(__name__, "deepspeed._inference.engine")
