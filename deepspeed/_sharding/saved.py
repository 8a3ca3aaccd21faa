"""Keeps autograd from holding gathered weights between forward and backward.

Where autograd would save a view of a weight, it gets a token that says how to make the view again. Reading a token
gathers the unit, so backward fetches exactly what it uses, whatever shape the model's outputs have. A view that gets
past these hooks costs memory, never correctness.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from deepspeed._utils import torch_internals as internals

from .parameter import Released, Watched
from .residency import Unit
from .slot import Slot, ZeroParamStatus

if TYPE_CHECKING:
    from .stage3 import Stage3Model

_OURS = (Watched, Released)


class _Token(NamedTuple):
    slot: Slot
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # From the parameter's first element.
    cast: torch.dtype | None = None  # The view is of a copy in this dtype, such as autocast makes.


class _SavedParameter(torch.Tensor):
    """What a custom autograd function finds in `ctx.saved_tensors` for a parameter: its values and its attributes.

    Autograd detaches whatever a hook returns, and an object survives that only through `__torch_dispatch__`.
    """

    __torch_function__ = internals.no_torch_function
    ds_status = ZeroParamStatus.AVAILABLE
    _plain: torch.Tensor
    _param: torch.Tensor

    @staticmethod
    def of(values: torch.Tensor, param: torch.Tensor) -> "_SavedParameter":
        saved = internals.make_subclass(_SavedParameter, values)
        saved._plain, saved._param = values, param
        return saved

    def __getattr__(self, name: str) -> Any:
        return getattr(self._param, name)

    def numpy(self, *, force: bool = False) -> Any:  # torch refuses these two to a subclass.
        return self._plain.numpy(force=force)

    def tolist(self) -> Any:
        return self._plain.tolist()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls.of(args[0]._plain.detach(), args[0]._param)
        args, kwargs = tree_map_only(cls, lambda saved: saved._plain, (args, kwargs or {}))
        return func(*args, **kwargs)


def _token(tensor: torch.Tensor, param: Any) -> _Token | None:
    slot = param._ds_slot
    if tensor is param and (not slot.bound or param.is_contiguous()):
        return _Token(slot, slot.shape, slot.strides, 0)
    # A view may date from an earlier binding, or read the bytes as another dtype.
    if slot.swaps or not slot.bound or tensor.dtype != slot.dtype or tensor.is_conj():
        return None
    if tensor.untyped_storage() is param.untyped_storage():
        return _Token(slot, tensor.shape, tensor.stride(), tensor.storage_offset() - param.storage_offset())
    return None


def _cast_token(tensor: torch.Tensor, copy: torch.Tensor) -> _Token | None:
    param = internals.cast_from(copy)
    if not isinstance(param, _OURS) or tensor.dtype != copy.dtype or tensor.is_conj():
        return None
    slot = param._ds_slot
    if slot.swaps or copy._version or copy.stride() != slot.strides or copy.device != slot.schedule.device:
        return None
    return _Token(slot, tensor.shape, tensor.stride(), tensor.storage_offset(), copy.dtype)


def _alias_token(tensor: torch.Tensor, unit: Unit | None) -> _Token | None:
    """For a view that was detached, as compiled code detaches those that it saves."""
    if unit is None or unit.touched or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_conj():
        return None
    for flat, buffer in unit.buffers.items():
        if tensor.dtype == flat.dtype and internals.share_storage(tensor, buffer):
            first = int(tensor.storage_offset())
            last = first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            for slot in flat.slots:
                if slot.offset <= first <= last < slot.offset + slot.numel and slot.flat is flat and not slot.swaps:
                    return _Token(slot, tensor.shape, tensor.stride(), first - slot.offset)
    return None


def _pack(outer: Callable[[torch.Tensor], Any] | None, model: "Stage3Model", tensor: torch.Tensor) -> Any:
    if torch.compiler.is_compiling():  # An eager operation between two graphs. Traced, storages never compare equal.
        return _pack_eagerly(outer, model, tensor)
    base = tensor._base
    base = tensor if base is None else base
    if isinstance(base, _OURS):
        if token := _token(tensor, base):
            return token
    elif not base.requires_grad:
        if type(tensor) is torch.Tensor and (token := _alias_token(tensor, model.schedule.residency.current)):
            return token
    elif base.dtype is not model.sharded_dtype and (token := _cast_token(tensor, base)):
        return token
    # Detached, or an output would hold its own graph alive. Hooks switch off torch's version check, hence the copy.
    return (outer(tensor),) if outer else (tensor.detach(), tensor._version)


_pack_eagerly = internals.without_dynamo(_pack)


def _unpack(outer: Callable[[Any], torch.Tensor] | None, packed: Any) -> torch.Tensor:
    if type(packed) is _Token:
        slot, shape, strides, offset, cast = packed
        if cast:
            return _read(slot, slot.shape, slot.strides, 0).to(cast, copy=True).as_strided(shape, strides, offset)
        values, whole = _read(slot, shape, strides, offset), (shape, strides) == (slot.shape, slot.strides)
        return _SavedParameter.of(values, slot.param) if whole and internals.in_custom_backward() else values
    if outer:
        return outer(packed[0])
    tensor, version = packed
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} went from version {version} to {tensor._version}"
        )
    return tensor


def _read(slot: Slot, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> torch.Tensor:
    unit, schedule = slot.flat.unit, slot.schedule
    if unit and not schedule.depth and internals.in_backward():
        unit.model.join_backward()
    if unit and schedule.depth:
        schedule.residency.fetch(unit)
        return unit.buffers[slot.flat].as_strided(shape, strides, slot.offset + offset)
    with schedule.loans.using([] if slot.bound else [slot]):
        values = slot.values()
        return values.as_strided(shape, strides, values.storage_offset() + offset)


def start_tokens(model: "Stage3Model") -> bool:
    """Whether the hooks were set, and so have to be taken off with `stop_tokens`."""
    if internals.in_backward():  # A recomputation, whose weights are needed again at once.
        return False
    try:
        pack, unpack = internals.active_saved_tensor_hooks() or (None, None)
    except LookupError:
        return False
    if getattr(pack, "__module__", None) == "torch.utils.checkpoint":  # It saves nothing, and counts what it sees.
        return False
    internals.push_saved_tensor_hooks(functools.partial(_pack, pack, model), functools.partial(_unpack, unpack))
    return True


stop_tokens = internals.pop_saved_tensor_hooks
