"""Upstream's paths for Muon, which is in ops/muon.py."""

from deepspeed._lazy import lazy_names

__getattr__, __dir__ = lazy_names(__name__, {})
