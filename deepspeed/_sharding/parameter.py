"""The one record of a parameter: where its values are, and which state it is in.

The client's `Parameter` keeps its identity for good. It is the leaf that gradients reach, and the `ds_*` attributes
that clients read are derived from its record. While it is sharded it is a *placeholder*: it has a class that sends
every use to dispatch.py, and its data is a blank (blanks.py).

A forward never computes with a sharded `Parameter`. It computes with an *alias*, a tensor on the gathered memory whose
gradient flows to the `Parameter`. Resharding lets go of the alias and leaves its memory alone. So whoever still holds
it, such as autograd or a hook, still has the right values, and nobody needs to find out who that is.

                       link                              show
        UNSHARDED  <---------  SHARDED  <---  PENDING  --------->  GATHERED
                   --------->           --->           <---------
                      unlink      ^     receive           hide
                                  |
                               NEWBORN              PERSISTENT  <---->  ARRIVING

Parameter groups link and unlink (group.py). Explicit gathers make the other changes on the first line (explicit.py).
"""

import copyreg
import enum
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from deepspeed._paths import pickled_as
from deepspeed._utils.torch_internals import (
    differentiable_alias,
    get_data,
    making_aliases,
    move_to_own_memory,
    own_storage,
    plain_tensor_ops,
    referent,
    set_data,
    unrecorded,
)

from .blanks import make_blank
from .buffer import FlatBuffer
from .claims import checksum
from .ledger import Ledger
from .mesh import STAGES, Mesh
from .offload.placement import Offload

_Class = TypeVar("_Class", bound=type)
_OUR_ATTRIBUTES = (
    "_ds_record",
    "__reduce_ex__",
    "partition_numel",
    "all_gather",
    "all_gather_coalesced",
    "partition",
    "param_idx_in_group",
)
_ids = itertools.count()


@pickled_as("deepspeed.runtime.zero.partition_parameters")
class ZeroParamStatus(enum.Enum):
    """A stage-3 parameter's `ds_status`: whether it is gathered, only sharded, or on its way."""

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class State(enum.Enum):
    NEWBORN = "full, because its module may still be initialising it"
    SHARDED = "partitioned across ranks"
    UNSHARDED = "gathered for a running forward or backward"
    GATHERED = "gathered by the program"
    PENDING = "partitioned across ranks, with an edit that the ranks have yet to agree on"
    PERSISTENT = "full on every rank"
    ARRIVING = "full on every rank, once the gather that follows an update has ended"


# In these states the `Parameter` is a placeholder.
_HIDDEN = (State.SHARDED, State.UNSHARDED, State.PENDING)


class Trainer(Protocol):
    """What trains a parameter. It is always the facade of an engine."""

    def rehook(self, record: "ShardedParameter") -> None: ...

    def drop_gradient(self, record: "ShardedParameter", set_to_none: bool) -> None: ...

    def yields(self, record: "ShardedParameter", is_wanted: bool) -> bool: ...

    def release(self, record: "ShardedParameter") -> None: ...

    def retire(self) -> None: ...


class Variant:
    """The base of the classes that a parameter, or an alias, has for as long as it is in some state."""

    __slots__ = ()
    own_class: type
    _ds_record: "ShardedParameter"

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Code that makes a new object with `type(param)(...)` means the parameter's own class."""
        return cls.own_class(*args, **kwargs)

    def __hash__(self) -> int:
        """An alias finds its parameter's entry in a dict."""
        return id(self._ds_record.param)


_behaviours: dict[State, type] = {}


def behaviour_in(state: State) -> Callable[[_Class], _Class]:
    """Register the `Variant` for a state. The variants call into the layers above this one, so they live there."""

    def register(behaviour: _Class) -> _Class:
        _behaviours[state] = behaviour
        return behaviour

    return register


@functools.cache
def variant_class(state: State, own_class: type) -> type:
    meta = _variant_metaclass(type(own_class))
    return meta(own_class.__name__, (_behaviours[state], own_class), {"own_class": own_class})


