"""The dtype of a model's buffers, and of the other tensors that its constructors make."""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed._config.training import DeepSpeedConfig
from deepspeed._utils.fp32_names import is_castable, kept_in_fp32

# Given no dtype, these make a tensor in that of upstream's `zero.Init`. Other factories keep torch's default.
_FACTORIES = frozenset({"arange", "empty", "eye", "full", "ones", "randn", "tensor", "zeros"})


def place_buffers(root: nn.Module, device: torch.device, config: DeepSpeedConfig) -> None:
    """Move the buffers to the device. They keep their dtype, unless the config or a norm layer needs another."""
    kept = kept_in_fp32(root, config.dtype, config.data_types.keep_in_fp32_modules)
    placed: dict[Tensor, Tensor] = {}  # Modules that share a buffer go on sharing it.
    for module in root.modules():
        is_norm = hasattr(module, "track_running_stats") or "weight" in (*module._parameters, *module._buffers)
        for name, buffer in module._buffers.items():
            if buffer is None or buffer.is_meta:
                continue
            dtype = torch.float32 if buffer in kept else config.data_types.buffer_dtype
            if is_norm and name in ("running_mean", "running_var"):  # They must match the layer's weight.
                dtype = torch.float32 if getattr(module, "weight", buffer) in kept else config.dtype
            if buffer not in placed:
                placed[buffer] = buffer.to(device, dtype if is_castable(buffer) else None)
            module._buffers[name] = placed[buffer]


class Tables(TorchFunctionMode):
    """Watches a `zero.Init` block for the tensors that follow its dtype.

    Those are what a factory makes with no dtype, and what is computed from such tensors or from parameters. They are
    cast when the block ends. So a table of positions is computed in fp32, and rounded once.
    """

    def __init__(self) -> None:
        super().__init__()
        self._following = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if type(result) is not Tensor or result.dtype is not torch.get_default_dtype():
            return result
        arguments = tree_leaves((args, kwargs))
        if func is Tensor.float or any(isinstance(each, torch.dtype) for each in arguments):
            self._following.pop(result, None)
        elif func in (Tensor.to, Tensor.type_as) and any(map(torch.is_tensor, arguments[1:])):
            self._following.pop(result, None)
            if self._inherits(arguments[1:]):  # The other tensor gives its dtype.
                self._following[result] = True
        elif getattr(func, "__name__", "") in _FACTORIES or self._inherits(arguments):
            self._following[result] = True
        return result

    def _inherits(self, arguments: list[Any]) -> bool:
        floats = [each for each in arguments if isinstance(each, Tensor) and each.dtype.is_floating_point]
        plain = [each for each in floats if type(each) is Tensor]
        deciding = [each for each in plain if each.dim()] or plain  # As in torch, a scalar promotes no larger tensor.
        return bool(floats) and all(each in self._following for each in deciding)

    def cast(self, modules: Iterable[nn.Module], dtype: torch.dtype, kept: Container[Tensor]) -> None:
        """Cast the tensors that the modules hold. Each keeps its identity, in case several hold it."""
        for module in modules:
            for tensor in tree_leaves(vars(module)):
                if type(tensor) is not Tensor or tensor.requires_grad:
                    continue
                if tensor in kept:
                    tensor.data = tensor.float()
                elif tensor in self._following:
                    tensor.data = tensor.to(dtype)
