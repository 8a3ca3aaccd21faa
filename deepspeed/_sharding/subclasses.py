"""Parameters that are wrappers (_utils/wrappers.py).

A trained wrapper, such as torchao's float8 weight, has one part of its own shape. The `Parameter` becomes that part,
which is sharded, updated and saved like any other, and its module sees it wrapped again during each forward.

A frozen wrapper stays as it is, and its parts take its place in the core. For stage 3 see composite.py.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed._utils.torch_internals import become, is_wrapper_subclass, without_dynamo
from deepspeed._utils.wrappers import Form, is_wrapper, parts_of

from .composite import Composite, make_composite
from .coordinator import coordinator_of
from .parameter import ShardedParameter, State, original_of, record_of

_FORM = "_wrapped_as"


def form_of(param: Tensor) -> Form | None:
    """The wrapper that a trained parameter was, and still is in its module's forward."""
    return vars(param).get(_FORM)


def adopt_wrappers(root: nn.Module, device: torch.device, dtype: torch.dtype | None, shards: bool) -> None:
    """Prepare the wrappers in a model for packing. Frozen ones move to the device, and are cast if there is a dtype."""
    unwrapped: set[Tensor] = set()
    for path, module in root.named_modules():
        for name, param in module._parameters.items():
            if param is None or not (param in unwrapped or is_wrapper(param)):
                continue
            if param.requires_grad:
                if param not in unwrapped:
                    _unwrap(param, f"{path}.{name}".lstrip("."))
                    unwrapped.add(param)
                module.register_forward_pre_hook(functools.partial(_wrap, name))
                module.register_forward_hook(functools.partial(_forget, name), always_call=True)
            elif not isinstance(param, Composite):
                _convert(param, device, dtype)
                if shards:
                    make_composite(param)


def refuse_opaque(param: Tensor, name: str) -> None:
    """Raise for a wrapper that does not say what is in it."""
    if is_wrapper_subclass(param):
        raise ValueError(
            f"{name} is a {type(param).__name__}, a tensor subclass that wraps other tensors. To be trained, or "
            "sharded at stage 3, it must name them with `__tensor_flatten__`, and they must be the same on all ranks"
        )


def refuse_wrapping_shards(param: Tensor, name: str) -> None:
    if is_wrapper(param) and any(map(record_of, parts_of(param))):
        raise ValueError(
            f"{name} is a {type(param).__name__} around a parameter that ZeRO-3 has partitioned. Build and convert the "
            "model outside zero.Init"
        )


def _convert(param: Any, device: torch.device, dtype: torch.dtype | None) -> None:
    dtype = dtype if dtype and param.dtype.is_floating_point else param.dtype
    if (param.device, param.dtype) != (device, dtype):
        converted = param.to(device=device, dtype=dtype)
        if not is_wrapper(converted):  # To cast an NF4 weight is to dequantize it. Its products cast it themselves.
            converted = param if param.device == device else param.to(device)
        if converted is not param:
            _replace(param, nn.Parameter(converted, requires_grad=False))


def _replace(param: Tensor, other: Tensor) -> None:
    """The optimizer and the program may hold the `Parameter`, so it keeps its identity."""
    attributes = dict(vars(other))
    become(param, other)
    vars(param).update(attributes)


def _unwrap(param: Tensor, name: str) -> None:
    kind = type(param).__name__
    parts = parts_of(param)
    refuse_wrapping_shards(param, name)
    if [(part.shape, part.dtype) for part in parts] != [(param.shape, param.dtype)]:
        raise ValueError(
            f"{name} is a {kind}, a tensor subclass that keeps its values in another form than one plain tensor, so "
            "it cannot be trained here. Freeze it, and train adapters beside it"
        )
    plain = nn.Parameter(parts[0].detach())
    vars(plain)[_FORM] = Form.of(param)
    _replace(param, plain)


class _Wrapped(torch.autograd.Function):
    """Gives the wrapper's gradient to the plain parameter."""

    @staticmethod
    def forward(ctx: Any, plain: Tensor, make: Any) -> Tensor:
        return make(plain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        [plain] = parts_of(grad)
        return plain, None


@without_dynamo
def _wrap(name: str, module: nn.Module, _: Any) -> None:
    """The hook before a module's forward, after which `module.name` is the wrapper."""
    param = module._parameters.get(name)
    form = None if param is None else form_of(original_of(param))
    if param is None or form is None:  # The program has replaced it.
        return
    record = record_of(param)
    if record and record.buffer.preparation and record.state is State.SHARDED and record.ledger.depth:
        wrapped = _Wrapped.apply(record.new_alias(), functools.partial(_received, record))
    else:
        wrapped = _Wrapped.apply(param.view_as(param), lambda plain: form.build([plain.detach()]))
    vars(module)[name] = wrapped  # Attribute lookup finds this before `_parameters`.


def _received(record: ShardedParameter, _: Tensor) -> Tensor:
    """What the wrapper's own hooks make of the gathered values."""
    assert record.buffer.preparation
    coordinator_of(record.ledger).fetch(record.group)
    received = record.group.gathered[record.buffer].as_strided(record.shape, record.strides, record.offset)
    return record.buffer.preparation.finish(record.index, received, record.dtype)


def _forget(name: str, module: nn.Module, *_: Any) -> None:
    """The hook after the forward."""
    vars(module).pop(name, None)
