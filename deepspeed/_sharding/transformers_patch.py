"""The one change that the core makes to transformers.

After `from_pretrained` has loaded a sharded model, it runs the model's initialisers once more, outside `zero.Init`.
They write to no weight that was loaded, but many first compute values from its shape, which for a placeholder is (0,).
So do some of the conversions of a file's weights, which choose by that shape whether to transpose or where to split.
"""

import sys

from .dispatch import true_shapes

_READERS_OF_SHAPES = (
    ("transformers.modeling_utils", "PreTrainedModel", "initialize_weights"),
    ("transformers.core_model_loading", "WeightConverter", "convert"),
)


def install() -> None:
    """Let both see true shapes. It does nothing if the program has not imported transformers' models."""
    for module, owner, name in _READERS_OF_SHAPES:
        kind = getattr(sys.modules.get(module), owner, None)
        original = getattr(kind, name, None)
        if original and not hasattr(original, "ds_patched"):
            patched = true_shapes()(original)
            patched.ds_patched = True
            setattr(kind, name, patched)
