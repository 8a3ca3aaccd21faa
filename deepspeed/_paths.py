"""Ties the paths that programs and pickles name to the private modules that hold the code."""

import importlib
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

from . import _absent
from ._lazy import lazy_names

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
# Python looks for `from package import module` under the package's own name, which for an aliased one is its home's.
_PACKAGE_AT: dict[str, str] = {}


def alias(path: str, home: str) -> None:
    """Make the module that is being imported as `path` the very module `home`.

    A re-export would not do where a client replaces a name under `path`, because our code reads that name in `home`.
    """
    module = importlib.import_module(home)
    if hasattr(sys.modules[path], "__path__"):  # Python imports `path.x` only if `path` is a package.
        module.__path__ = sys.modules[path].__path__
        _PACKAGE_AT[home] = path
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
    """Answers for the modules of `MOVED` and of absent features. It comes last, so a real file always wins."""

    def find_spec(self, path: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if not path.startswith("deepspeed."):
            return None
        is_package = f"{path.removeprefix('deepspeed.')}." in MOVED or _absent.always_imports(path)
        if is_package or _home_of(path):
            return importlib.machinery.ModuleSpec(path, self, is_package=is_package)  # type: ignore[arg-type]
        # `importlib.util.find_spec` is a probe, and must get None. Finders are told nothing of who asks, but the
        # caller's caller shows it. The error has no `name`, or `from package import module` would replace its text.
        is_import = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
        package, name = path.rsplit(".", 1)
        if is_import and (reason := _absent.why_absent(f"{_PACKAGE_AT.get(package, package)}.{name}")):
            raise ModuleNotFoundError(reason)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        """An ordinary module will do."""

    def exec_module(self, module: types.ModuleType) -> None:
        path = module.__name__
        if home := _home_of(path):
            alias(path, home)
        elif _absent.always_imports(path):
            load, listing = lazy_names(path, {})
            vars(module).update(_absent.stand_ins(path), __getattr__=load, __dir__=listing)


def install() -> None:
    sys.meta_path.append(_Finder())
