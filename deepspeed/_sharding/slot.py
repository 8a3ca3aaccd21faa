"""The one record of a parameter. The `ds_*` attributes that clients read are derived from it."""

import enum
import functools
import itertools
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed._utils.torch_internals import (
    get_data,
    holders_of,
    move_to_own_memory,
    plain_tensor_ops,
    set_data,
    tensors_on,
)

if TYPE_CHECKING:
    from deepspeed._comm.transport import Transport

    from .bucket import Bucket
    from .flat import Flat
    from .loans import Loan
    from .schedule import Schedule

_ids = itertools.count()
# Parameters that an engine keeps as they are, with no slot, each with its schedule, a key and its transport.
replicas = WeakIdKeyDictionary()


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class Slot:
    """Where a parameter's values are.

    This rank owns elements `start` to `stop` of the flattened parameter, and `shard` is their only lasting copy.
    A resident parameter is also `whole` on every rank, with `shard` a view of that. Any other is either *bound*
    to gathered values or *released*.
    """

    flat: "Flat"
    index: int  # In the flat.
    offset: int
    start: int
    stop: int
    shard: torch.Tensor
    whole: torch.Tensor | None = None

    def __init__(self, param: torch.Tensor, schedule: "Schedule", name: str) -> None:
        self.param, self.schedule, self.name = param, schedule, name
        self.transport = schedule.transport  # Among the ranks that have this parameter: for an expert's, only some.
        self.key = schedule.register(self)
        self.own_class = type(param)
        self.describe(param)
        self.bound, self.veiled = True, False
        self.partitioned = False  # Stage 3, where clients expect the ds_* attributes.
        self.unloaded = False  # Its initialisation was skipped, and nothing has filled it since.
        self.swaps = False  # A forward has assigned `.data`, so what it saved may not be in the shards later.
        self.version = 0  # Of a resident parameter, when its edits were last noted.
        self.usual_references = sys.maxsize  # To the parameter, outside passes; unbounded if none can be autograd's.
        self.loan: Loan | None = None
        self.bucket: Bucket | None = None
        self.accumulator: Any = None  # Autograd's node, which has the bucket's hooks. The parameter holds it weakly.
        self._blank: torch.Tensor | None = None
        vars(param).update(_ds_slot=self, __reduce_ex__=functools.partial(_pickle_plain, param))

    def describe(self, values: torch.Tensor) -> None:
        self.shape, self.numel, self.dtype = values.shape, values.numel(), values.dtype
        self.strides = torch.empty(self.shape, device="meta").stride()
        self._blank = None

    def expose(self) -> None:
        """Give the parameter the attributes of stage 3. Having `ds_id` is how clients tell that it needs a gather."""
        attributes, self.partitioned = vars(self.param), True
        attributes.setdefault("ds_id", next(_ids))
        attributes.update(
            ds_numel=self.numel,
            ds_shape=self.shape,
            ds_tensor=self.shard.detach(),
            ds_persist=self.whole is not None,
            ds_status=ZeroParamStatus.AVAILABLE if self.bound else ZeroParamStatus.NOT_AVAILABLE,
            ds_active_sub_modules=set(),
            ds_process_group=self.transport.group,
            partition_numel=lambda: -(-self.numel // self.transport.size),
            all_gather=self._all_gather,
            partition=self._partition,
        )

    def forget(self) -> None:
        """Leave a bound parameter as a plain one."""
        for name in _added_names(self.param):
            del vars(self.param)[name]

    def bind(self, values: torch.Tensor | None, cls: type | None = None) -> None:
        """A veiled parameter needs no values."""
        param = self.param
        param.__class__ = cls or self.own_class
        if values is not None:
            set_data(param, values)
        self.bound, self.veiled = True, False
        if self.partitioned:
            param.ds_status = ZeroParamStatus.AVAILABLE  # type: ignore[attr-defined]

    def release(self, cls: type, referenced: bool = False) -> None:
        if self.bound:
            self.empty(referenced)
            self.veil(cls)
            self.veiled = False

    def veil(self, cls: type) -> None:
        """Release it as far as the program can tell, but leave its data on the unit's buffer."""
        self.param.__class__ = cls
        self.param.ds_status = ZeroParamStatus.NOT_AVAILABLE  # type: ignore[attr-defined]
        self.bound, self.veiled = False, True

    def empty(self, referenced: bool) -> None:
        in_graph, self.veiled = self.schedule.residency.in_graph, False
        if not self.let_go(referenced or self in in_graph):
            in_graph[self] = None

    def references(self) -> int:
        return sys.getrefcount(self.param)

    def let_go(self, referenced: bool) -> bool:
        """Drop the whole values, unless autograd may have saved the parameter itself, and will read them later.

        Autograd holds it directly, or through a saved-tensor hook, which shows as a new reference in Python.
        """
        param = self.param
        if referenced or holders_of(param) > (self.accumulator is not None):
            values = get_data(param)
            if (values.shape, values.dtype) == (self.shape, self.dtype):
                return False
        # Autograd needs the true shape to accumulate a gradient, so the data is one element, repeated.
        # It is NaN, so that code which gets past the released class cannot compute anything that looks right.
        if self._blank is None:
            value = torch.nan if self.dtype.is_floating_point else 0
            with torch.inference_mode(False):
                self._blank = torch.full((), value, dtype=self.dtype, device=self.schedule.device).expand(self.shape)
        set_data(param, self._blank)
        self.veiled = False
        return True

    def keep(self, values: torch.Tensor) -> None:
        """Store this rank's part of the parameter's whole values."""
        if self.whole is None:
            self.flat.take_turn()
            self.shard.copy_(values.reshape(-1)[self.start : self.stop])
        elif values.data_ptr() != self.whole.data_ptr() or not values.is_contiguous():
            if self.was_replaced() and tensors_on(self.whole.untyped_storage()) > 1:
                self._leave_aliases()
            self.whole.copy_(values.contiguous().view(-1))
        self.mark_written()

    def _leave_aliases(self) -> None:
        """The program still has the `.data` that it replaced, perhaps to put it back. That keeps the old values."""
        assert self.whole is not None and self.flat.whole is not None
        if (storage := self.whole.untyped_storage()) is not self.flat.whole.untyped_storage():
            if not move_to_own_memory(storage):
                raise RuntimeError(
                    f"{self.name}.data was replaced while the program still holds the old one, which would now be "
                    "overwritten. Keep `param.data.clone()` instead, or upgrade torch."
                )
            self.whole = own_storage(self.flat.whole.narrow(0, self.offset, self.numel))

    def mark_written(self) -> None:
        """Call after writing to `shard` or `whole`: gathered copies are out of date."""
        self.unloaded = False
        self.schedule.residency.stale = True

    def was_replaced(self) -> bool:
        """Whether `.data` of a resident parameter has been pointed at other memory."""
        assert self.whole is not None
        param = self.param
        return param.data_ptr() != self.whole.data_ptr() or param.shape != self.shape or not param.is_contiguous()

    def values(self) -> torch.Tensor:
        """The data of a bound parameter."""
        return get_data(self.param)

    @property
    def requires_grad(self) -> bool:
        with plain_tensor_ops():
            return self.param.requires_grad

    def _all_gather(self, param_list: Iterable[torch.Tensor] | None = None) -> None:
        slots = slots_of(param_list or [self.param])
        self.schedule.loans.borrow([slot for slot in slots if not slot.bound])

    def _partition(self, param_list: Iterable[torch.Tensor] | None = None, has_been_updated: bool = False) -> None:
        """Edits are kept whatever `has_been_updated` says."""
        slots = slots_of(param_list or [self.param])
        self.schedule.loans.give_back([slot for slot in slots if slot.loan and slot.loan.pins], None)


def own_storage(view: torch.Tensor) -> torch.Tensor:
    """The same memory under a storage of its own, so that saving one weight does not save its neighbours."""
    standard = view.dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(view)) if standard and view.numel() else view


