"""How the program gets at the values of sharded parameters, inside a pass or outside one."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch

from deepspeed._comm.host import digest
from deepspeed._utils.torch_internals import in_backward, unrecorded

from .coordinator import Coordinator, coordinator_of
from .lone_reads import read_alone
from .parameter import ShardedParameter, State, check_loaded

END_OF_GATHER = "the end of GatheredParameters"


def by_coordinator(records: Iterable[ShardedParameter]) -> list[tuple[Coordinator, list[ShardedParameter]]]:
    """Sort parameters by their process group, in an order that all ranks share."""
    found: dict[Coordinator, list[ShardedParameter]] = {}
    for record in records:
        found.setdefault(coordinator_of(record.ledger), []).append(record)
    return sorted(found.items(), key=lambda pair: pair[0].transport.host.ranks)


def gather(coordinator: Coordinator, records: Sequence[ShardedParameter], compare: bool = True) -> None:
    """Open an explicit gather. `compare` is False if one rank's values will win in any case."""
    coordinator.recover()
    coordinator.ledger.wait_for_weights()
    if any([record.full is not None for record in records]):
        coordinator.publish_shards()
    for record in records:
        if record.state is State.UNSHARDED:  # The running pass's edits go to the shards before those are read.
            record.group.reshard([record])
    missing = [record for record in records if record.state is State.SHARDED]
    # These are pinned first, or the agreement that fetches the others would close them.
    coordinator.explicit.pin([record for record in records if record.state is not State.SHARDED], compare)
    if missing:
        coordinator.request(missing, f"a gather of {missing[0].name}, which every rank must reach")
        coordinator.explicit.pin(missing, compare)


@unrecorded
def _fetch_alone(coordinator: Coordinator, records: Sequence[ShardedParameter]) -> None:
    """Bring the values here without the other ranks' help, as far as that is possible."""
    if coordinator.ledger.depth or coordinator.ledger.builders or in_backward():
        return
    if not coordinator.explicit.close_lone_reads():
        return
    with torch.inference_mode(False):
        for record in records:
            if record.state is State.SHARDED and (values := read_alone(record)) is not None:
                coordinator.explicit.receive_alone(record, values)


def release(coordinator: Coordinator, records: Sequence[ShardedParameter], source: int | None) -> None:
    """Collective. End an explicit gather, and keep the values of rank `source`, or else an edit that all made alike."""
    if source is None:
        coordinator.explicit.unpin(records, final=True)
        coordinator.pause(END_OF_GATHER)
    else:
        coordinator.barrier(END_OF_GATHER, (f"modifier_rank={source}", *_summary(records)))
        coordinator.prefetcher.drop_all()
        coordinator.explicit.take_from(records, source)
        coordinator.ledger.stale = False
    # A module that is still running needs aliases again.
    groups = dict.fromkeys(record.group for record in records if record.group)
    with _unsharded(coordinator, list(filter(coordinator.usage.is_running, groups))):
        pass


def _summary(records: Sequence[ShardedParameter]) -> tuple[str, ...]:
    if not records:
        return ()
    described = [(record.key, tuple(record.values().shape), record.values().dtype, record.pins) for record in records]
    return f"{len(records)} parameter(s) from {records[0].name}", f"keys and shapes {digest(described) >> 31:08x}"


@contextlib.contextmanager
def _unsharded(coordinator: Coordinator, groups: list) -> Iterator[None]:
    depth = len(coordinator.usage.running)
    try:
        coordinator.push(groups)
        yield
    finally:
        if len(coordinator.usage.running) > depth:  # A pass that was abandoned has ended all uses already.
            coordinator.usage.pop()


@contextlib.contextmanager
def using(records: Iterable[ShardedParameter], alone: bool = False) -> Iterator[None]:
    """Make parameters UNSHARDED through the plan if a pass is open, and GATHERED otherwise. It ends with no barrier.

    alone: between passes, the other ranks may not be making the same use.
    """
    with contextlib.ExitStack() as stack:
        for coordinator, members in by_coordinator(records):
            stack.enter_context(_using(coordinator, members, alone))
        yield


@contextlib.contextmanager
def _using(coordinator: Coordinator, records: list[ShardedParameter], alone: bool) -> Iterator[None]:
    coordinator.recover()
    records = [record for record in records if record.is_hidden]
    check_loaded(records)
    grouped = [record for record in records if record.group and not record.buffer.preparation]
    planned = [record for record in grouped if record.state is not State.PENDING]
    if planned and in_backward():
        planned[0].group.policy.join_backward()
    if not coordinator.ledger.depth:
        planned = []
    loose = [record for record in records if record not in planned]
    if loose:
        if alone:
            _fetch_alone(coordinator, loose)
        gather(coordinator, loose)
    try:
        with _unsharded(coordinator, list(dict.fromkeys(record.group for record in planned))):
            yield
    finally:
        coordinator.explicit.unpin(loose, final=False)
        coordinator.explicit.close_unedited(loose)
