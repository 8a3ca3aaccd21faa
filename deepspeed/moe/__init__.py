"""Mixture-of-experts layers. docs/experts.md describes them."""

from deepspeed._lazy import lazy_names

__getattr__, __dir__ = lazy_names(__name__, {})
