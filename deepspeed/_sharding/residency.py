"""Which sharded units are gathered.

The set of *held* units changes only at plan steps and at votes, so it is the same on all ranks, and they agree on
which gathers can be left out. Whether a held unit's parameters are *bound* to its buffers is each rank's own affair.

Dropping a unit only lets go of its buffers. A view that someone else holds stays valid, and keeps its memory.
"""

import itertools
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from deepspeed._comm.transport import Pending
from deepspeed._utils.torch_internals import in_backward, plain_tensor_ops, share_storage, tensors_on, unrecorded

from .flat import Flat
from .parameter import released_class, watched_class
from .plan import Plan
from .slot import Slot

if TYPE_CHECKING:
    from .schedule import Schedule
    from .stage3 import Stage3Model


@dataclass(frozen=True)
class Limits:
    """In elements."""

    live: int
    reuse: int
    prefetch: int


class Unit:
    """The flats that are gathered together."""

    gathers = True

    def __init__(self, flats: Sequence[Flat], model: "Stage3Model", limits: Limits) -> None:
        self.flats, self.model, self.limits = list(flats), model, limits
        self.key = model.schedule.register(self)
        self.name = flats[0].slots[0].name
        self.numel = sum(flat.numel for flat in flats)
        self.buffers: dict[Flat, torch.Tensor] = {}
        self.touched = False  # `.data` was handed out, and edits through that leave no trace.
        self._pending: list[Pending] = []
        self._bound_to: dict[Flat, torch.Tensor] = {}  # It may be dropped and gathered again while it is bound.
        self._bound: list[tuple[Slot, int]] = []  # With each parameter's version at the time.
        model.schedule.residency.units.add(self)
        for flat in flats:
            flat.unit = self

    def start_gather(self, node_shards: Mapping[Flat, torch.Tensor]) -> None:
        with torch.inference_mode(False):
            for flat in self.flats:
                if flat in node_shards and (node := self.model.node):
                    buffer = self.buffers[flat] = node.empty(flat.layout.length, flat.dtype)
                    node.chunk(buffer).copy_(node_shards[flat])
                    pending = node.all_gather(buffer)
                else:
                    self.buffers[flat], pending = flat.gather()
                self._pending.append(pending)

    def wait(self) -> None:
        while self._pending:
            self._pending.pop().wait()

    def may_yet_be_edited(self) -> bool:
        """Whether the model still holds a `.data`, as in `p.data.mul_(m).add_(other.data)`, which gathers midway."""
        for flat, buffer in self._bound_to.items() if self.touched else ():
            ours = sum(share_storage(slot.values(), buffer) for slot in flat.slots if slot.bound)
            if tensors_on(buffer.untyped_storage()) > ours + 1:
                return True
        return False

    def bind(self) -> None:
        self._bound_to = self.buffers
        with torch.inference_mode(False), plain_tensor_ops():
            for flat, buffer in self.buffers.items():
                view = buffer.as_strided
                for slot in flat.slots:
                    if not slot.bound and slot.flat is flat:
                        values = None if slot.veiled else view(slot.shape, slot.strides, slot.offset)
                        slot.bind(values, watched_class(slot.own_class))
                        self._bound.append((slot, slot.param._version))
                        # Garbage that held it may have been collected, which would hide a new reference.
                        slot.usual_references = min(slot.usual_references, slot.references())

    def unbind(self) -> None:
        """Edits that the model made to its own weights go back to the shards."""
        bound, self._bound, saving = self._bound, [], self.model.schedule.residency.saving
        for slot, version in bound:
            edited = self.touched or slot.param._version != version
            if edited:
                slot.keep(slot.values())
            if edited and self.buffers is not self._bound_to and slot.flat in self.buffers:  # Prefetched too early.
                self.wait()
                self.buffers[slot.flat].narrow(0, slot.offset, slot.numel).copy_(slot.values().reshape(-1))
            if slot.loan is None and self.buffers and not (saving or edited):  # Generation binds it again at once.
                slot.veil(released_class(slot.own_class))
            elif slot.loan is None:
                slot.release(released_class(slot.own_class), saving and slot.references() > slot.usual_references)
        self.touched, self._bound_to = False, {}
        if not self.model.stays_gathered:
            torch.clear_autocast_cache()  # It would keep a 16-bit copy of every weight until the forward ends.

    def drop(self) -> None:
        self.wait()
        self.buffers = {}
        with plain_tensor_ops():
            for slot in (slot for flat in self.flats for slot in flat.slots if slot.veiled):
                slot.empty(referenced=False)