@functools.cache
def _variant_metaclass(own_metaclass: type) -> type:
    """torch's handle for a shared tensor names the tensor's class, so a variant is pickled as its own class."""
    meta = type("VariantMeta", (own_metaclass,), {})
    copyreg.pickle(meta, lambda variant: (operator.getitem, ((vars(variant)["own_class"],), 0)))
    return meta


class ShardedParameter:
    """This rank owns elements `start` to `stop` of the flattened parameter, and `shard` is their only lasting copy.

    A new record has no place. Follow the constructor with `place` or `place_alone`.
    """

    buffer: FlatBuffer
    index: int  # Among the buffer's members.
    offset: int  # Of the parameter's first element in the full buffer.
    start: int
    stop: int
    position: int  # Of element `start` in the buffer's shard.
    shard: Tensor
    full: Tensor | None  # The flattened values of a persistent parameter. `shard` is a view of them.

    def __init__(self, param: Tensor, ledger: Ledger, name: str) -> None:
        self.param = param
        self.ledger = ledger
        self.name = name
        self.key = ledger.register(self)
        self.own_class = type(param)
        self._alias_class = variant_class(State.UNSHARDED, self.own_class)
        self._placeholder_class = variant_class(State.SHARDED, self.own_class)
        self.describe(param.shape, param.dtype)
        self.state = State.NEWBORN
        self.group: Any = None  # The `ParameterGroup` that gathers it, if it is sharded and packed.
        self.trainer: Trainer | None = None
        self.places: list[tuple[dict[str, Any], str]] = []  # Each `module._parameters` that holds it, with the name.
        self.alias: Any = None
        self.pins = 0  # The number of explicit gathers that are open on it.
        self.partitioned = False  # It has the attributes of stage 3.
        self.unloaded = False  # Its initialisation was skipped, and nothing has filled it since.
        self.touched = False  # The program may have written to the gathered values in a way that no version shows.
        self.untouched: Tensor | None = None  # The checksum of the values before a forward touched them, if known.
        self.is_channels_last = False  # The program gave it in that memory format.
        self.swapped = False  # A forward has assigned its `.data`, so what that saved may not be in the shards later.
        self.retained = False  # A saved-tensor hook may hold the `Parameter` itself, so the values stay under it.
        self.version = 0  # The parameter's version when its values were last known to be unedited.
        self.shard_may_differ = False  # The program has had the shard to write to since the values were last gathered.
        self._aliases: list[weakref.ref[Tensor]] = []
        self._pending: Tensor | None = None
        self._lent: list[weakref.ref[torch.UntypedStorage]] = []
        vars(param).update(_ds_record=self, __reduce_ex__=functools.partial(_pickle_plain, param))

    # Where it lies.

    def describe(self, shape: Iterable[int], dtype: torch.dtype) -> None:
        self.shape = torch.Size(shape)
        self.dtype = dtype
        self.numel = self.shape.numel()
        self.strides = torch.empty(self.shape, device="meta").stride()
        self._blank: Tensor | None = None

    def place(self, buffer: FlatBuffer, index: int) -> None:
        self.buffer = buffer
        self.index = index
        self.group = None
        self.offset = buffer.layout.offsets[index]
        self.start, self.stop, self.position = buffer.layout.owned(index, buffer.rank)
        self.shard = buffer.shard.narrow(0, self.position, self.stop - self.start)
        self.full = None if buffer.full is None else buffer.full.narrow(0, self.offset, self.numel)

    def place_alone(self, mesh: Mesh, offload: Offload | None) -> None:
        """Move it to an empty sharded buffer of its own."""
        with torch.inference_mode(False):
            self.place(FlatBuffer([self.numel], self.dtype, mesh, STAGES[3], offload, packed=False), 0)
        self.expose()

    def is_hosted(self, offload: Offload) -> bool:
        """Whether this rank's range is updated on the host."""
        return offload.hosts(self.buffer.layout, self.buffer.rank, self.position)

    def expose(self) -> None:
        """Give the parameter the attributes of stage 3. Having `ds_id` is how clients tell that it needs a gather."""
        self.partitioned = True
        attributes = vars(self.param)
        attributes.setdefault("ds_id", next(_ids))
        attributes.update(
            ds_numel=self.numel,
            ds_shape=self.shape,
            ds_tensor=client_methods["ds_tensor"](self),
            ds_persist=self.full is not None,
            ds_status=ZeroParamStatus.AVAILABLE,  # A placeholder's class overrides this.
            ds_active_sub_modules=set(),
            ds_process_group=self.buffer.transport.group,
            partition_numel=lambda: -(-self.numel // self.buffer.transport.size),
            all_gather=functools.partial(client_methods["all_gather"], self.param),
            all_gather_coalesced=client_methods["all_gather_coalesced"],
            partition=functools.partial(client_methods["partition"], self.param),
        )

    def forget(self, values: Tensor) -> None:
        """Leave the parameter a plain one, with these values."""
        self._set(self.own_class, values)
        for name in added_names(self.param):
            del vars(self.param)[name]

    # Changes of state.

    def link(self, values: Tensor) -> None:
        """Put an alias of the gathered values in the modules. The caller is inside `making_aliases()`.

        The values go under the `Parameter` too, for a kernel that is handed it from a list that the model keeps.
        """
        param = self.param
        set_data(param, values)
        # Where the program has kept an earlier alias, a kernel that is handed it must find the current values too.
        references = self._aliases
        self._aliases = []
        for reference in references:
            if (kept := referent(reference)) is not None:
                set_data(kept, values)
                self._aliases.append(reference)
        alias = self.alias = differentiable_alias(param)
        self._aliases.append(weakref.ref(alias))
        alias.__dict__ = param.__dict__
        alias.__class__ = self._alias_class
        self.state = State.UNSHARDED
        self.version = param._version
        for table, name in self.places:
            if table.get(name) is param:
                table[name] = alias

    def unlink(self) -> Tensor | None:
        """Put the `Parameter` back, and return the values if they may have been edited. Call under plain operations.

        The alias becomes a placeholder too, so a program that has kept it goes on seeing the current values.
        """
        alias = self.alias
        has_new_version = alias._version or self.param._version != self.version
        edited = self.touched or has_new_version
        if has_new_version or self.swapped:
            self.untouched = None
        object.__setattr__(alias, "__class__", self._placeholder_class)
        self.alias = None
        self.state = State.SHARDED
        self.touched = False
        for table, name in self.places:
            if table.get(name) is alias:
                table[name] = self.param
            elif table.get(name) is not self.param:
                self.ledger.displaced.append(self)
        return get_data(alias) if edited else None

    def touch(self) -> None:
        """The program is about to get memory through which it can write to the gathered values unseen."""
        if self.state is State.UNSHARDED and not self.touched:
            self.untouched = unrecorded(checksum)(self.values())
        self.touched = True

    def restore_places(self) -> None:
        """`functional_call` takes an alias out of its module, and may put it back after it has been unlinked."""
        for table, name in self.places:
            if table.get(name) is not self.alias and record_of(table.get(name)) is self:
                table[name] = self.param

    def receive(self, values: Tensor) -> None:
        """Hold values that were gathered outside the plan."""
        self._require(State.SHARDED)
        self.state = State.PENDING
        self._pending = values
        self.touched = False
        self.shard_may_differ = False

    def show(self, values: Tensor | None = None) -> None:
        """Make the `Parameter` itself full, with the pending values or with those given."""
        self._set(variant_class(State.GATHERED, self.own_class), self._pending if values is None else values)
        self.state = State.GATHERED
        self._pending = None
        self.note_version()

    def hide(self) -> None:
        """Make the `Parameter` a placeholder again, but hold its values until their edits are stored."""
        self._require(State.GATHERED)
        values = self.values()
        self.touched |= self.note_version()
        self.reshard()
        self.state = State.PENDING
        self._pending = values

    def reshard(self) -> None:
        """Keep nothing but the shard."""
        self.param.__class__ = self._placeholder_class
        self.state = State.SHARDED
        self._pending = None
        with plain_tensor_ops():
            self.blank()

    def blank(self) -> None:
        """Take the values from under a placeholder. Call under plain operations."""
        if self.retained:
            return
        if self._blank is None:
            self._blank = make_blank(self)
        set_data(self.param, self._blank)

    def persist(self) -> None:
        """Point the `Parameter` at its place in the replicated buffer."""
        assert self.full is not None
        self._set(self.own_class, self.lend(self.full.view(self.shape)))
        self.state = State.PERSISTENT

    def _set(self, cls: type, values: Tensor | None) -> None:
        assert values is not None
        self.param.__class__ = cls
        with plain_tensor_ops():
            set_data(self.param, values)

    def _require(self, state: State) -> None:
        if self.state is not state:
            raise RuntimeError(f"{self.name} should be {state.value}, but it is {self.state.value}")

    # Its values.

    @property
    def is_hidden(self) -> bool:
        return self.state in _HIDDEN

    @property
    def requires_grad(self) -> bool:
        with plain_tensor_ops():
            return self.param.requires_grad

    def note_format(self, values: Tensor) -> None:
        self.is_channels_last |= values.dim() in (4, 5) and values.stride(1) == 1 and values.stride() != self.strides

    def note_version(self) -> bool:
        """Whether the `Parameter` was changed in place since the last call."""
        with plain_tensor_ops():
            version = self.param._version
        changed = version != self.version
        self.version = version
        return changed

    def values(self) -> Tensor:
        """The full values, in any state but SHARDED."""
        if self._pending is not None:
            return self._pending
        with plain_tensor_ops():
            return get_data(self.param)

    def new_alias(self, values: Tensor | None = None) -> Tensor:
        """An alias for one operation, which is in no module. Without `values` it serves only to name the leaf."""
        with making_aliases():
            alias = differentiable_alias(self.param)
            if values is not None:
                set_data(alias, values)
        alias.__dict__ = self.param.__dict__
        alias.__class__ = self._alias_class
        return alias

    def lend(self, values: Tensor) -> Tensor:
        """The same memory under a storage of its own, which lives for as long as the program has a view of it.

        Such a storage also keeps `torch.save` from writing the parameter's neighbours in the buffer.
        """
        lent = own_storage(values)
        self._lent = [reference for reference in self._lent if referent(reference) is not None]
        self._lent.append(weakref.ref(lent.untyped_storage()))
        return lent

    def lent_storages(self) -> list[torch.UntypedStorage]:
        """Those results of `lend` through which the program could still write."""
        return [storage for reference in self._lent if (storage := referent(reference)) is not None]

    def keep(self, values: Tensor) -> None:
        """Store this rank's part of the parameter's full values."""
        if self.full is None:
            self.buffer.wait_for_copies()
            self.shard.copy_(values.reshape(-1)[self.start : self.stop])
        elif values.data_ptr() != self.full.data_ptr() or not values.is_contiguous():
            self.ledger.wait_for_weights()
            if self.was_replaced():
                spare(self.lent_storages(), self)
                self._lent = []
            self.full.copy_(values.contiguous().view(-1))
        self.mark_written()

    def mark_written(self) -> None:
        """Call this after a write to `shard` or `full`, which puts all other copies out of date."""
        self.unloaded = False
        self.shard_may_differ = True
        self.buffer.writes += 1
        self.ledger.stale = True
        self.ledger.note_write(self.key)

    def was_replaced(self) -> bool:
        """Whether `.data` of a persistent parameter has been pointed at other memory."""
        assert self.full is not None
        param = self.param
        with plain_tensor_ops():
            return param.data_ptr() != self.full.data_ptr() or param.shape != self.shape or not param.is_contiguous()


# The methods that clients call on a stage-3 parameter, and what makes its `ds_tensor`. The layers above supply them.
client_methods: dict[str, Callable[..., Any]] = {}


def record_of(param: object) -> ShardedParameter | None:
    """The record of a parameter, or of an alias of one."""
    record = getattr(param, "_ds_record", None)
    # Clients copy `__dict__` from one parameter to another, so having the attribute proves nothing.
    if record is not None and (record.param is param or isinstance(param, Variant)):
        return record
    return None


def records_of(params: Iterable[object]) -> list[ShardedParameter]:
    """Each record once, in an order that all ranks share, even if the parameters came from a set."""
    return sorted({record for record in map(record_of, params) if record}, key=lambda record: record.key)


def original_of(tensor: Any) -> Any:
    """The client's `Parameter` for an alias, and anything else as it is."""
    return tensor._ds_record.param if isinstance(tensor, Variant) else tensor


def shape_of(param: Tensor) -> torch.Size:
    """The true shape, also of a placeholder."""
    record = record_of(param)
    return record.shape if record and record.is_hidden else param.shape


def numel_of(param: Tensor) -> int:
    return shape_of(param).numel()


def read_full(records: Iterable[ShardedParameter]) -> dict[ShardedParameter, Tensor]:
    """Collective. The values that the shards of sharded parameters hold, each in memory of its own."""
    by_buffer: dict[FlatBuffer, list[ShardedParameter]] = {}
    for record in records:
        by_buffer.setdefault(record.buffer, []).append(record)
    found = {}
    with torch.inference_mode(False):
        for buffer, members in by_buffer.items():
            for record, values in zip(members, buffer.read([record.index for record in members]), strict=True):
                if record.unloaded and record.dtype.is_floating_point:
                    values.fill_(torch.nan)
                found[record] = values.view(record.shape)
    return found


def full_values(params: Iterable[Tensor]) -> list[Tensor]:
    """The full values of any parameters, after a flush. It is collective for those that are sharded."""
    records = [(param, record_of(param)) for param in params]
    read = read_full(record for _, record in records if record and record.state is State.SHARDED)
    values = []
    for param, record in records:
        if record is None:
            values.append(param.data)
        else:
            values.append(read[record] if record in read else record.values())
    return values


def check_loaded(records: Iterable[ShardedParameter]) -> None:
    if names := [record.name for record in records if record.unloaded]:
        raise RuntimeError(
            f"{len(names)} weight(s) were made under zero.Init(skip_init=True) and never loaded: "
            f"{', '.join(names[:8])}{', ...' if len(names) > 8 else ''}. Fill them with "
            "deepspeed.zero.load_pretrained(), or inside GatheredParameters(params, modifier_rank=0)."
        )


def spare(storages: Iterable[torch.UntypedStorage], record: ShardedParameter) -> None:
    """The program may still have the `.data` that it replaced, to put it back later. That keeps the old values."""
    if not all([move_to_own_memory(storage) for storage in storages]):
        raise RuntimeError(
            f"{record.name}.data was replaced while the program still holds the old one, which would now be "
            "overwritten. Keep `param.data.clone()` instead, or upgrade torch."
        )


def sharded_error(record: ShardedParameter, verb: str) -> RuntimeError:
    return RuntimeError(
        f"{record.name} (shape {tuple(record.shape)}) is partitioned across ranks by ZeRO-3, so it cannot be {verb} "
        "here. Do this inside `with deepspeed.zero.GatheredParameters(params):` on every rank, or save the model with "
        "engine.save_16bit_model() or engine.save_checkpoint()."
    )


def added_names(param: Tensor) -> list[str]:
    """The attributes that the core has given to a parameter."""
    return [name for name in vars(param) if name in _OUR_ATTRIBUTES or name.startswith("ds_")]


def _pickle_plain(param: Tensor, protocol: int) -> Any:
    """A saved parameter carries its values and the client's attributes, but no part of the engine."""
    record = vars(param)["_ds_record"]
    record.ledger.wait_for_weights()
    added = added_names(param)
    is_here = record.state not in (State.SHARDED, State.PENDING)
    # `torch.save` keeps every tensor until it has seen the last, and the device may have no room for them all.
    values = record.values() if is_here else param.detach().to("cpu", copy=True)
    plain = torch.nn.Parameter(values, record.requires_grad)
    vars(plain).update({name: value for name, value in vars(param).items() if name not in added})
    return plain.__reduce_ex__(protocol)
