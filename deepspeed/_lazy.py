"""Packages name their contents here and load them on first use, so that `import deepspeed` is quick.

Editors and type checkers cannot see such names, so each package also imports them under `if TYPE_CHECKING:`, in the
form `name as name` that marks a re-export. tests/test_lazy_names.py keeps the two lists equal.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from ._absent import why_absent


def lazy_names(package: str, sources: dict[str, str]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. `sources` maps a module to the names in it; submodules load too."""
    homes = {name: module for module, names in sources.items() for name in names.split()}

    def names() -> list[str]:
        return sorted({*vars(sys.modules[package]), *homes})

    def load(name: str) -> Any:
        if name == "__all__":  # `from package import *` would otherwise find only the names that are loaded.
            return [each for each in names() if not each.startswith("_")]
        if name in homes:
            value = getattr(importlib.import_module(homes[name], package), name)
        elif name.isidentifier() and not name.startswith("__") and importlib.util.find_spec(f"{package}.{name}"):
            value = importlib.import_module(f"{package}.{name}")
        else:
            raise AttributeError(why_absent(f"{package}.{name}") or f"module {package!r} has no attribute {name!r}")
        setattr(sys.modules[package], name, value)
        return value

    return load, names
