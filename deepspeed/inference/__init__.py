"""Generation with a model that does not train, or that trains in between."""

from deepspeed._lazy import lazy_names

__getattr__, __dir__ = lazy_names(__name__, {})
