"""What a stage-3 parameter does when it is used: metadata passes, and a real use fetches the values.

Between passes a placeholder reports the shape (0,), which is how clients recognise it. Inside a pass or `zero.Init`,
where the model's own code runs, it reports its true shape.

    operation                placeholder between passes     placeholder in a pass        in an explicit gather
    on the object            acts on the Parameter          the same                     the same
    shape                    (0,)                           the true shape               the true shape
    .data, detach()          a `Detached`                   the values, marked touched   the values, marked touched
    storage                  raises                         the values                   the values
    anything else            `use`: fetches for the call    `use`: through the plan      `use`: on an alias

A parameter is *touched* if the program may have written to its values in a way that moves no version.

This is the slow path. A forward that reads `self.weight` gets an alias, which torch treats as any other tensor.
"""

import contextlib
import contextvars
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from deepspeed._utils.torch_internals import (
    become,
    get_data,
    has_storage,
    hooks_may_keep_tensors,
    in_backward,
    make_subclass,
    making_aliases,
    no_torch_function,
    plain_tensor_ops,
    set_data,
    share_storage,
    unrecorded,
    without_dynamo,
)

from .access import using
from .coordinator import coordinator_of
from .parameter import ShardedParameter, State, Variant, ZeroParamStatus, behaviour_in, original_of, sharded_error

# These concern the `Parameter` as an object, so no alias can stand in for it.
_PERSONAL = frozenset(
    """__delete__ __dir__ __get__ __hash__ __set__ _is_view register_hook register_post_accumulate_grad_hook
    requires_grad_ retain_grad""".split()  # noqa: SIM905
)
# These need no values.
_METADATA = frozenset(
    """_has_compatible_shallow_copy_type element_size get_device is_complex is_conj is_floating_point is_inference
    is_neg is_pinned is_shared is_signed new new_empty new_full new_ones new_tensor new_zeros
    result_type""".split()  # noqa: SIM905
)
# The beginnings of the names, in _METADATA, for which torch would heed the mark on a blank.
_READ_A_BLANK = ("is_neg", "is_pinned", "new")
_SIZES = frozenset({"__len__", "dim", "nbytes", "ndim", "ndimension", "nelement", "numel", "shape", "size"})
_STRIDES = frozenset({"is_contiguous", "storage_offset", "stride"})
_VALUE_PROPERTIES = frozenset({"H", "T", "data", "imag", "mH", "mT", "real"})
CONVERSIONS = frozenset({"bfloat16", "contiguous", "cpu", "cuda", "double", "float", "half", "to", "type", "type_as"})
_COPIES = frozenset({"__deepcopy__", "__reduce_ex__", "_typed_storage", "storage", "untyped_storage"})
# These change which memory a gathered `Parameter` lies on.
_REBINDS = frozenset({"detach_", "resize_", "resize_as_", "set_", "share_memory_"})
# These hand out memory that can be written without a change of any version that we watch.
_EXPOSING = (
    _COPIES | _REBINDS | {"__array__", "__cuda_array_interface__", "__dlpack__", "data", "data_ptr", "detach", "numpy"}
)
# These name parameters as the leaves of a graph, and then run the model's own code.
_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward)
# The functions with which layers commonly read a weight. None returns a view of it, or writes to it unseen.
_COMPUTATIONS = frozenset(
    {functional.linear, functional.embedding, functional.layer_norm, functional.rms_norm, functional.conv1d}
    | {functional.conv2d, torch.addmm, torch.bmm, torch.matmul, Tensor.add, Tensor.mul, Tensor.matmul}
)
NEEDS_NO_VALUES = _PERSONAL | _METADATA | _SIZES | _STRIDES
_shapes_are_true = contextvars.ContextVar("shapes_are_true", default=False)


@contextlib.contextmanager
def true_shapes() -> Iterator[None]:
    """Placeholders report their true shapes, for code of the model's own that runs between passes."""
    token = _shapes_are_true.set(True)
    try:
        yield
    finally:
        _shapes_are_true.reset(token)