class Residency:
    def __init__(self, schedule: "Schedule") -> None:
        self._schedule = schedule
        self.stale = False  # This rank has written to a shard. The next vote makes all ranks drop what they hold.
        self.running: list[Sequence[Unit]] = []  # A running module's units stay bound even when no longer held.
        self.in_graph: dict[Slot, None] = {}  # Released parameters that keep their values for autograd's sake.
        self.units: weakref.WeakSet[Unit] = weakref.WeakSet()
        self.saving = False  # Whether autograd may save anything in this rank's pass.
        self._held: dict[Unit, None] = {}
        self._live = 0
        self._bound: set[Unit] = set()
        self._lingering: set[Unit] = set()
        self._in_use: Unit | None = None  # At the last plan step.
        self.current: Unit | None = None  # On this rank.
        self._last_plan: Callable[[], Plan | None] = lambda: None  # Weak, or it would keep its model alive.
        self._looping = self._backward = self._backward_follows = False
        # Under hpZ, each rank's share, within its node, of what a forward has dropped. Any write discards them all.
        self._node_shards: dict[Flat, torch.Tensor] = {}

    # This rank alone.

    def fetch(self, unit: Unit) -> None:
        """Make `unit.buffers` ready to read."""
        if unit is not self.current:
            self._schedule.reach(unit, unit in self._held, unit.name)
            while unit not in self._held:  # The vote that another task needed may have dropped it.
                self._schedule.request([unit], f"a gather of {unit.name}")
            unit.wait()
            self.current = unit

    @unrecorded
    def push(self, units: Sequence[Unit]) -> None:
        """Bind the units' parameters until the matching `pop`, at least."""
        self.running.append(units)
        for unit in units:
            self.fetch(unit)
            if unit not in self._bound:
                unit.bind()
                self._bound.add(unit)

    def pop(self) -> None:
        self.running.pop()
        if self._lingering:
            for unit in list(self._lingering):
                self._unbind(unit)

    def unbind_all(self) -> None:
        self.current = None
        for unit in list(self._bound):
            self._unbind(unit)

    def rebind(self, unit: Unit) -> None:
        """Some of the unit's parameters were released behind its back."""
        if unit in self._bound:
            unit.unbind()
            self._bound.discard(unit)
            self._lingering.discard(unit)
        if any(unit in units for units in self.running):
            self.push([unit])
            self.running.pop()

    def let_go(self) -> None:
        """Between passes, free what is held. The next vote, which comes before any gather, has the others follow."""
        self.drop_all()
        self.stale = True

    def count_references(self, saving: bool) -> None:
        """At the start of a pass. One that starts inside autograd may see references that are about to go."""
        self.saving, inside = saving, in_backward()
        for slot in (slot for unit in self.units for flat in unit.flats for slot in flat.slots) if saving else ():
            if slot not in self.in_graph:
                slot.usual_references = min(slot.references(), slot.usual_references) if inside else slot.references()

    def keep_for_hooks(self, slots: Sequence[Slot]) -> None:
        """Outside a pass no count shows whether a saved-tensor hook holds a parameter, so assume it until the step."""
        for slot in slots:
            slot.usual_references, self.in_graph[slot] = 0, None

    def sweep(self, updated: Container[Slot] = ()) -> None:
        """updated: those whose graphs are out of date. Another engine's may have a backward to come."""
        with plain_tensor_ops():
            for slot in list(self.in_graph):
                referenced = slot not in updated and slot.references() > slot.usual_references
                if not referenced if slot.bound else slot.let_go(referenced):
                    del self.in_graph[slot]

    @unrecorded
    def _unbind(self, unit: Unit) -> None:
        if any(unit in units for units in self.running) or (self._schedule.depth and unit.may_yet_be_edited()):
            self._lingering.add(unit)
        else:
            self._lingering.discard(unit)
            self._bound.discard(unit)
            unit.unbind()

    # All ranks alike.

    def begin(self, plan: Plan) -> None:
        if self._looping and plan is not self._last_plan():
            self.drop_all()
        # The same forward twice running, with no backward to come: generation or evaluation.
        self._looping = plan is self._last_plan() and not plan.is_backward and not plan.backward_follows
        self._last_plan = weakref.ref(plan)
        self._backward, self._backward_follows = plan.is_backward, plan.backward_follows

    def step(self, plan: Plan, index: int) -> None:
        """Gather the unit of one plan step, drop those that are not worth keeping, and prefetch."""
        tasks: list[Any] = plan.tasks
        unit = tasks[index]
        ahead: list[Unit] = []
        limits, room = unit.limits, unit.limits.live - unit.numel
        fetched = 0
        for later in range(index + 1, len(tasks)):
            task = tasks[later]
            if task.gathers:
                # The next unit is on its way whatever its size, or compute would wait for every gather.
                fetched += task.numel
                if not limits.prefetch or (ahead and fetched > min(room, limits.prefetch)):
                    break
                ahead.append(task)
        wanted = [unit, *ahead]
        last, self._in_use = self._in_use, unit
        if last is not None and last in self._held and last not in wanted and not self._reusable(last, plan, index):
            self._drop(last)
        self._make_room(wanted, plan, index)
        if self.in_graph and plan.is_backward and not unit.model.stays_gathered:  # Left by a recomputation.
            self.sweep()
        if (offload := unit.model.param_offload) and offload.swap:
            self._read_ahead(tasks[index:], offload.buffers, limits.prefetch)
        for task in wanted:
            self._hold(task)

    def _read_ahead(self, tasks: list[Any], most: int, prefetch: int) -> None:
        """Keep the disk busy with the gathers to come, twice as far ahead as the prefetch."""
        coming = (task for task in tasks if task.gathers and task not in self._held)
        room = 2 * prefetch
        for unit in itertools.islice(coming, most):
            for flat in unit.flats:
                flat.read_ahead()
            if (room := room - unit.numel) < 0:
                break

    def serve(self, units: Sequence[Unit]) -> None:
        """Gather units out of turn. With no plan to say what is needed next, only a small model is kept."""
        if units:
            for unit in [unit for unit in self._held if unit not in units and not unit.model.stays_gathered]:
                self._drop(unit)
            for unit in units:
                self._hold(unit)

    def end(self, plan: Plan) -> None:
        self._in_use = None
        for unit in list(self._held):
            if plan.is_backward or self._live > unit.limits.live or not self._reusable(unit, plan, len(plan.tasks)):
                self._drop(unit)
        if not (plan.backward_follows and self._held):
            self.sweep()

    def drop_all(self) -> None:
        self._backward_follows, self._node_shards = False, {}
        for unit in list(self._held):
            self._drop(unit)
        self.sweep()
        self.stale = False

    def _reusable(self, unit: Unit, plan: Plan, index: int) -> bool:
        if unit.model.stays_gathered and plan.backward_follows:
            return True
        if self._looping:
            return unit.model.sharded_numel <= min(unit.limits.live, unit.limits.reuse)
        return plan.distance(unit, index) <= unit.limits.reuse

    def _make_room(self, wanted: list[Unit], plan: Plan, index: int) -> None:
        excess = self._live + sum(unit.numel for unit in set(wanted) if unit not in self._held) - wanted[0].limits.live
        if excess > 0:
            spare = [unit for unit in self._held if unit not in wanted]
            spare.sort(key=lambda unit: plan.distance(unit, index))
            while spare and excess > 0:
                excess -= spare[-1].numel
                self._drop(spare.pop())

    def _hold(self, unit: Unit) -> None:
        if unit not in self._held:
            self._held[unit] = None
            self._live += unit.numel
            unit.start_gather(self._node_shards if self._backward else {})

    def _drop(self, unit: Unit) -> None:
        del self._held[unit]
        self._live -= unit.numel
        if self._backward_follows and (node := unit.model.node):
            unit.wait()
            among = self._schedule.transport  # The ranks of a node may hold different experts.
            new = (flat for flat in unit.buffers if flat not in self._node_shards and flat.transport is among)
            self._node_shards |= {flat: node.chunk(unit.buffers[flat]).clone() for flat in new}
        unit.drop()
        if unit is self.current:
            self.current = None
        if unit in self._bound:
            self._unbind(unit)
