"""The one change that the core makes to transformers.

After `from_pretrained` has loaded a sharded model, it runs the model's initialisers once more, outside `zero.Init`.
They write to no weight that was loaded, but many first compute values from its shape, which for a placeholder is (0,).
"""

import sys

from .dispatch import true_shapes


def install() -> None:
    """Let those initialisers see true shapes. It does nothing if the program has not imported transformers' models."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    original = getattr(base, "initialize_weights", None)
    if base and original and not hasattr(original, "ds_patched"):
        base.initialize_weights = true_shapes()(original)
        base.initialize_weights.ds_patched = True
