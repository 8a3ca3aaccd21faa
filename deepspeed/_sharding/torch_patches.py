"""Changes to the functions of torch that never ask their argument's class.

A patched function does exactly what torch's does for a tensor that has its own class. The patches go in when a
parameter first needs them, and most of them stay, because a parameter can outlive every engine and `zero.Init` block.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.optim.swa_utils import AveragedModel
from torch.utils._pytree import tree_leaves

from deepspeed._utils.torch_internals import (
    PICKLING_METHOD,
    around_custom_functions,
    before_transforms,
    before_unreadable_operands,
    making_aliases,
    replace_code,
    replace_inner_function,
    unrecorded,
    without_dynamo,
)
from deepspeed._utils.turns import in_turn

from .access import using
from .blanks import record_under
from .dispatch import Detached, Placeholder, data_of, in_pass, meta_like, standing_for, true_shapes, use
from .parameter import Variant, original_of, records_of, sharded_error
from .saved_weights import without_handles

# These look at the shape first, and would skip or refuse a placeholder, whose shape is (0,).
_INITIALISERS = ("dirac_", "eye_", "kaiming_normal_", "orthogonal_", "sparse_", "trunc_normal_")
# These size their work by the shape.
_SIZING_METHODS = (
    (nn.Embedding, "from_pretrained"),
    (nn.EmbeddingBag, "from_pretrained"),
    (parametrize.ParametrizationList, "__init__"),
    (prune.BasePruningMethod, "apply"),
    (SpectralNorm, "apply"),
)
_SIZING_FUNCTIONS = (
    nn.utils.vector_to_parameters,
    parametrizations.orthogonal,
    parametrizations.spectral_norm,
    prune.global_unstructured,
)
# Older torches give these the placeholder's one element, and its true shape, so they would reach past its memory.
_COLLECTIVES = ("all_reduce", "broadcast", "reduce")
_MOST_GROUPS_FOR_A_FUNCTION = 4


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
def _install_once() -> object:
    """The cache keeps the result alive, and with it the kernels."""
    replace_inner_function(torch.autograd.graph.disable_saved_tensors_hooks, without_handles)
    for holder, name in _SIZING_METHODS:
        _patch(holder, name, _call_with_true_shapes)
    for function in _SIZING_FUNCTIONS:
        replace_code(function, _call_with_true_shapes)
    _patch(torch.Tensor, PICKLING_METHOD, _pickle_values)
    replace_code(torch.Tensor.__deepcopy__, _copy_values)  # Subclasses know this function by its identity.
    _patch(AveragedModel, "update_parameters", _average)
    before_transforms(_values_for_a_transform)
    for scripted in (torch.jit.ScriptFunction, torch.ScriptMethod):
        scripted.__call__ = _patched(scripted.__call__, _call_with_all_values)  # type: ignore[method-assign]
    return before_unreadable_operands(_values_for_a_blank)


@functools.cache
def install_for_forwards() -> None:
    """This imports the compiler, which is slow, so it is left until a model gets its hooks."""
    around_custom_functions(_apply_with_values)


def _values_for_a_blank(operand: Any, problem: str | None) -> Any:
    record = record_under(operand)
    if record is None:
        return operand
    if problem:
        raise sharded_error(record, problem)
    return use(data_of, (record.param,), {})


def _own_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _pickle_values(original: Callable[..., Any], tensor: torch.Tensor, protocol: int) -> Any:
    """After `other.data = param` a plain tensor lies on a blank, and torch would save that storage's NaN."""
    return original(_own_values(tensor) if record_under(tensor) else tensor, protocol)


def _copy_values(original: Callable[..., Any], tensor: torch.Tensor, memo: dict) -> Any:
    """torch would copy the blank's storage too."""
    return _own_values(tensor) if record_under(tensor) else original(tensor, memo)


def _apply_with_values(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """An autograd function may pass its arguments to a kernel, which needs their values in memory."""
    for arg in args:
        if isinstance(arg, Placeholder):
            return _apply_unsharded(apply, args, kwargs)
    return apply(*args, **kwargs)


@without_dynamo
def _apply_unsharded(apply: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """A function that gets the weights of many groups, as a reversible network's does, calls their modules itself."""
    records = records_of(arg for arg in args if isinstance(arg, Placeholder) and in_pass(arg._ds_record))
    is_few = len({record.group for record in records}) <= _MOST_GROUPS_FOR_A_FUNCTION
    with using(records if is_few else ()):
        return apply(*args, **kwargs)


def _patch(holder: Any, name: str, replacement: Callable[..., Any]) -> None:
    entry = inspect.getattr_static(holder, name)
    is_wrapped = isinstance(entry, classmethod | staticmethod)
    original = entry.__func__ if is_wrapped else entry
    if getattr(original, "ds_replacement", None) is not replacement:
        patched = _patched(original, replacement)
        setattr(holder, name, type(entry)(patched) if is_wrapped else patched)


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


def _call_with_true_shapes(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with true_shapes():
        return original(*args, **kwargs)


def _average(original: Callable[..., None], average: nn.Module, model: nn.Module) -> None:
    """It sorts the weights by device in C++, which finds none under a `Detached`."""
    with using(records_of([*average.parameters(), *model.parameters()])):
        original(average, model)


def _values_for_a_transform(value: Any) -> Any:
    """`torch.func` wraps its inputs in C++, and sizes a Jacobian by their shapes."""
    if isinstance(value, Placeholder | Detached):
        return unrecorded(use)(lambda values: values.view_as(values), (value,), {})
    return value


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
    with making_aliases():
        return original(original_of(tensor))


@in_turn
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
