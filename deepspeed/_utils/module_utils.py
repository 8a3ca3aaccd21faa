"""Reads and replaces a part of a model by its dotted name, or shows an object with some attributes changed."""

import operator
from typing import Any


def recursive_getattr(model: Any, module_name: str) -> Any:
    """The attribute at a dotted path.

    Args:
        model: The object at which the path starts.
        module_name: The path, such as "layers.0.mlp".
    """
    return operator.attrgetter(module_name)(model)


def recursive_setattr(model: Any, module_name: str, module: Any) -> None:
    """Replace the attribute at a dotted path.

    Args:
        model: The object at which the path starts.
        module_name: The path, such as "layers.0.mlp".
        module: The new value.
    """
    parent, _, name = module_name.rpartition(".")
    setattr(recursive_getattr(model, parent) if parent else model, name, module)


class Overlay:
    """A proxy that reads like the object `behind`, except for the attributes in `changes`."""

    def __init__(self, behind: Any, **changes: Any) -> None:
        vars(self).update(changes, _behind=behind)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_behind"), name)
