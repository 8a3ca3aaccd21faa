"""What a released parameter does when it is touched: metadata passes, a real use gathers, a copy is refused.

Between passes it reports the shape (0,), which is how clients recognise it. Inside a pass or `zero.Init`, where the
model's own code runs, it reports its true shape.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from deepspeed._utils.torch_internals import (
    become,
    get_data,
    in_backward,
    make_subclass,
    plain_tensor_ops,
    set_data,
    unrecorded,
    without_dynamo,
)

from .slot import Slot, sharded_error, slot_of

_METADATA = frozenset(
    """__hash__ __dir__ __set__ __delete__ _has_compatible_shallow_copy_type _is_view data_ptr element_size get_device
    is_complex is_conj is_floating_point is_inference is_neg is_pinned is_shared is_signed new new_empty new_full
    new_ones new_tensor new_zeros register_hook register_post_accumulate_grad_hook requires_grad_ result_type
    retain_grad""".split()  # noqa: SIM905
)
_PERSONAL = frozenset({"__delete__", "__hash__", "__set__", "requires_grad_"})  # A stand-in will not do for these.
_SIZES = frozenset({"__len__", "dim", "nbytes", "ndim", "ndimension", "nelement", "numel", "shape", "size"})
_STRIDES = frozenset({"is_contiguous", "storage_offset", "stride"})
_VALUE_PROPERTIES = frozenset({"H", "T", "data", "imag", "mH", "mT", "real"})
_CONVERSIONS = frozenset({"bfloat16", "contiguous", "cpu", "cuda", "double", "float", "half", "to", "type", "type_as"})
_COPIES = frozenset({"__deepcopy__", "__reduce_ex__", "_typed_storage", "storage", "untyped_storage"})
_RELAYS = (__name__, "torch._compile", "torch._dynamo", "torch._tensor", "torch.overrides")


class Placeholder(torch.Tensor):
    """Stands for a released parameter's `.data`, which gathers on use, or for its `detach()`, which refuses.

    `state_dict()` detaches, and is often called on one rank alone, where a gather would hang. Underneath it is a meta
    tensor, so the few functions of torch that never ask a subclass, such as `other.data = this`, fail.
    """

    slot: Slot
    gathers: bool

    @staticmethod
    def of(slot: Slot, gathers: bool) -> "Placeholder":
        placeholder = make_subclass(Placeholder, torch.empty(0, dtype=slot.dtype, device="meta"))
        placeholder.slot, placeholder.gathers = slot, gathers
        if gathers:
            _aliases[id(placeholder)] = placeholder
        return placeholder

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return _describe(self.slot)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise sharded_error(next(v.slot for v in tree_leaves((args, kwargs)) if isinstance(v, cls)), "copied")


_aliases: "weakref.WeakValueDictionary[int, Placeholder]" = weakref.WeakValueDictionary()  # Every `.data` in use.


class _Variant:
    """A passing class for a parameter. Whoever makes a new object of it means the parameter's own class."""

    __slots__ = ()
    own_class: type

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.own_class(*args, **kwargs)


class Released(_Variant):
    __slots__ = ()
    _ds_slot: Slot

    def __repr__(self) -> str:
        return _describe(self._ds_slot)

    def __deepcopy__(self, memo: dict) -> Any:
        slot = self._ds_slot
        if not (building := slot.schedule.loans.building):
            raise sharded_error(slot, "copied")
        # All ranks run the same constructor, so here it is safe to gather.
        values = torch.empty_like(get_data(slot.param)) if slot.unloaded else _whole_copy(slot.param)
        copy = memo[id(self)] = torch.nn.Parameter(values, slot.requires_grad)
        building[-1].adopt_copy(copy, slot.name)
        return copy

    @property
    def ds_tensor(self) -> torch.Tensor:
        self._ds_slot.schedule.residency.stale = True  # The caller may write to it.
        self._ds_slot.flat.take_turn()
        return self._ds_slot.shard.detach()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(func, args, kwargs or {})


class Watched(_Variant):
    """A parameter that is bound in a pass. An edit through `.data` does not change its version, so it is noted here."""

    __slots__ = ()
    _ds_slot: Slot

    @property
    def data(self) -> torch.Tensor:
        self._touch()
        return get_data(self)  # type: ignore[arg-type]

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self._touch()
        self._ds_slot.swaps = True
        set_data(self, values)  # type: ignore[arg-type]

    def _touch(self) -> None:
        if unit := self._ds_slot.flat.unit:
            unit.touched = True


@functools.cache
def released_class(own_class: type) -> type:
    return type(own_class.__name__, (Released, own_class), {"own_class": own_class})


@functools.cache
def watched_class(own_class: type) -> type:
    return type(own_class.__name__, (Watched, own_class), {"own_class": own_class})


def _describe(slot: Slot) -> str:
    return f"<{slot.name}: shape {tuple(slot.shape)}, {slot.dtype}, partitioned by ZeRO-3>"


@unrecorded
def _meta_like(slot: Slot) -> torch.Tensor:
    return torch.empty(slot.shape, dtype=slot.dtype, device="meta")


@unrecorded
def _empty_like(slot: Slot) -> torch.Tensor:
    return torch.empty(0, dtype=slot.dtype, device=slot.schedule.device)


def _standing_for(value: object) -> Slot | None:
    if isinstance(value, Placeholder):
        return value.slot
    return slot_of(value) if isinstance(value, Released) else None


def _at_work(slot: Slot) -> bool:
    return slot.schedule.depth > 0 or bool(slot.schedule.loans.building) or in_backward()


def _dispatch(func: Any, args: tuple, kwargs: dict) -> Any:
    # Shutting the compiler out imports it, which takes seconds. Until someone else has, it cannot be tracing.
    return (_route_eagerly if "torch._dynamo" in sys.modules else _route)(func, args, kwargs)


