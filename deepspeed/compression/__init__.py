"""Compression is gone from upstream too, but clients still import two helpers from here."""

from deepspeed._lazy import lazy_names

__getattr__, __dir__ = lazy_names(__name__, {})
