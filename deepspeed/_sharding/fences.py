"""Fences: agreements ahead of the program's own collectives, such as `dist.barrier()` or those of SyncBatchNorm.

A rank that waits inside a collective can serve nobody, and the core's collectives must come at the same place among
the program's on every rank. So a rank first waits at a fence, where it serves the others, until all members of the
collective's group have come. program_waits.py does the waiting.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

from deepspeed._utils.torch_internals import belongs_to_this_job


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
