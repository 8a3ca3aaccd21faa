"""Changes to the functions of torch that never ask their argument's class.

A patched function does exactly what torch's does for a tensor that has its own class. The patches go in when a
parameter first needs them, and they stay, because a parameter can outlive every engine and `zero.Init` block.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from deepspeed._utils.torch_internals import plain_tensor_ops

from .dispatch import data_of, meta_like, standing_for, use
from .parameter import Variant, original_of

# These look at the shape first, and would skip or refuse a placeholder, whose shape is (0,).
_INITIALISERS = ("dirac_", "eye_", "kaiming_normal_", "orthogonal_", "sparse_", "trunc_normal_")
# Older torches give these the placeholder's one element, and its true shape, so they would reach past its memory.
_COLLECTIVES = ("all_reduce", "broadcast", "reduce")


def install() -> None:
    """This may be called at any time. transformers swaps the initialisers for a while, which can remove a patch."""
    for name in _INITIALISERS:
        _patch(nn.init, name, _call_with_values)
    if "has_torch_function" not in vars(dist.distributed_c10d):
        for name in _COLLECTIVES:
            _patch(dist, name, _call_with_values)
    _patch(nn.init, "_calculate_fan_in_and_fan_out", _calculate_fans)
    _patch(nn.Parameter, "__new__", _new_parameter)
    _patch(torch.autograd, "_engine_run_backward", _run_backward)
    _patch(torch.autograd.graph, "get_gradient_edge", _gradient_edge)


def _patch(holder: Any, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(holder, name)
    if getattr(original, "ds_replacement", None) is replacement:
        return

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    vars(patched)["ds_replacement"] = replacement
    setattr(holder, name, staticmethod(patched) if isinstance(holder, type) else patched)


def _call_with_values(original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if standing_for(tensor):
        return use(original, (tensor, *args), kwargs)
    return original(tensor, *args, **kwargs)


def _calculate_fans(original: Callable[..., Any], tensor: Any) -> Any:
    record = standing_for(tensor)
    return original(meta_like(record) if record else tensor)


def _new_parameter(original: Callable[..., Any], cls: type, data: Any = None, requires_grad: bool = True) -> Any:
    """torch would demand that `data.detach()` has the class of `data`."""
    if standing_for(data):
        data = use(data_of, (data,), {})
    elif isinstance(data, Variant):
        data = data_of(data)  # type: ignore[arg-type]
    return original(cls, data, requires_grad)


def _gradient_edge(original: Callable[..., Any], tensor: Any) -> Any:
    """A hook on the edge's node must outlast the alias."""
    if not isinstance(tensor, Variant):
        return original(tensor)
    with plain_tensor_ops():
        return original(original_of(tensor))


def _run_backward(
    original: Callable[..., Any],
    outputs: Any,
    gradients: Any,
    retain_graph: bool,
    create_graph: bool,
    inputs: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A gradient with respect to an alias is the parameter's, which may have had other aliases in the same graph."""
    return original(outputs, gradients, retain_graph, create_graph, tuple(map(original_of, inputs)), *args, **kwargs)
