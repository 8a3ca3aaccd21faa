"""Reads and replaces a part of a model by its dotted name."""

import operator
from typing import Any


def recursive_getattr(model: Any, module_name: str) -> Any:
    return operator.attrgetter(module_name)(model)


def recursive_setattr(model: Any, module_name: str, module: Any) -> None:
    parent, _, name = module_name.rpartition(".")
    setattr(recursive_getattr(model, parent) if parent else model, name, module)
