"""The ways in which a program asks for full parameters."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from deepspeed._utils.torch_internals import in_backward
from deepspeed._utils.wrappers import parts_of

from . import access, torch_patches
from .coordinator import Coordinator, coordinator_for, coordinator_of
from .explicit import source_among
from .mesh import Mesh
from .packer import plain_replicas
from .parameter import (
    ShardedParameter,
    State,
    check_loaded,
    client_methods,
    full_values,
    original_of,
    record_of,
    records_of,
    shape_of,
)


class GatheredParameters:
    """Make sharded parameters whole for the length of a `with` block. Every rank of their group must enter it.

    Args:
        params: One parameter or several. Those that are not sharded are passed over.
        modifier_rank: A rank within that group, whose values all ranks end with. Without it, an edit that all ranks
            make alike is kept, and any other raises.
        fwd_module: It is not needed: parameters gather where they are used.
        enabled: If false, the block does nothing.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        self._params: list[Tensor | None] = []
        if params is not None and enabled:
            given = [params] if isinstance(params, Tensor) else params
            self._params = [part for param in given for part in parts_of(param)]
        self._source = modifier_rank
        self._exits: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        # Below stage 3 there is nothing to gather, but one rank's edit still has to reach the others.
        records = [record for record in records_of(self._params) if record.partitioned or self._source is not None]
        with contextlib.ExitStack() as stack:
            for coordinator, members in access.by_coordinator(records):
                stack.enter_context(self._gather(coordinator, members))
            self._exits.append(stack.pop_all())

    def __exit__(self, *error: Any) -> None:
        self._exits.pop().__exit__(*error)
        if error[0] is None and self._source is not None:
            _broadcast_replicas(self._params, self._source)

    @contextlib.contextmanager
    def _gather(self, coordinator: Coordinator, records: list[ShardedParameter]) -> Iterator[None]:
        source = self._source
        if source is not None and not 0 <= source < coordinator.transport.size:
            raise ValueError(f"modifier_rank is {source}, but the group has {coordinator.transport.size} rank(s)")
        if source is None and (coordinator.ledger.depth or in_backward()):
            with access.using(records):
                yield
            return
        access.gather(coordinator, records, compare=source is None)
        try:
            yield
        except BaseException:
            coordinator.explicit.cancel(records)
            raise
        access.release(coordinator, records, source)


def _broadcast_replicas(params: Iterable[Tensor | None], source: int) -> None:
    """Collective. Frozen parameters below stage 3 have no record, yet one rank's edit has to reach the others."""
    found: dict[Coordinator, dict[tuple[int, str], Tensor]] = {}
    for param in params:
        if param is not None and param in plain_replicas and not record_of(param):
            coordinator, key, _ = plain_replicas[param]
            found.setdefault(coordinator, {})[key] = param
    for coordinator in sorted(found, key=lambda each: each.transport.host.ranks):
        keys = sorted(found[coordinator])
        coordinator.barrier(access.END_OF_GATHER, (f"modifier_rank={source}", *keys))
        if coordinator.transport.size == 1:
            continue
        for param in map(found[coordinator].__getitem__, keys):
            holders = plain_replicas[param][2]
            values = param.detach().to(coordinator.ledger.device).contiguous()
            holders.broadcast(values, source_among(source, coordinator.transport, holders)).wait()
            param.detach().copy_(values)


def _all_gather(param: Tensor, param_list: Iterable[Tensor] | None = None) -> None:
    records = [record for record in records_of(param_list or [param]) if record.state in (State.SHARDED, State.PENDING)]
    for coordinator, members in access.by_coordinator(records):
        access.gather(coordinator, members)


def _partition(param: Tensor, param_list: Iterable[Tensor] | None = None, has_been_updated: bool = False) -> None:
    """Edits are kept whatever `has_been_updated` says."""
    records = [record for record in records_of(param_list or [param]) if record.pins]
    for coordinator, members in access.by_coordinator(records) or [(coordinator_of(records_of([param])[0].ledger), [])]:
        access.release(coordinator, members, None)


class _Gathered:
    """The handle of a gather that has ended."""

    def wait(self, handle_dependency: bool = True) -> None:
        """There is nothing left to wait for."""


