"""Changes to the functions of torch that never ask their argument's class.

A patched function does exactly what torch's does for a tensor that has its own class. The patches go in when a
parameter first needs them, and most of them stay, because a parameter can outlive every engine and `zero.Init` block.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import prune
from torch.utils._pytree import tree_leaves

from deepspeed._utils.torch_internals import before_compiling, has_compiled, plain_tensor_ops, replace_inner_function

from .dispatch import Detached, Placeholder, data_of, meta_like, standing_for, true_shapes, use
from .parameter import Variant, original_of
from .saved_weights import without_handles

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
    _install_once()


@functools.cache
def _install_once() -> None:
    replace_inner_function(torch.autograd.graph.disable_saved_tensors_hooks, without_handles)
    # Pruning counts the elements to remove, and would find none in a placeholder.
    pruning: Any = prune.BasePruningMethod
    pruning.apply = classmethod(true_shapes()(pruning.apply.__func__))
    prune.global_unstructured = true_shapes()(prune.global_unstructured)
    for scripted in (torch.jit.ScriptFunction, torch.ScriptMethod):
        scripted.__call__ = _patched(scripted.__call__, _call_with_all_values)  # type: ignore[method-assign]


class _Constructor:
    """Stands for `torch.tensor` or its like during a forward. torch's tables of functions take it for the original."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        functools.update_wrapper(self, original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Placeholder | Detached):
            return use(self.original, args, kwargs)
        return self.original(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.original

    def __hash__(self) -> int:
        return hash(self.original)


_constructors = {name: _Constructor(getattr(torch, name)) for name in ("as_tensor", "asarray", "tensor")}


def enter_forward() -> None:
    """torch's compilers know these functions by identity, so only a forward that is not compiled has them patched."""
    if not has_compiled():
        before_compiling(leave_forward)
        for name, constructor in _constructors.items():
            if getattr(torch, name) is constructor.original:
                setattr(torch, name, constructor)


def leave_forward(*_: Any) -> None:
    for name, constructor in _constructors.items():
        if getattr(torch, name) is constructor:
            setattr(torch, name, constructor.original)


def _patch(holder: Any, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(holder, name)
    if getattr(original, "ds_replacement", None) is not replacement:
        patched = _patched(original, replacement)
        setattr(holder, name, staticmethod(patched) if isinstance(holder, type) else patched)


def _patched(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    vars(patched)["ds_replacement"] = replacement
    return patched


def _call_with_all_values(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(leaf, Placeholder | Detached) for leaf in tree_leaves((args, kwargs))):
        return use(original, args, kwargs)
    return original(*args, **kwargs)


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
