"""Pickles objects of upstream's classes, which this package does not have."""

import pickle
import types
from pathlib import Path
from typing import Any, ClassVar

import torch

from deepspeed.checkpoint.filesystem import durable_file


class Foreign:
    """Unpickles as the class at PATH, with these attributes."""

    PATH: ClassVar[str]

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)


class StaticScaler(Foreign):
    PATH = "deepspeed.runtime.fp16.loss_scaler.LossScaler"


class DynamicScaler(Foreign):
    PATH = "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler"


class Fragment(Foreign):
    PATH = "deepspeed.utils.tensor_fragment.fragment_address"


class _Pickler(pickle._Pickler):  # This is the Python pickler. The C one insists on importing each class.
    def save_global(self, obj: Any, name: str | None = None) -> None:
        if isinstance(obj, type) and issubclass(obj, Foreign):
            module, _, name = obj.PATH.rpartition(".")
            self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())  # type: ignore[attr-defined]
        else:
            super().save_global(obj, name)  # type: ignore[misc]


def save(content: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with durable_file(path) as file:
        torch.save(content, file, pickle_module=types.SimpleNamespace(Pickler=_Pickler, __name__="pickle"))