class Detached(Tensor):
    """What a placeholder gives outside a pass for `.data` or `detach()`. It fetches the values on use.

    The result of `detach()`, and so an entry of `state_dict()`, has the true shape, which a saver needs. Underneath it
    is a meta tensor, so the few functions of torch that never ask a subclass, such as `other.data = this`, fail.
    """

    record: ShardedParameter
    has_true_shape: bool
    addressed: Tensor  # It keeps the values here for a caller that has been given their address.

    @staticmethod
    def of(record: ShardedParameter, has_true_shape: bool) -> "Detached":
        detached = make_subclass(Detached, torch.empty(0, dtype=record.dtype, device="meta"))
        detached.record = record
        detached.has_true_shape = has_true_shape
        _data_in_use.setdefault(record, weakref.WeakValueDictionary())[id(detached)] = detached
        return detached

    def __deepcopy__(self, memo: dict) -> Tensor:
        return _full_copy(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`torch.save` keeps every tensor until it has seen the last, and the device may have no room for them all."""
        return self.to("cpu", copy=True).__reduce_ex__(protocol)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return _describe(self.record)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise sharded_error(
            next(each.record for each in tree_leaves((args, kwargs)) if isinstance(each, cls)), "copied"
        )


_data_in_use: "weakref.WeakKeyDictionary[ShardedParameter, weakref.WeakValueDictionary[int, Detached]]" = (
    weakref.WeakKeyDictionary()
)


class _DistantStorage:
    """The storage of a `Detached`. Savers ask for its size and address on every rank, to find tied weights."""

    def __init__(self, detached: Detached) -> None:
        self._detached = detached
        self.device = detached.record.ledger.device

    def nbytes(self) -> int:
        return self._detached.nbytes

    size = __len__ = nbytes

    def data_ptr(self) -> int:
        """While the values are elsewhere, this only tells one parameter from another."""
        record = self._detached.record
        return id(record) if record.state is State.SHARDED else record.values().data_ptr()

    def __getattr__(self, name: str) -> Any:
        return getattr(use(data_of, (self._detached,), {}).untyped_storage(), name)


class _Stage3(Variant):
    __slots__ = ()

    @property
    def ds_tensor(self) -> Tensor:
        """This rank's range (shards.py). A kernel that is handed it may write to it unseen."""
        shard = vars(self)["ds_tensor"]
        shard.expect_writes()
        return shard

    @ds_tensor.setter
    def ds_tensor(self, values: Tensor) -> None:
        vars(self)["ds_tensor"].assign(values)


@behaviour_in(State.SHARDED)
class Placeholder(_Stage3):
    """A `Parameter` whose values are elsewhere, or an alias whose time is over."""

    __slots__ = ()

    def __repr__(self) -> str:
        return _describe(self._ds_record)

    def __deepcopy__(self, memo: dict) -> Any:
        record = self._ds_record
        builders = record.ledger.builders
        if record.unloaded and builders:
            values = torch.empty(record.shape, dtype=record.dtype, device=record.ledger.device)
        else:
            values = _full_copy(record.param)
        copy = memo[id(self)] = torch.nn.Parameter(values, record.requires_grad)
        if builders:
            builders[-1].adopt_copy(copy, record.name)
        return copy

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """torch's own asks no class. `register_parametrization` calls it."""
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            raise sharded_error(self._ds_record, "pointed at other memory")
        _assign(self, args[0])  # type: ignore[arg-type]
        return self

    @property
    def ds_status(self) -> ZeroParamStatus:
        if self._ds_record.state in (State.SHARDED, State.PENDING):
            return ZeroParamStatus.NOT_AVAILABLE
        return ZeroParamStatus.AVAILABLE

    @ds_status.setter
    def ds_status(self, status: ZeroParamStatus) -> None:
        """Clients assign the status that they expect after their own gather or release. The record knows it anyway."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(func, args, kwargs or {})


@behaviour_in(State.GATHERED)
class Gathered(_Stage3):
    """A `Parameter` inside an explicit gather. Autograd gets an alias of it, which keeps its values afterwards."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Generation comes this way for every weight and token. It builds no graph, so it needs no alias.
        is_ordinary = len(types) == 1 and cls.own_class.__torch_function__ is no_torch_function  # type: ignore[attr-defined]
        if is_ordinary and not torch.is_grad_enabled() and func in _COMPUTATIONS and not hooks_may_keep_tensors():
            with plain_tensor_ops():
                return func(*args, **(kwargs or {}))
        return _dispatch(func, args, kwargs or {})


def _of_the_parameter(name: str) -> property:
    def get(alias: Any) -> Any:
        return getattr(alias._ds_record.param, name)

    def assign(alias: Any, value: Any) -> None:
        setattr(alias._ds_record.param, name, value)

    return property(get, assign)


@behaviour_in(State.UNSHARDED)
class Alias(_Stage3):
    """The tensor with which a forward computes. What concerns the leaf goes to the `Parameter`."""

    __slots__ = ()
    is_leaf = True
    grad_fn = None
    grad = _of_the_parameter("grad")
    grad_dtype = _of_the_parameter("grad_dtype")
    register_hook = _of_the_parameter("register_hook")
    register_post_accumulate_grad_hook = _of_the_parameter("register_post_accumulate_grad_hook")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":  # A property would also take over the reading, which the compiler cannot trace.
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        self._ds_record.param.requires_grad_(requires_grad)
        return self

    def retain_grad(self) -> None:
        """A leaf retains its gradient anyway."""

    @property
    def data(self) -> Tensor:
        if torch.compiler.is_compiling():  # A compiled edit of this moves the alias's version.
            return self.detach()  # type: ignore[attr-defined]
        record = self._ds_record
        record.touch()
        return record.lend(get_data(self))  # type: ignore[arg-type]

    @data.setter
    def data(self, values: Tensor) -> None:
        _assign(self, values)  # type: ignore[arg-type]


def _describe(record: ShardedParameter) -> str:
    return f"<{record.name}: shape {tuple(record.shape)}, {record.dtype}, partitioned by ZeRO-3>"


@unrecorded
def meta_like(record: ShardedParameter) -> Tensor:
    shape = record.shape if record.state is State.SHARDED else record.values().shape
    return torch.empty(shape, dtype=record.dtype, device="meta")


@unrecorded
def _empty_like(record: ShardedParameter) -> Tensor:
    dtype = record.dtype if record.state is State.SHARDED else record.values().dtype
    return torch.empty(0, dtype=dtype, device=record.ledger.device)


def standing_for(value: object) -> ShardedParameter | None:
    """The record behind a stage-3 parameter, an alias or a `Detached`."""
    if isinstance(value, Detached):
        return value.record
    return value._ds_record if isinstance(value, _Stage3) else None


def _as_probe(value: Any) -> Any:
    """An argument of which only the dtype and the device count."""
    record = standing_for(value)
    return value if record is None else _empty_like(record)


def in_pass(record: ShardedParameter) -> bool:
    return record.ledger.depth > 0 or in_backward()


def name_of(func: Any) -> str:
    """The name of a function, or that of the property that is read if it concerns the values or the shape."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        attribute = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
        if attribute in _VALUE_PROPERTIES or attribute in _SIZES or attribute in _EXPOSING:
            return attribute
    elif name == "__set__" and getattr(func.__self__, "__name__", "") == "data":
        return "data="
    return name


def _dispatch(func: Any, args: tuple, kwargs: dict) -> Any:
    # Shutting the compiler out imports it, which takes seconds. Until someone else has, it cannot be tracing.
    route = _route_eagerly if "torch._dynamo" in sys.modules else _route
    return route(func, args, kwargs)


def _route(func: Any, args: tuple, kwargs: dict) -> Any:
    name = name_of(func)
    record = standing_for(args[0]) if args else None
    if name == "data=":
        return _assign(*args)
    if func in _AUTOGRAD:
        return func(*tree_map(_as_leaf, args), **tree_map(_as_leaf, kwargs))
    if name in _PERSONAL and record:
        return _call_on_object(record, name, func, args, kwargs)
    if name in _METADATA:
        args = tuple(_as_probe(each) if isinstance(each, Detached) else each for each in args)
        if name.startswith(_READ_A_BLANK) and isinstance(args[0], Placeholder):
            args = (_as_probe(args[0]), *args[1:])
        with plain_tensor_ops():
            return func(*args, **kwargs)
    if record is None:
        if name in ("to", "type_as"):
            return func(args[0], *map(_as_probe, args[1:]), **kwargs)
        return use(func, args, kwargs)
    if name == "__eq__" and isinstance(args[1], Variant) and args[0] is not args[1] and standing_for(args[1]) is record:
        return True  # A dict or a list is looking for the parameter with its alias.
    if record.is_hidden:
        return _call_on_placeholder(record, name, func, args, kwargs)
    return _call_on_full(record, name, func, args, kwargs)


_route_eagerly = without_dynamo(_route)


def _as_leaf(value: Any) -> Any:
    """An alias gets past the dispatch, and torch_patches.py turns it into the leaf again for autograd's engine."""
    return value._ds_record.new_alias() if isinstance(value, Placeholder | Gathered) else value


def _call_on_object(record: ShardedParameter, name: str, func: Any, args: tuple, kwargs: dict) -> Any:
    first = original_of(args[0])
    if isinstance(first, Detached) and name not in ("__delete__", "__hash__", "__set__", "requires_grad_"):
        first = _empty_like(record)  # It has the right device, which the meta tensor underneath has not.
    with plain_tensor_ops():
        result = func(first, *args[1:], **kwargs)
        outdated = record.alias is not None and record.alias.requires_grad != record.param.requires_grad
    if outdated:  # The parameter was frozen or unfrozen in the middle of a forward.
        with making_aliases():
            values = record.values()
            edited = record.unlink() is not None
            record.link(values)
            record.touched = edited
    return args[0] if result is first else result


def _call_on_full(record: ShardedParameter, name: str, func: Any, args: tuple, kwargs: dict) -> Any:
    if isinstance(args[0], Detached) or not (name in _EXPOSING or name in NEEDS_NO_VALUES or name == "__repr__"):
        return use(func, args, kwargs)
    if name in _EXPOSING:
        record.touch()
    if name == "data" and record.state is State.GATHERED:
        return record.lend(record.values())
    with plain_tensor_ops():
        return func(record.param, *args[1:], **kwargs)


def _call_on_placeholder(record: ShardedParameter, name: str, func: Any, args: tuple, kwargs: dict) -> Any:
    first = args[0]
    is_in_pass = in_pass(record)
    at_work = is_in_pass or bool(record.ledger.builders) or _shapes_are_true.get()
    is_entry = getattr(first, "has_true_shape", False)
    if name in _SIZES or (name in _STRIDES and (is_entry or not at_work)):
        like = meta_like(record) if at_work or is_entry else _empty_like(record)
        return func(like, *args[1:], **kwargs)
    if name in ("data", "detach") and not is_in_pass:
        return Detached.of(record, is_entry or name == "detach")
    if name == "untyped_storage" and is_entry and not is_in_pass:
        return _DistantStorage(first)
    if name in ("data_ptr", "storage", "_typed_storage") and is_entry:
        first.addressed = use(data_of, (first,), {})
        return func(first.addressed)
    if name == "data_ptr" and not record.ledger.depth:
        with plain_tensor_ops():  # The blank's address only tells one parameter from another.
            return 0 if isinstance(first, Detached) else record.param.untyped_storage().data_ptr()
    if name == "copy_" and standing_for(args[1]) is record:
        return first
    if name in CONVERSIONS and kwargs.get("memory_format") not in (torch.channels_last, torch.channels_last_3d):
        probe = _empty_like(record)
        result = func(probe, *map(_as_probe, args[1:]), **kwargs)
        if result is probe:
            return first
        if not torch.is_tensor(result):
            return result
    if name in _COPIES and not record.ledger.depth:
        raise sharded_error(record, "asked for its storage")
    if name == "data_ptr" and record.group:  # A kernel will read there, perhaps after other weights were gathered.
        coordinator_of(record.ledger).usage.extend_innermost(record.group)
    if name == "data":
        return use(data_of, args, {})
    return use(func, args, kwargs)


def data_of(tensor: Tensor) -> Tensor:
    """Read `.data` through the tensor's class, since an alias notes that an edit may follow."""
    return tensor.data


def _full_copy(source: Tensor) -> Tensor:
    with torch.no_grad():
        return use(Tensor.clone, (source,), {})


def _assign(target: Tensor, values: Tensor) -> None:
    record = standing_for(target)
    source = standing_for(values)
    if source is not None and source is record:
        return
    if source is not None:
        values = _full_copy(values) if source.is_hidden else use(data_of, (values,), {})
    if record is None:
        set_data(target, values)
    elif isinstance(target, Detached):
        del _data_in_use[record][id(target)]
        become(target, values.detach())
    elif not (record.unloaded and record.ledger.builders):
        with using([record]):
            _replace_data(record, values)


def _replace_data(record: ShardedParameter, values: Tensor) -> None:
    # Whoever took `.data` before, to put it back later, keeps the old values.
    for detached in list(_data_in_use.pop(record, {}).values()):
        become(detached, record.values().clone())
    record.touched = True
    with plain_tensor_ops():
        set_data(record.param, values)
        if record.alias is not None:
            record.swapped = True
            set_data(record.alias, values)


def use(func: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """Run an operation with an alias of the full values in place of each stage-3 parameter among its arguments."""
    args = tuple(map(_as_plain_sequence, args))
    leaves, structure = tree_flatten((args, kwargs))
    found = {index: record for index, value in enumerate(leaves) if (record := standing_for(value))}
    if not found:
        raise RuntimeError(f"{func} got a parameter that ZeRO-3 has partitioned; use it inside GatheredParameters")
    for index, record in found.items():
        if record.unloaded and record.is_hidden and record.ledger.builders:
            return _skip(record, func, args or (leaves[index],), kwargs)
    name = name_of(func)
    others = [value for index, value in enumerate(leaves) if index not in found and isinstance(value, Tensor)]
    # An edit and a step of training are the same on all ranks, so they take the quick way, a collective.
    edits = is_in_place(name) and min(found) == 0
    trains = torch.is_grad_enabled() and any([other.requires_grad for other in others])
    with using(dict.fromkeys(found.values()), alone=not (edits or trains)):
        stand_ins = {index: stand_in_for(leaves[index], record) for index, record in found.items()}
        args, kwargs = tree_unflatten([stand_ins.get(index, value) for index, value in enumerate(leaves)], structure)
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            record = found[min(found)]
            if not in_pass(record) and any([not other.numel() for other in others]):
                raise sharded_error(record, "used by code that takes its shape of (0,) for true") from error
            raise
        for index, stand_in in stand_ins.items():
            if result is stand_in:
                result = leaves[index]
        for index, stand_in in stand_ins.items():
            _note_use(found[index], stand_in, name, result)
    return result


def is_in_place(name: str) -> bool:
    """Whether torch's function of that name writes to its first argument."""
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _as_plain_sequence(value: Any) -> Any:
    """torch looks for tensors in subclasses of lists and tuples too, but `tree_flatten` does not."""
    is_subclass = isinstance(value, list | tuple) and type(value) not in (list, tuple)
    return list(value) if is_subclass and any(map(standing_for, value)) else value


def stand_in_for(value: Tensor, record: ShardedParameter) -> Tensor:
    if isinstance(value, Detached):
        return record.lend(record.values())
    if record.state is State.UNSHARDED:
        if value is record.param and hooks_may_keep_tensors():
            record.retained = True
        return record.alias
    if record.state is State.GATHERED:
        if hooks_may_keep_tensors():
            record.retained = True
        return record.new_alias(record.lend(record.values()))
    return record.param


def _note_use(record: ShardedParameter, stand_in: Tensor, name: str, result: Any) -> None:
    """Note whether the operation edited the values, or returned a view through which the program could."""
    if stand_in is record.alias or stand_in is record.param:
        return  # Their versions are read when the gather ends.
    with plain_tensor_ops():
        tensors = [each for each in tree_leaves(result) if isinstance(each, Tensor) and has_storage(each)]
        escaped = any(map(functools.partial(share_storage, stand_in), tensors))
        # Collectives and fused optimizers write without moving the version. They return nothing, or a handle.
        is_empty = type(result) is tuple and not result and name not in NEEDS_NO_VALUES
        wrote_unseen = result is None or is_empty or isinstance(result, dist.Work)
        record.touched |= escaped or wrote_unseen or stand_in._version > 0 or name in _EXPOSING


def _skip(record: ShardedParameter, func: Any, args: tuple, kwargs: dict) -> Any:
    """Under `skip_init` there are no values, so writes do nothing, and anything derived is a meta tensor."""
    if is_in_place(name_of(func)):
        return args[0]
    return func(meta_like(record), *args[1:], **kwargs)
