"""What the ranks tell each other at an agreement. coordinator.py says what they do with it."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

from .claims import Claims
from .explicit import Edit
from .fences import Fence
from .plan import Plan


class Pass(NamedTuple):
    """A kind of pass. Each has a plan of its own."""

    name: str
    backward: bool
    # For a forward, whether autograd records it. For a backward, whether it reduces gradients.
    trains: bool
    is_last: bool = False  # It is a backward that an update follows. That makes no difference to its plan.


class Planner(Protocol):
    """What keeps the plans of one model."""

    key: int

    def plan(self, kind: Pass) -> Plan: ...


class Report(NamedTuple):
    """What one rank says at an agreement."""

    place: str
    detail: Hashable = None  # Two ranks are at the same barrier only if this matches too.
    begins: tuple[int, Pass] | None = None  # The planner and the kind of the pass that the rank wants to begin.
    ends: bool = False  # It waits for the end of the open pass.
    fence: Fence | None = None
    awaits: bool = False  # It waits only for its partners in an operation, which need not come to an agreement.
    pauses: bool = False  # It waits until no rank has work, but the others need not be at the same place.
    defers: bool = False  # If all say so, edits wait for a later agreement. The others may have yet to make theirs.
    needs: tuple[int, ...] = ()  # The keys of the parameters, groups and buckets that it waits for.
    inside: bool = False  # It is in the middle of the open pass.
    trace: tuple[int, ...] | None = None  # The tasks that it reached in the pass, once it has left that.
    gradients: tuple[tuple[int, str], ...] = ()  # For each bucket, a bit for each parameter that had a gradient.
    reductions: tuple[tuple[int, int], ...] = ()
    drops: tuple[tuple[int, int], ...] = ()
    edits: tuple[Edit, ...] = ()
    loaded: Claims = ()
    edited_in_pass: Claims = ()
    unpublished: tuple[int, ...] = ()
    stale: bool = False
    has_failed: bool = False
    has_failed_update: bool = False
    epoch: int | None = None  # In a step, that of the last batch from the engine's loader.
