"""Sequence parallelism for models that bring their own attention."""

from deepspeed._lazy import lazy_names

__getattr__, __dir__ = lazy_names(__name__, {".layer": "DistributedAttention"})
