"""`init_inference`: a model that does not train, cast, placed and split among ranks."""

from deepspeed._lazy import lazy_names

__getattr__, __dir__ = lazy_names(__name__, {".engine": "InferenceEngine"})
