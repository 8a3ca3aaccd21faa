"""The two changes that the core makes to transformers, both to how `from_pretrained` loads a sharded model.

After the load it runs the model's initialisers once more, outside `zero.Init`. They write to no weight that was loaded,
but many first compute values from its shape, which for a placeholder is (0,). So do some of the conversions of a file's
weights, which choose by that shape whether to transpose or where to split.

It also renames a file's weights, by patterns that are meant for the names in published files. Some of those match the
model's own names too, which are the ones that `save_16bit_model` writes. Only the loader for plain models notices when
a name has been spoiled in that way. The one for sharded models drops the weight, and draws it at random.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from .dispatch import true_shapes


def install() -> None:
    """It does nothing if the program has not imported transformers' models."""
    models = sys.modules.get("transformers.modeling_utils")
    loading = sys.modules.get("transformers.core_model_loading")
    _wrap(getattr(models, "PreTrainedModel", None), "initialize_weights", true_shapes())
    _wrap(getattr(loading, "WeightConverter", None), "convert", true_shapes())
    _wrap(loading, "rename_source_key", _keeping_own_names)


def _wrap(owner: Any, name: str, decorator: Callable[[Any], Any]) -> None:
    original = getattr(owner, name, None)
    if original and not hasattr(original, "ds_patched"):
        patched = decorator(original)
        patched.ds_patched = True
        setattr(owner, name, patched)


def _keeping_own_names(rename: Callable[..., Any]) -> Callable[..., Any]:
    """A weight keeps its name, and is not converted, if the model has that name and lacks the new one."""

    @functools.wraps(rename)
    def patched(source_key: str, *args: Any, **kwargs: Any) -> Any:
        result = rename(source_key, *args, **kwargs)
        own_names = kwargs.get("meta_state_dict") or ()
        if source_key in own_names and result[0] not in own_names:
            return source_key, None
        return result

    return patched
