"""Upstream's names for features that this package lacks. They can be imported, and using one says what is missing.

Programs import such names at the top of a file, or test for them with `isinstance`, and then never switch the feature
on. The modules are made on demand from the table, by a finder that comes last, so a real file always wins.
"""

import importlib.machinery
import sys
import types
from typing import Any, NoReturn

from ._lazy import lazy_names

# Feature, then module, then names.
ABSENT = {
    "FPDT": {"sequence.fpdt_layer": "FPDT_Attention FPDT_FFN FPDT_InputConstruct FPDT_LogitsLoss"},
    "the DualPipeV schedule": {"runtime.pipe.dualpipev": "DualPipeVEngine DualPipeVModule"},
    "merging Megatron's checkpoints": {"runtime.state_dict_factory": "MegatronSDLoader"},
    "choosing a checkpoint engine": {"runtime.checkpoint_engine": "TorchCheckpointEngine"},
}
_MODULES = {
    f"deepspeed.{module}": (feature, names) for feature, part in ABSENT.items() for module, names in part.items()
}


def refuse(name: str, feature: str) -> NoReturn:
    raise NotImplementedError(
        f"{name} belongs to {feature}, which this implementation of DeepSpeed does not have; see docs/support.md"
    )


class _Refusing(type):
    """A class that can be subclassed and tested for. Calling it, or any of its methods, raises."""

    _absent: tuple[str, str]

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(*cls._absent)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls


class _Finder:
    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith("deepspeed.") or not any(f"{module}.".startswith(f"{name}.") for module in _MODULES):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        """An ordinary module will do."""

    def exec_module(self, module: types.ModuleType) -> None:
        path = module.__name__
        contents = vars(module)
        contents["__getattr__"], contents["__dir__"] = lazy_names(path, {})
        feature, names = _MODULES.get(path, ("", ""))
        for name in names.split():
            contents[name] = _Refusing(name, (), {"__module__": path, "_absent": (name, feature)})


def install() -> None:
    sys.meta_path.append(_Finder())
