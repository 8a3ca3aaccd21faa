"""A frozen wrapper at stage 3, such as a quantized weight. Its parts are sharded like any frozen parameters.

The wrapper stays in its module, with placeholders inside it. Its own operators would read past those, so it gets a
class that runs each of them on a new wrapper, around the gathered parts.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from deepspeed._utils.torch_internals import plain_tensor_ops, without_dynamo
from deepspeed._utils.wrappers import Form, is_wrapper, parts_of

from .access import using
from .dispatch import CONVERSIONS, NEEDS_NO_VALUES, is_in_place, name_of, stand_in_for, standing_for, true_shapes
from .parameter import records_of


class Composite:
    __slots__ = ()
    own_class: type

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Code that makes a new object with `type(self)(...)` means the wrapper's own class."""
        return cls.own_class(*args, **kwargs)

    def __repr__(self) -> str:
        wrapper: Any = self
        return f"<{self.own_class.__name__}: shape {tuple(wrapper.shape)}, {wrapper.dtype}, partitioned by ZeRO-3>"

    def __deepcopy__(self, memo: dict) -> Any:
        return _copy(self, None)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`torch.save` keeps every tensor until it has seen the last, and the device may have no room for them all."""
        return _copy(self, "cpu").__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        route = _route_eagerly if "torch._dynamo" in sys.modules else _route
        return route(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.detach.default:
            return _detached(args[0])
        return _use(func, args, kwargs or {}, edits=func._schema.is_mutable)


@functools.cache
def _composite_class(own_class: type) -> type:
    return type(own_class)(own_class.__name__, (Composite, own_class), {"own_class": own_class})


def make_composite(wrapper: Any) -> None:
    """Get a wrapper ready for the sharding of its parts."""
    for name in wrapper.__tensor_flatten__()[0]:
        inner = getattr(wrapper, name)
        if is_wrapper(inner):
            make_composite(inner)
        elif not isinstance(inner, nn.Parameter):
            setattr(wrapper, name, nn.Parameter(inner, requires_grad=False))
    if not isinstance(wrapper, Composite):
        own_class: type = type(wrapper)
        wrapper.__class__ = _composite_class(own_class)


def _route(func: Any, args: tuple, kwargs: dict) -> Any:
    name = name_of(func)
    first: Any = args[0] if args else None
    if isinstance(first, Composite):
        if name in ("data", "detach"):
            return _detached(first)
        if name in NEEDS_NO_VALUES:
            with plain_tensor_ops():
                return func(*args, **kwargs)
        if name == "data=":
            return None if args[1] is first else _use(Tensor.copy_, args, kwargs, edits=True)
        if name in CONVERSIONS:
            wrapper: Any = first
            probe = torch.empty(0, dtype=wrapper.dtype, device=wrapper.device)
            if func(probe, *args[1:], **kwargs) is probe:
                return first
    return _use(func, args, kwargs, edits=is_in_place(name))


_route_eagerly = without_dynamo(_route)


def _use(func: Callable[..., Any], args: tuple, kwargs: dict, edits: bool) -> Any:
    leaves, structure = tree_flatten((args, kwargs))
    found = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Composite)}
    records = records_of(part for wrapper in found.values() for part in parts_of(wrapper))
    trains = torch.is_grad_enabled() and any([isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves])
    with using(records, alone=not (edits or trains)):
        whole = {index: _gathered(wrapper, lent=edits and index == 0) for index, wrapper in found.items()}
        args, kwargs = tree_unflatten([whole.get(index, leaf) for index, leaf in enumerate(leaves)], structure)
        result = func(*args, **kwargs)
    return next((found[index] for index in found if whole[index] is result), result)


def _gathered(wrapper: Any, lent: bool) -> Any:
    parts = []
    for part in parts_of(wrapper):
        record = standing_for(part)
        if record and lent:  # An edit inside the wrapper's operators moves no version.
            record.touch()
        parts.append(stand_in_for(part, record) if record else part)
    return Form.of(wrapper).build(parts)


def _detached(wrapper: Any) -> Any:
    """Another composite around the same parts, so that `state_dict()` gathers nothing."""
    with true_shapes():
        blanks = [part.new_empty(()).expand(part.shape) for part in parts_of(wrapper)]
    detached = Form.of(wrapper).build(blanks)
    for name in wrapper.__tensor_flatten__()[0]:
        setattr(detached, name, getattr(wrapper, name))
    detached.__class__ = type(wrapper)
    return detached


def _copy(wrapper: Any, device: str | None) -> Any:
    parts = [part.detach().to(device or part.device, copy=True) for part in parts_of(wrapper)]
    copy = Form.of(wrapper).build(parts)
    return nn.Parameter(copy, requires_grad=False) if isinstance(wrapper, nn.Parameter) else copy
