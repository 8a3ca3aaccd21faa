"""Monitors write events, which are (name, value, step), to files or to a tracking service."""

from deepspeed._lazy import lazy_names

__getattr__, __dir__ = lazy_names(__name__, {})
