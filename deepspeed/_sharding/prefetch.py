"""Which parameter groups are gathered: the one in use, those that come next, and those that will be needed again soon.

The set changes only at the steps of a plan and at agreements. So it is the same on all ranks, and they all leave out
the same gathers.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .buffer import FlatBuffer
from .group import ParameterGroup
from .ledger import Ledger
from .plan import Plan
from .usage import Usage


class Prefetcher:
    def __init__(self, ledger: Ledger, usage: Usage) -> None:
        self._ledger = ledger
        self._usage = usage
        self.held: dict[ParameterGroup, None] = {}
        self._held_numel = 0
        self._previous: ParameterGroup | None = None  # The group of the plan's last step.
        # This reference is weak, or it would keep the plan's model alive.
        self._last_plan: Callable[[], Plan | None] = lambda: None
        self._generating = False
        self._in_backward = False
        self._backward_follows = False
        # Under hpZ, this rank's share, within its node, of what a forward has dropped. Any write discards them all.
        self._node_shards: dict[FlatBuffer, Tensor] = {}
        self._more_follow = False  # The open pass is a backward, and not the last before an update.
        # The gathered frozen weights of models that fit their limits. An update leaves them valid.
        self._frozen: dict[FlatBuffer, Tensor] = {}

    def begin(self, plan: Plan, is_last: bool) -> None:
        repeats = plan is self._last_plan()
        if self._generating and not repeats:
            self.drop_all()
        # The same forward twice running, with no backward to come, is generation or evaluation.
        self._generating = repeats and not plan.is_backward and not plan.backward_follows
        self._last_plan = weakref.ref(plan)
        self._in_backward = plan.is_backward
        self._more_follow = plan.is_backward and not is_last
        self._backward_follows = plan.backward_follows

    def step(self, plan: Plan, index: int) -> None:
        """Gather the group of one step of the plan, drop those that are not worth keeping, and prefetch."""
        tasks: list[Any] = plan.tasks
        group = tasks[index]
        wanted = [group, *self._ahead(tasks, index)]
        previous = self._previous
        self._previous = group
        if previous in self.held and previous not in wanted and not self._is_reusable(previous, plan, index):
            self._drop(previous)
        self._make_room(wanted, plan, index)
        offload = group.policy.offload
        if offload and offload.swap:
            self._read_ahead(tasks[index:], offload.buffers, group.policy.prefetch_limit)
        for each in wanted:
            if each not in self.held:
                self._hold(each)

    def serve(self, groups: Sequence[ParameterGroup]) -> None:
        """Gather groups out of turn. With no plan to say what is needed next, only a small model is kept."""
        if not groups:
            return
        for group in list(self.held):
            if group not in groups and not group.policy.stays_gathered:
                self._drop(group)
        for group in groups:
            if group not in self.held:
                self._hold(group)

    def end(self, plan: Plan) -> None:
        self._previous = None
        for group in list(self.held):
            too_many = self._held_numel > group.policy.live_limit
            if too_many or not self._is_reusable(group, plan, len(plan.tasks)):
                self._drop(group)

    def drop_all(self, but_frozen: bool = False) -> None:
        self._backward_follows = False
        self._node_shards = {}
        for group in list(self.held):
            self._drop(group)
        if not but_frozen:
            self._frozen = {}
        self._ledger.stale = False

    def frozen_may_change(self) -> bool:
        """Whether the program can write unseen to the shard of a frozen weight that is kept gathered."""
        return any([buffer.shared for buffer in self._frozen])

    def let_go(self) -> None:
        """Free what this rank holds between passes. The next agreement, before any gather, has the others follow."""
        self.drop_all()
        self._ledger.stale = True

    @staticmethod
    def _ahead(tasks: list[Any], index: int) -> list[ParameterGroup]:
        """The next group is prefetched whatever its size, or compute would wait for every gather."""
        group = tasks[index]
        policy = group.policy
        ahead: list[ParameterGroup] = []
        if not policy.prefetch_limit:
            return ahead
        room = min(policy.live_limit - group.numel, policy.prefetch_limit)
        for task in itertools.islice(tasks, index + 1, None):
            if task.gathers:
                room -= task.numel
                if ahead and room < 0:
                    break
                ahead.append(task)
        return ahead

    def _read_ahead(self, tasks: list[Any], most: int, prefetch_limit: int) -> None:
        """Keep the disk busy with the gathers to come, twice as far ahead as the prefetch."""
        coming = (task for task in tasks if task.gathers and task not in self.held)
        room = 2 * prefetch_limit
        for group in itertools.islice(coming, most):
            for buffer in group.members:
                buffer.read_ahead()
            room -= group.numel
            if room < 0:
                break

    def _is_reusable(self, group: ParameterGroup, plan: Plan, index: int) -> bool:
        policy = group.policy
        if (policy.stays_gathered and plan.backward_follows) or (self._more_follow and policy.outlasts_backward):
            return True
        if self._generating:
            return policy.sharded_numel <= min(policy.live_limit, policy.reuse_limit)
        return plan.distance(group, index) <= policy.reuse_limit

    def _make_room(self, wanted: list[ParameterGroup], plan: Plan, index: int) -> None:
        """Drop the groups whose next use is furthest away, until the wanted ones fit within the live limit."""
        arriving = sum([group.numel for group in set(wanted) if group not in self.held])
        excess = self._held_numel + arriving - wanted[0].policy.live_limit
        if excess <= 0:
            return
        spare = [group for group in self.held if group not in wanted]
        spare.sort(key=lambda group: plan.distance(group, index))
        while spare and excess > 0:
            excess -= spare[-1].numel
            self._drop(spare.pop())

    def _hold(self, group: ParameterGroup) -> None:
        group.start_gather(self._node_shards if self._in_backward else {}, self._frozen)
        self.held[group] = None
        self._held_numel += group.numel

    def _drop(self, group: ParameterGroup) -> None:
        del self.held[group]
        self._held_numel -= group.numel
        for buffer, full in group.gathered.items():
            if self._backward_follows and buffer.mesh.node and buffer not in self._node_shards:
                group.wait()
                self._node_shards[buffer] = buffer.mesh.node.chunk(full).clone()
            if group.policy.outlasts_backward and buffer.is_frozen:
                self._frozen[buffer] = full
        group.drop()
        if group is self._ledger.current:
            self._ledger.current = None
        self._usage.reshard(group)
