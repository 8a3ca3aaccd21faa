"""Fences: agreements ahead of the program's own collectives, such as `dist.barrier()` or those of SyncBatchNorm.

A rank that waits inside a collective can serve nobody, and the core's collectives must come at the same place among
the program's on every rank. So a rank first waits at a fence, where it serves the others, until all members of the
collective's group have come. The methods of `ProcessGroup` are wrapped for this, since every function of
torch.distributed ends in one of them, under whichever name it was imported. The functional collectives of DTensor and
of compiled code are operators, and get a kernel that does the same.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from deepspeed._comm.transport import issuing
from deepspeed._utils.signals import signals_held_back
from deepspeed._utils.torch_internals import (
    before_batches_of_messages,
    before_functional_collectives,
    belongs_to_this_job,
    without_dynamo,
)

# Each torch has only some of these.
_COLLECTIVES = """_allgather_base _reduce_scatter_base all_gather_single all_gather_single_coalesced all_to_all_single
    allgather allgather_coalesced allgather_into_tensor_coalesced allreduce allreduce_coalesced alltoall alltoall_base
    barrier broadcast gather reduce reduce_scatter reduce_scatter_single reduce_scatter_single_coalesced
    reduce_scatter_tensor_coalesced scatter""".split()  # noqa: SIM905

# The description of a batch of sends and receives, in which not all of its group need take part.
MESSAGES = "batch_isend_irecv"


class Fence(NamedTuple):
    """The ranks, as a coordinator numbers them, that take part in a collective.

    The groups of a regular grid all have the same description, so that their reports are equal and need no exchange.
    """

    size: int
    stride: int
    irregular: tuple[int, ...] = ()

    @classmethod
    def of(cls, group: dist.ProcessGroup, ranks: Sequence[int]) -> "Fence | None":
        """`ranks` are the coordinator's. There is no fence for a group that has fewer than two of them."""
        theirs = set(dist.get_process_group_ranks(group) if belongs_to_this_job(group) else ())
        members = tuple(index for index, rank in enumerate(ranks) if rank in theirs)
        if len(members) < 2:
            return None
        regular = cls(len(members), members[1] - members[0])
        return regular if tuple(regular.members(members[0])) == members else regular._replace(irregular=members)

    def members(self, rank: int) -> Sequence[int]:
        """Those of the group to which `rank` belongs."""
        first = rank - rank // self.stride % self.size * self.stride
        return self.irregular or range(first, first + self.size * self.stride, self.stride)


def complete(fences: Sequence[Fence | None]) -> set[int]:
    """Given each rank's fence, the ranks whose whole group has come."""
    groups = {(fence, fence.members(rank)) for rank, fence in enumerate(fences) if fence}
    found: set[int] = set()
    for fence, members in groups:
        if all([rank < len(fences) and fences[rank] == fence for rank in members]):
            found.update(members)
    return found


def _describe(name: str, args: tuple) -> str:
    """It says only what must be the same on all ranks."""
    if name == "allreduce" and args and isinstance(args[0], list):
        return f"allreduce of {sum([tensor.numel() for tensor in args[0]])} element(s)"
    return name


@functools.cache
def install(before: Callable[[dist.ProcessGroup, str], None]) -> object:
    """From now on, call `before` ahead of each collective that is not the core's own, with a description.

    The cache keeps the result alive, and with it the kernels.
    """

    def issue(original: Callable[..., Any], group: dist.ProcessGroup, args: tuple, kwargs: dict) -> Any:
        with signals_held_back():  # Once past the fence, the other ranks count on this one.
            before(group, _describe(original.__name__, args))
            return original(group, *args, **kwargs)

    issue_eagerly = without_dynamo(issue)
    before_eagerly = without_dynamo(before)

    def fenced(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if issuing.now:
                return original(group, *args, **kwargs)
            # Shutting the compiler out imports it. Until someone else has, it cannot be tracing.
            return (issue_eagerly if "torch._dynamo" in sys.modules else issue)(original, group, args, kwargs)

        return call

    def before_foreign(group: dist.ProcessGroup, description: str) -> None:
        if not issuing.now:
            (before_eagerly if "torch._dynamo" in sys.modules else before)(group, description)

    for name in _COLLECTIVES:
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, fenced(getattr(dist.ProcessGroup, name)))
    before_batches_of_messages(lambda group: before_foreign(group, MESSAGES))
    return before_functional_collectives(before_foreign)