def _all_gather_coalesced(params: Iterable[Tensor], safe_mode: bool = False, quantize: bool = False) -> _Gathered:
    """The two flags are hints: ranks always check that they agree, and the values are always exact."""
    if listed := list(params):
        _all_gather(listed[0], listed)
    return _Gathered()


client_methods.update(all_gather=_all_gather, all_gather_coalesced=_all_gather_coalesced, partition=_partition)


def flush_parameters(params: Iterable[Tensor], place: str = "a read or write of shards") -> list[Coordinator]:
    """Collective. Afterwards the parameters' shards hold every edit. Return the coordinators that have any of them."""
    coordinators = [coordinator for coordinator, _ in access.by_coordinator(records_of(params))]
    for coordinator in coordinators:
        coordinator.flush(place)
    return coordinators


@contextlib.contextmanager
def made_plain(param: Tensor, group: dist.ProcessGroup, device: torch.device) -> Iterator[None]:
    """Collective, after a flush. Inside, it is a plain parameter, and its data may be replaced by any other.

    One that was partitioned is then sharded anew among the ranks of `group`.
    """
    coordinator = coordinator_for(group, device)
    old = record_of(param)
    if old is None:
        yield
        return
    if old.trainer:
        old.trainer.retire()
    if old.unloaded:
        old.forget(torch.empty(old.shape, dtype=old.dtype, device=device))
    else:
        old.forget(full_values([param])[0])
    yield
    if old.partitioned:
        torch_patches.install()
        record = ShardedParameter(param, coordinator.ledger, old.name)
        record.place_alone(Mesh(coordinator.transport), old.buffer.offload)
        record.keep(param.data)
        record.reshard()
        record.unloaded = old.unloaded


def gather_rows(param: Tensor, rows: Tensor | Sequence[int]) -> Tensor:
    """`param[rows]`, detached, moving only those rows. Every rank must call it with the same rows.

    Args:
        param: A parameter, sharded or not.
        rows: Indices into its first dimension.
    """
    record = record_of(param)
    index = torch.as_tensor(rows, dtype=None if torch.is_tensor(rows) or len(rows) else torch.long, device="cpu")
    shape = shape_of(param)
    if index.is_floating_point() or index.dtype == torch.bool or not shape:
        raise TypeError("gather_rows needs integer row numbers, and a parameter with at least one dimension")
    if (outside := index[(index < -shape[0]) | (index >= shape[0])]).numel():
        raise IndexError(f"row {outside[0].item()} is out of range for a parameter with {shape[0]} rows")
    if record is None or record.full is not None or record.pins:
        return param.detach()[index.long().to(param.device)]
    check_loaded([record])
    numbers = (index.flatten().long() % max(shape[0], 1)).tolist()
    coordinator_of(record.ledger).flush("gather_rows()", f"{record.name}, rows with hash {hash(tuple(numbers))}")
    width = shape[1:].numel()
    result = torch.zeros(len(numbers), width, dtype=record.dtype, device=record.ledger.device)
    for out, row in zip(result, numbers, strict=True):
        low = max(row * width, record.start)
        high = min((row + 1) * width, record.stop)
        if low < high:
            out[low - row * width : high - row * width] = record.shard[low - record.start : high - record.start]
    record.buffer.transport.merge(result).wait()
    return result.view(*index.shape, *shape[1:])


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Keep the parameter whole in the module's forward. Only scripted functions and C++ extensions need this.

    Args:
        module: The module that uses the parameter.
        parameter: A parameter of another module.
    """
    if not isinstance(parameter, nn.Parameter):
        raise TypeError(f"expected a torch.nn.Parameter, not {type(parameter).__name__}")
    parameter = original_of(parameter)
    known = vars(module).setdefault("_ds_external", [])
    if all(parameter is not other for other in known):
        known.append(parameter)
        record = record_of(parameter)
        if record and record.group:
            record.group.policy.reattach()


@contextlib.contextmanager
def unwrap_model_for_generation(model: nn.Module) -> Iterator[nn.Module]:
    """Gather the whole model, so that each rank can generate at its own pace with no communication.

    Args:
        model: A model or its engine. The `with` block gets it back.
    """
    with GatheredParameters(model.parameters()):
        yield model
