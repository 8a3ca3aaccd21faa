"""What `state_dict()` gives for a stack of experts that is divided among ranks: all of them, read on first use.

A rank reads the others' experts alone, as it does their shards (lone_reads.py), so any one rank can save the model.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from deepspeed._comm.experts import stacks
from deepspeed._utils.torch_internals import make_subclass

from .coordinator import coordinator_of
from .dispatch import is_in_place, name_of
from .ledger import Ledger, Stamp
from .lone_reads import read_alone, read_unsharded
from .packer import plain_replicas
from .parameter import record_of, shape_of

# The meta tensor underneath answers these.
_NEED_NO_VALUES = frozenset(
    """__hash__ __len__ dim dtype element_size is_complex is_floating_point layout nbytes ndim ndimension nelement numel
    requires_grad shape size""".split()  # noqa: SIM905
)
_PLACE = frozenset({"device", "is_cpu", "is_cuda", "is_meta", "is_quantized", "is_sparse"})


class AllExperts(Tensor):
    """It acts as a tensor on the host that cannot be written to. `param` has this rank's experts."""

    param: Tensor
    _read: tuple[Stamp, Tensor] | None = None

    @staticmethod
    def of(param: Tensor) -> Tensor:
        """The entry for a parameter in `stacks`. Until an engine has taken it, no other rank answers for its part."""
        if not (record_of(param) or param in plain_replicas):
            return param.detach()
        own, *rest = shape_of(param)
        shape = (own * stacks[param].parallel.size(), *rest)
        entry = make_subclass(AllExperts, torch.empty(shape, dtype=param.dtype, device="meta"))
        entry.param = param
        return entry

    def whole(self) -> Tensor:
        """The current values. They are kept, since a saver asks many questions, and may hold on to an address."""
        ledger, key = _place_of(self.param)
        if self._read is None or self._read[0] != ledger.stamp(key):
            self._read = ledger.stamp(key), _read_all(self.param)
        return self._read[1]

    def __deepcopy__(self, memo: dict) -> Tensor:
        return _read_all(self.param)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<the experts of all ranks, of shape {tuple(self.shape)}>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if name == "__get__":
            name = getattr(func.__self__, "__name__", name)
        if args and isinstance(args[0], cls):
            if name in _NEED_NO_VALUES:
                return super().__torch_function__(func, types, args, kwargs or {})
            if name in ("data", "detach"):
                return args[0]
            if name in _PLACE:
                return getattr(torch.empty(0, device="cpu"), name)
            if is_in_place(name):
                raise RuntimeError(
                    "this entry of state_dict() joins the experts of several ranks, so an edit would be lost. Edit the "
                    "parameter, which has this rank's experts, or call load_state_dict() on every rank"
                )
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


def load_unsharded_experts(param: Tensor, values: Tensor) -> bool:
    """Set this rank's experts so that no other rank reads them half set. False if that is not this function's to do."""
    record = record_of(param)
    is_whole_here = record.buffer.full is not None if record else param in plain_replicas
    if not is_whole_here or values.shape != param.shape:
        return False
    ledger, key = _place_of(param)
    coordinator_of(ledger).before_writing(always=True)
    ledger.wait_for_weights()
    with torch.no_grad():
        param.copy_(values)
    ledger.note_write(key)
    return True


def _place_of(param: Tensor) -> tuple[Ledger, int]:
    if record := record_of(param):
        return record.ledger, record.key
    coordinator, (key, _), _ = plain_replicas[param]
    return coordinator.ledger, key


def _read_all(param: Tensor) -> Tensor:
    groups = stacks[param]
    record = record_of(param)
    ledger, key = _place_of(param)
    row = dist.get_process_group_ranks(groups.parallel)
    own, *rest = shape_of(param)
    values = torch.empty(len(row), own, *rest, dtype=param.dtype, device="cpu")
    for position, rank in enumerate(row):
        if record and not record.buffer.replicated:
            # Under hybrid sharding, a part of the column has all the shards.
            buffer = record.buffer
            first = buffer.holders.rank - buffer.transport.rank
            run = read_alone(record, groups.columns[position][first : first + buffer.transport.size])
        else:
            run = read_unsharded(ledger, key, param, rank)
        if run is None:
            raise RuntimeError(
                f"the experts of rank {rank} cannot be read, since it has gone on to other values. Call "
                "engine.save_16bit_model() on every rank, or wait for the reader with torch.distributed.barrier()"
            )
        values[position] = run
    return values.flatten(0, 1)