def source_among(source: int, among: "Transport", holders: "Transport") -> int:
    """A rank of `among`, as a rank of `holders`. Those who hold another expert than it does follow their first."""
    rank = among.host.ranks[source]
    return holders.host.ranks.index(rank) if rank in holders.host.ranks else 0


def slot_of(param: object) -> Slot | None:
    slot = getattr(param, "_ds_slot", None)
    return slot if slot is not None and slot.param is param else None  # Clients copy __dict__ between parameters.


def shape_of(param: torch.Tensor) -> torch.Size:
    """Its true shape, also while it is released."""
    slot = slot_of(param)
    return slot.shape if slot and not slot.bound else param.shape


def slots_of(params: Iterable[object]) -> list[Slot]:
    """Each slot once, in an order that all ranks share, even if the parameters came from a set."""
    return sorted({slot for slot in map(slot_of, params) if slot}, key=lambda slot: slot.key)


def _added_names(param: torch.Tensor) -> list[str]:
    ours = ("_ds_slot", "__reduce_ex__", "partition_numel", "all_gather", "partition", "param_idx_in_group")
    return [name for name in vars(param) if name in ours or name.startswith("ds_")]


def _pickle_plain(param: torch.Tensor, protocol: int) -> Any:
    """A saved parameter carries its values and the client's attributes, but no part of the engine."""
    slot = slot_of(param)
    if slot and not slot.bound:
        raise sharded_error(slot, "saved")
    added = _added_names(param)
    plain = torch.nn.Parameter(get_data(param), param.requires_grad)
    vars(plain).update({name: value for name, value in vars(param).items() if name not in added})
    return plain.__reduce_ex__(protocol)


def sharded_error(slot: Slot, verb: str) -> RuntimeError:
    return RuntimeError(
        f"{slot.name} (shape {tuple(slot.shape)}) is partitioned across ranks by ZeRO-3, so it cannot be {verb} here. "
        "Do this inside `with deepspeed.zero.GatheredParameters(params):` on every rank, or save the model with "
        "engine.save_16bit_model() or engine.save_checkpoint()."
    )
