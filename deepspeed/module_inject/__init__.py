"""Upstream's home of the tensor-parallel layers."""

from deepspeed._lazy import lazy_names

__getattr__, __dir__ = lazy_names(__name__, {})