def _route(func: Any, args: tuple, kwargs: dict) -> Any:
    name, first = getattr(func, "__name__", ""), args[0] if args else None
    slot, personal = _standing_for(first), name in _PERSONAL
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "__name__", "")
        if attribute == "data" and name == "__set__":
            return _assign(*args)
        name = attribute if attribute in _VALUE_PROPERTIES or attribute in _SIZES else "__set__"
    if name in _METADATA and not (name == "data_ptr" and slot and slot.schedule.depth):
        if not personal:
            args = tuple(_empty_like(arg.slot) if isinstance(arg, Placeholder) else arg for arg in args)
        with plain_tensor_ops():
            return func(*args, **kwargs)
    if slot is None:
        if name in ("to", "type_as"):  # Only the dtype and device of the argument count.
            return func(first, *(_empty_like(s) if (s := _standing_for(a)) else a for a in args[1:]), **kwargs)
        return _use(func, args, kwargs)
    return _call_on(slot, name, func, args, kwargs)


_route_eagerly = without_dynamo(_route)


def _call_on(slot: Slot, name: str, func: Any, args: tuple, kwargs: dict) -> Any:
    first, rest, at_work = args[0], args[1:], _at_work(slot)
    gathers = getattr(first, "gathers", True)
    if name in _SIZES or (name in _STRIDES and not at_work):
        at_work = at_work or _caller() == "torch.nn.init"  # It would skip an empty tensor, or compute a wrong fan.
        like = _meta_like(slot) if at_work and gathers else _empty_like(slot)
        return func(like, *rest, **kwargs)
    if name == "detach" and _caller() == "torch.nn.parameter":
        return _new_parameter(first)
    if name in ("data", "detach") and not (slot.schedule.depth or in_backward()):
        return Placeholder.of(slot, gathers and (name == "data" or at_work))
    if name == "copy_" and _standing_for(rest[0]) is slot:
        return first
    if name in _CONVERSIONS:
        probe = _empty_like(slot)
        result = func(probe, *(_empty_like(s) if (s := _standing_for(a)) else a for a in rest), **kwargs)
        if result is probe or not torch.is_tensor(result):
            return first if result is probe else result
    if name in _COPIES and not slot.schedule.depth:
        raise sharded_error(slot, "copied or saved")
    if slot.unloaded and slot.schedule.loans.building:
        return _skip(slot, name, func, args, kwargs)
    if name == "data":  # In a pass. `Watched.data` notes that an edit may follow.
        return _use(lambda param: param.data, args, {})
    return _use(func, args, kwargs)


def _caller() -> str:
    """The module of the code that touched the parameter."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__" or frame.f_globals.get("__name__", "").startswith(_RELAYS):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


def _whole_copy(source: torch.Tensor) -> torch.Tensor:
    return _use(torch.Tensor.clone, (source,), {}).detach()


def _new_parameter(source: torch.Tensor) -> torch.Tensor:
    """For `nn.Parameter(source)`, which detaches its argument and demands the same class of both afterwards."""
    if not isinstance(source, Placeholder):
        return torch.nn.Parameter(_use(get_data, (source,), {}))  # While this alias lives, the loan stays open.
    values = _whole_copy(source)
    _aliases.pop(id(source), None)
    become(source, torch.nn.Parameter(values))
    return torch.nn.Parameter(values)


def _skip(slot: Slot, name: str, func: Any, args: tuple, kwargs: dict) -> Any:
    """Under `skip_init` there are no values: writes do nothing, and anything derived is a meta tensor."""
    if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
        return args[0]
    return func(_meta_like(slot), *args[1:], **kwargs)


def _assign(target: torch.Tensor, values: torch.Tensor) -> None:
    slot, source = _standing_for(target), _standing_for(values)
    if source is not None and source is slot:
        return
    if source is not None:
        values = _whole_copy(values)
    if slot is None:
        set_data(target, values)
    elif isinstance(target, Placeholder):
        _aliases.pop(id(target), None)
        become(target, values.detach())
    else:
        _use(functools.partial(_replace, values), (target,), {})
        slot.schedule.loans.close_if_unchanged(slot)


def _replace(values: torch.Tensor, param: torch.Tensor) -> None:
    """Whoever took `.data` before, to put it back later, keeps the old values."""
    for key, alias in list(_aliases.items()):
        if alias.slot.param is param:
            del _aliases[key]
            become(alias, get_data(param).clone())
    param.data = values


def _use(func: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """Run an operation with every released parameter among its arguments gathered."""
    found = [(value, slot) for value in tree_leaves((args, kwargs)) if (slot := _standing_for(value))]
    if not found and any(isinstance(value, Watched) for value in tree_leaves((args, kwargs))):
        return func(*args, **kwargs)  # The compiler has traced this very call, which gathered it.
    if not found:
        raise RuntimeError(f"{func} got a parameter that ZeRO-3 has partitioned; use it inside GatheredParameters")
    for value, slot in found:
        if not getattr(value, "gathers", True):
            raise sharded_error(slot, "read through detach() or state_dict()")
    if any(slot.unloaded and slot.schedule.loans.building for _, slot in found):  # `init.normal_(tensor=weight)`
        return _skip(found[0][1], getattr(func, "__name__", ""), func, args or (found[0][0],), kwargs)
    slots = list(dict.fromkeys(slot for _, slot in found))
    with slots[0].schedule.loans.using(slots):
        # No local may hold these aliases, or the loan would stay open as if the program had kept one.
        return func(*tree_map(_real, args), **tree_map(_real, kwargs))


def _real(value: Any) -> Any:
    return value.slot.param.data if isinstance(value, Placeholder) else value
