import os

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import transformers
from inference.kit import CONFIGS

# Loaded once here, and not again in each rank.

_ = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None) for config in CONFIGS.values()]
_ = transformers.T5ForConditionalGeneration, transformers.pipeline
