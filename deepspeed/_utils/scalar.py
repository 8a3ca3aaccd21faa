"""A number for the places where upstream gives a float at one stage and a tensor at another."""

from typing import Any

import torch

_TENSOR_METHODS = frozenset({"clone", "cpu", "detach", "float", "item", "numpy", "to", "tolist"})


class Scalar(float):
    """A float that also has the methods with which programs get a value out of a tensor."""

    __slots__ = ()

    def _as_tensor(self) -> torch.Tensor:
        return torch.tensor(float(self), dtype=torch.float64, device="cpu")

    def __getattr__(self, name: str) -> Any:
        if name not in _TENSOR_METHODS:
            raise AttributeError(f"'float' object has no attribute {name!r}")
        return getattr(self._as_tensor(), name)

    def __deepcopy__(self, memo: object = None) -> float:
        return float(self)

    __copy__ = __deepcopy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`torch.load` refuses by default both this class and a call of `float`, so it is pickled as a tensor."""
        return self._as_tensor().__reduce_ex__(protocol)
