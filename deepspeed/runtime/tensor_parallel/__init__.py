"""AutoTP: splits a model's layers among the ranks of a group. docs/parallelism.md is the manual."""

from deepspeed._lazy import lazy_names

__getattr__, __dir__ = lazy_names(__name__, {".autotp": "tp_model_init"})
