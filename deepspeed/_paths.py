"""Ties the paths that programs and pickles name to the private modules that hold the code."""

import importlib
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

# Modules that have no file, but that a saved pickle or an installed command may name, with the module that answers for
# each. An entry that ends in a dot stands for every module of a package.
MOVED = {
    "comm.": "_comm.",
    "moe.gating": "_parallel.expert.gating",
    "monitor.base": "_monitor.base",
    "planning.": "_planning.",
    "runtime.activation_checkpointing.": "_activations.",
    "runtime.config_absent": "_config.absent",
    "runtime.config_hybrid": "_config.hybrid",
    "runtime.config_sections": "_config.sections",
    "runtime.config_tools": "_config.tools",
    "runtime.pipe.": "_parallel.pipeline.",
    "runtime.pipe.config": "_config.pipeline",
    "runtime.sequence_parallel.": "_parallel.sequence.",
    "runtime.tensor_parallel.": "_parallel.tensor.",
    "runtime.zero.module_hooks": "_sharding.module_hooks",
    "runtime.zero.slot": "_sharding.parameter",
    "utils.slices": "_utils.slices",
}


def alias(path: str, home: str) -> None:
    """Make the module that is being imported as `path` the very module `home`.

    A re-export would not do where a client replaces a name under `path`, because our code reads that name in `home`.
    """
    module = importlib.import_module(home)
    if hasattr(sys.modules[path], "__path__"):  # Python imports `path.x` only if `path` is a package.
        module.__path__ = sys.modules[path].__path__
    sys.modules[path] = module


def pickled_as(path: str) -> Callable[[Class], Class]:
    """Make pickles name a class by upstream's module, so that upstream and every release of ours can load them."""

    def rename(cls: Class) -> Class:
        cls.__module__ = path
        return cls

    return rename


def _home_of(path: str) -> str | None:
    name = path.removeprefix("deepspeed.")
    if name in MOVED:
        return f"deepspeed.{MOVED[name]}"
    package, _, module = name.rpartition(".")
    if f"{package}." in MOVED:
        home = f"deepspeed.{MOVED[package + '.']}{module}"
        if importlib.util.find_spec(home):
            return home
    return None


class _Finder:
    """Imports the modules of `MOVED`. It comes after Python's own finders, so a real file always wins."""

    def find_spec(self, path: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if not path.startswith("deepspeed."):
            return None
        is_package = f"{path.removeprefix('deepspeed.')}." in MOVED
        if not is_package and _home_of(path) is None:
            return None
        return importlib.machinery.ModuleSpec(path, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        """An ordinary module will do."""

    def exec_module(self, module: types.ModuleType) -> None:
        if home := _home_of(module.__name__):
            alias(module.__name__, home)


def install() -> None:
    sys.meta_path.append(_Finder())
