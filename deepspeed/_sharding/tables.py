"""The dtype of a model's buffers, and of the other tensors that its constructors make."""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed._config.training import DeepSpeedConfig
from deepspeed._utils.fp32_names import is_castable, kept_in_fp32

# Given no dtype, these make a tensor in that of upstream's `zero.Init`. Other factories keep torch's default.
_FACTORIES = frozenset({"arange", "empty", "eye", "full", "ones", "randn", "tensor", "zeros"})
_CASTS = (Tensor.bfloat16, Tensor.double, Tensor.float, Tensor.half, Tensor.type)
_STATISTICS = ("running_mean", "running_var")
# The tensors that a `zero.Init` block has made, and that have yet to get the model's dtype.
_following = WeakIdKeyDictionary()


def place_buffers(root: nn.Module, device: torch.device, config: DeepSpeedConfig) -> None:
    """Move the buffers to the device. They keep their dtype, unless the config or a norm layer needs another."""
    kept = kept_in_fp32(root, config.dtype, config.data_types.keep_in_fp32_modules)
    if config.dtype and _following:  # A block with no config has not known the dtype.
        cast_tables(root.modules(), config.dtype, kept)
    placed: dict[Tensor, Tensor] = {}  # Modules that share a buffer go on sharing it.
    for module in root.modules():
        for name, buffer in module._buffers.items():
            if buffer is None or buffer.is_meta:
                continue
            dtype = torch.float32 if buffer in kept else config.data_types.buffer_dtype
            if name in _STATISTICS and _is_norm(module):  # They must match the layer's weight.
                dtype = torch.float32 if getattr(module, "weight", buffer) in kept else config.dtype
            if buffer not in placed:
                placed[buffer] = buffer.to(device, dtype if is_castable(buffer) else None)
            module._buffers[name] = placed[buffer]


def _is_norm(module: nn.Module) -> bool:
    has_all = {"weight", *_STATISTICS} <= {*module._parameters, *module._buffers}
    return has_all or hasattr(module, "track_running_stats")


def cast_tables(modules: Iterable[nn.Module], dtype: torch.dtype, kept: Container[Tensor]) -> None:
    """Cast the tensors that the modules hold. Each keeps its identity, in case several hold it."""
    for module in modules:
        for tensor in tree_leaves(vars(module)):
            if type(tensor) is not Tensor or tensor.requires_grad:
                continue
            if tensor in kept or tensor in _following:
                tensor.data = tensor.to(torch.float32 if tensor in kept else dtype)
            _following.pop(tensor, None)


class Tables(TorchFunctionMode):
    """Watches a `zero.Init` block for the tensors that follow its dtype.

    Those are what a factory makes with no dtype, and what is computed from such tensors or from parameters. They are
    cast when the block ends. So a table of positions is computed in fp32, and rounded once.
    """

    # Whether a client has asked, in upstream's way, that a factory keep its dtype.
    is_exempt: ClassVar[Callable[[Any], bool]] = staticmethod(lambda factory: False)

    @classmethod
    @contextlib.contextmanager
    def watching(cls) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # No mode sees `torch.Tensor(3, 4)`. `__new__` must stay torch's, since the compiler's import inspects it.
            if "__init__" not in vars(Tensor):
                Tensor.__init__ = _note_table  # type: ignore[method-assign,assignment]
                stack.callback(delattr, Tensor, "__init__")
            stack.enter_context(cls())
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = result if isinstance(result, tuple | list) else (result,)
        tables = [each for each in made if type(each) is Tensor and each.dtype.is_floating_point]
        if not tables:
            return result
        arguments = args[:1] if func is Tensor.__deepcopy__ else tree_leaves((args, kwargs))
        if func in _CASTS or any(isinstance(each, torch.dtype) for each in arguments):
            _following.pop(tables[0], None)
        elif func in (Tensor.to, Tensor.type_as) and any(map(torch.is_tensor, arguments[1:])):
            follows = _inherits(arguments[1:])  # The other tensor gives its dtype.
            _following.pop(result, None)
            if follows:
                _following[result] = True
        elif _inherits(arguments) or (getattr(func, "__name__", "") in _FACTORIES and not Tables.is_exempt(func)):
            for table in tables:
                _following[table] = True
        return result


def _note_table(made: Tensor, *args: Any, **kwargs: Any) -> None:
    if type(made) is Tensor and not any(map(torch.is_tensor, args)):
        _following[made] = True


def _inherits(arguments: Iterable[Any]) -> bool:
    floats = [each for each in arguments if isinstance(each, Tensor) and each.dtype.is_floating_point]
    plain = [each for each in floats if type(each) is Tensor]
    deciding = [each for each in plain if each.dim()] or plain  # As in torch, a scalar promotes no larger tensor.
    return bool(floats) and all(each in _following for each in deciding)
