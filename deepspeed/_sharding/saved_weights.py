"""Keeps autograd from holding gathered weights between forward and backward.

Where autograd would save a view of a weight, it gets a *handle* that says how to make the view again. Reading a handle
gathers the weight's group, so backward fetches exactly what it uses, whatever shape the model's outputs have. A view
that gets past these hooks costs memory, never correctness.

`_pack` and `_unpack` run for every tensor that autograd saves, so they call nothing else in the common cases.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from deepspeed._utils import torch_internals as internals
from deepspeed._utils.torch_internals import CastNode, has_storage, plain_tensor_ops, share_storage
from deepspeed._utils.wrappers import Form, is_wrapper, parts_of

from .access import using
from .coordinator import coordinator_of
from .group import ParameterGroup, Policy
from .ledger import Ledger
from .parameter import ShardedParameter, State, Variant, ZeroParamStatus, record_of

# A handle is a tuple of the record, the view's shape and strides, its offset from the parameter's first element, and
# the dtype of the copy that it is a view of, such as autocast makes, or else None.
_Handle = tuple[ShardedParameter, tuple[int, ...], tuple[int, ...], int, torch.dtype | None]
_HANDLE_LENGTH = 5
_HANDLED = (State.UNSHARDED, State.SHARDED)


class _SavedParameter(Tensor):
    """What a custom autograd function finds in `ctx.saved_tensors` for a parameter: its values and its attributes.

    Autograd detaches whatever a hook returns, and an object survives that only through `__torch_dispatch__`.
    """

    __torch_function__ = internals.no_torch_function
    ds_status = ZeroParamStatus.AVAILABLE
    _plain: Tensor
    _param: Tensor

    @staticmethod
    def of(values: Tensor, param: Tensor) -> "_SavedParameter":
        saved = internals.make_subclass(_SavedParameter, values)
        saved._plain = values
        saved._param = param
        return saved

    def __getattr__(self, name: str) -> Any:
        return getattr(self._param, name)

    # torch refuses the next two methods to a subclass.

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain.numpy(force=force)

    def tolist(self) -> Any:
        return self._plain.tolist()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls.of(args[0]._plain.detach(), args[0]._param)
        args, kwargs = tree_map_only(cls, lambda saved: saved._plain, (args, kwargs or {}))
        return func(*args, **kwargs)


class _SavedWrapper:
    """A wrapper around gathered weights, such as a float8 one, with a handle in place of each of those."""

    def __init__(self, form: Form, parts: list[Any]) -> None:
        self._form = form
        self._parts = parts

    @staticmethod
    def of(wrapper: Tensor, ledger: Ledger, policy: Policy) -> "_SavedWrapper | None":
        parts = [_pack(None, ledger, policy, part) for part in parts_of(wrapper)]
        return _SavedWrapper(Form.of(wrapper), parts) if _HANDLE_LENGTH in map(len, parts) else None

    def read(self) -> Tensor:
        parts = [_unpack(None, part) for part in self._parts]
        return self._form.build(part._plain if isinstance(part, _SavedParameter) else part for part in parts)


def _pack(outer: Callable[[Tensor], Any] | None, ledger: Ledger, policy: Policy, tensor: Any) -> Any:
    if type(tensor) is not Tensor and is_wrapper(tensor) and (saved := _SavedWrapper.of(tensor, ledger, policy)):
        return saved
    handle = None
    base = tensor if isinstance(tensor, Variant) else tensor._base
    if base is None:
        base = tensor
    if isinstance(base, Variant):
        handle = _handle_of_weight(tensor, base)
    elif base.requires_grad:
        if base.dtype is not policy.sharded_dtype and type(base.grad_fn) is CastNode:
            leaf = internals.cast_from_alias_of(base)
            handle = None if leaf is None else _handle_of_cast(tensor, base, leaf)
    elif ledger.current is not None and type(tensor) is Tensor and has_storage(tensor):
        for full in ledger.current.gathered.values():
            if share_storage(tensor, full):
                handle = _handle_of_detached(tensor, full, ledger.current)
    if handle:
        return handle
    if outer:
        return (outer(tensor),)
    # An output that was not detached would keep its own graph alive. Hooks switch off torch's check of the version.
    return tensor.detach(), tensor._version


def _handle_of_weight(tensor: Tensor, weight: Any) -> _Handle | None:
    record = weight._ds_record
    if record.state not in _HANDLED or record.buffer.preparation:
        return None
    if tensor is weight:
        return record, record.shape, record.strides, 0, None
    with plain_tensor_ops():
        # A view may date from before an assignment to `.data`, or read the bytes in another way.
        if record.swapped or tensor.dtype != record.dtype or tensor.is_conj() or not share_storage(tensor, weight):
            return None
        return record, tensor.shape, tensor.stride(), tensor.storage_offset() - weight.storage_offset(), None


def _handle_of_cast(tensor: Tensor, copy: Tensor, leaf: Tensor) -> _Handle | None:
    record = record_of(leaf)
    if record is None or record.state not in _HANDLED or record.swapped or record.buffer.preparation:
        return None
    if copy._version or copy.stride() != record.strides or copy.device != record.ledger.device:
        return None
    if tensor.dtype != copy.dtype or tensor.is_conj():
        return None
    return record, tensor.shape, tensor.stride(), int(tensor.storage_offset()), copy.dtype


def _handle_of_detached(tensor: Tensor, full: Tensor, group: ParameterGroup) -> _Handle | None:
    """Compiled code detaches the views that it saves, so only their memory tells whose they are."""
    if tensor.dtype != full.dtype or tensor.is_nested or tensor.is_conj():
        return None
    buffer = next(buffer for buffer, gathered in group.gathered.items() if gathered is full)
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    for record in group.members[buffer]:
        if record.offset <= first <= last < record.offset + record.numel:
            if record.buffer is buffer and not record.swapped:
                return record, tensor.shape, tensor.stride(), first - record.offset, None
            break
    return None


def _unpack(outer: Callable[[Any], Tensor] | None, packed: Any) -> Tensor:
    """`packed` is a handle, or what the outer hook returned in a tuple, or a tensor with its version."""
    if type(packed) is _SavedWrapper:
        return packed.read()
    if len(packed) == _HANDLE_LENGTH:
        return _read(*packed)
    if outer:
        return outer(packed[0])
    tensor, version = packed
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} went from version {version} to {tensor._version}"
        )
    return tensor


def _read(
    record: ShardedParameter, shape: tuple[int, ...], strides: tuple[int, ...], offset: int, cast: torch.dtype | None
) -> Tensor:
    group = record.group
    if group is None or group is not record.ledger.current:
        values = _fetch(record)
        first = values.storage_offset()
    else:
        values = group.gathered[record.buffer]
        first = record.offset
    if cast:
        return (
            values.as_strided(record.shape, record.strides, first)
            .to(cast, copy=True)
            .as_strided(shape, strides, offset)
        )
    values = values.as_strided(shape, strides, first + offset)
    if shape == record.shape and strides == record.strides and internals.in_custom_backward():
        return _SavedParameter.of(values, record.param)
    return values


def _fetch(record: ShardedParameter) -> Tensor:
    group = record.group
    if group and not record.ledger.depth and internals.in_backward():
        group.policy.join_backward()
    if group and record.ledger.depth:
        coordinator_of(record.ledger).fetch(group)
        return group.gathered[record.buffer].narrow(0, record.offset, record.numel)
    with using([record]):
        return record.values()


def start_handles(ledger: Ledger, policy: Policy) -> bool:
    """Set the hooks if that is possible and useful. If it returns True, they must be taken off with `stop_handles`."""
    try:
        pack, unpack = internals.active_saved_tensor_hooks() or (None, None)
    except LookupError:
        return False
    if internals.is_checkpoint_hook(pack):  # It saves nothing, and counts what it sees.
        return False
    internals.push_saved_tensor_hooks(
        functools.partial(_pack, pack, ledger, policy), functools.partial(_unpack, unpack)
    )
    return True


stop_handles = internals.pop_saved_tensor_hooks


def without_handles(disable: Callable[[str], Iterator[None]], error_message: str) -> Iterator[None]:
    """`torch.func` refuses to run under saved-tensor hooks, so ours come off for it. What it saves then stays whole."""
    lifted = []
    with contextlib.suppress(LookupError):
        while (hooks := internals.active_saved_tensor_hooks()) and getattr(hooks[0], "func", None) is _pack:
            lifted.append(hooks)
            stop_handles()
    try:
        yield from disable(error_message)
    finally:
        for hooks in reversed(lifted):
            internals.push_saved_tensor_hooks(*hooks)


def hide_from_compiler() -> None:
    """An eager operation between two compiled graphs calls `_pack`, and traced storages never compare equal."""
    for function in (_pack, _handle_of_weight, _handle_of_cast, _handle_of_detached, internals.cast_from_alias_of):
        internals.never_compile(function)
    internals.never_compile(record_of)
