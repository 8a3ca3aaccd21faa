"""The optimizer step: norm, overflow, clipping, the update of each rank's ranges, and their write-back.

The client's optimizer is changed in place. Each trained parameter in its groups gives way to a *master*: the range
that this rank owns, in fp32. In fp32 with no offload, the master is the weight's own memory.
"""

import logging
import math
from typing import Any

import torch

from deepspeed._comm import collectives as comm
from deepspeed._comm.grid import counts_in_norm
from deepspeed._utils.logging import log_dist
from deepspeed.ops.norm import sum_of_squares
from deepspeed.ops.optimizer import OnePassOptimizer
from deepspeed.ops.whole import WholeTensorOptimizer

from .chunk import Chunk, call_optimizer
from .flat import Flat
from .loans import check_loaded
from .model import ShardedModel
from .slabs import SlabStep
from .slot import Slot, slot_of
from .swap import is_swapped


class Updater:
    def __init__(self, optimizer: torch.optim.Optimizer, model: ShardedModel, mpu: Any) -> None:
        self.optimizer, self.model, self._mpu = optimizer, model, mpu
        self.scaler = model.window.scaler
        self.masters: dict[Slot, torch.Tensor] = {}
        self.norm: float | None = None  # Of the last step's gradient, before clipping.
        self.overflow = False
        self._chunks: dict[Flat, dict[bool, Chunk]] = {}  # By whether they are updated on the host.
        self._unedited: set[Chunk] = set()  # Those whose twins need no copy in this step.
        self._streams = model.schedule.transport.streams
        self._copies: dict[torch.Tensor, torch.Tensor] = {}  # From a master to its 16-bit weights.
        self._enrolled: object = None
        self._originals: dict[torch.Tensor, torch.Tensor] = {}
        model.updater = self
        self.refresh()

    def refresh(self) -> None:
        """Follow the model and the optimizer as parameters thaw or are added. Collective if any has."""
        groups, model = self.optimizer.param_groups, self.model
        shape = [(id(group["params"]), len(group["params"])) for group in groups]
        if (shape, len(model.reducer.buckets)) == self._enrolled and not model.needs_refresh():
            return
        model.include(
            (f"optimizer.{g}.{i}", param)
            for g, group in enumerate(groups)
            for i, param in enumerate(group["params"])
            if param not in self._originals
        )
        model.refresh()
        for group in groups:
            group["params"][:] = map(self._enrol, group["params"])
            for index, master in enumerate(group["params"] if model.stage in (1, 2) else ()):
                if master in self._originals:  # axolotl tells these stages by it.
                    vars(self._originals[master])["param_idx_in_group"] = index
        # The optimizer's order may differ between ranks, and collectives follow this one.
        self._chunks = {flat: self._chunks[flat] for flat in model.flats if flat in self._chunks}
        self._enrolled = (shape, len(model.reducer.buckets))

    def _enrol(self, param: torch.Tensor) -> torch.Tensor:
        slot = slot_of(param)
        if slot is None or slot.bucket is None or self.masters.get(slot) is param:
            return param
        if slot in self.masters:
            raise ValueError(f"{slot.name} is in the optimizer more than once")
        whole = self.model.stage == 0
        chunk, shape = self._chunk(slot), slot.shape if whole else (slot.stop - slot.start,)
        chunk.slots.append(slot)
        if whole and chunk.master is chunk.weights:
            master = param
        else:
            master = torch.nn.Parameter(chunk.owned(slot, chunk.master).view(shape))
            self._originals[master] = param
        if chunk.master is not chunk.weights:
            self._copies[master] = chunk.owned(slot, chunk.weights).view(shape)
        if state := self.optimizer.state.pop(param, None):  # Made by the constructor, or by steps before initialize().
            self.optimizer.state[master] = {key: _own_part(value, slot, master) for key, value in state.items()}
            if chunk.swapped:
                chunk.stow(slot, self.optimizer.state[master])
        self.masters[slot] = master
        return master

    def _chunk(self, slot: Slot) -> Chunk:
        flat, offload = slot.flat, self.model.optimizer_offload
        hosted, parts = bool(offload and offload.hosts(slot)), self._chunks.setdefault(flat, {})
        if hosted not in parts:
            cut = offload.cut(flat) if offload else 0
            chunk = parts[hosted] = Chunk(flat, 0, cut, offload) if hosted else Chunk(flat, cut, len(flat.shard), None)
            if chunk.swapped and isinstance(self.optimizer, OnePassOptimizer):
                for key in self.optimizer.STATES:  # So that a disk that is too small shows at the start.
                    chunk.state(key, chunk.master.dtype)
        return parts[hosted]

    @property
    def chunks(self) -> list[Chunk]:
        return [chunk for parts in self._chunks.values() for chunk in parts.values()]

    def views_of_weights(self, chunk: Chunk) -> list[torch.Tensor]:
        return [self._copies.get(master, master) for master in map(self.masters.__getitem__, chunk.slots)]

    def _in_slabs(self, chunk: Chunk) -> bool:
        """Other optimizers get one call a step where they can, as some keep totals over all parameters."""
        if isinstance(self.optimizer, WholeTensorOptimizer):  # It reaches what is swapped through the mapping.
            return False
        return chunk.swapped or bool(chunk.offload and chunk.has_twin and isinstance(self.optimizer, OnePassOptimizer))

    def empty_state(self, master: torch.Tensor, key: str, dtype: torch.dtype) -> torch.Tensor:
        """Room for an element-wise state of a master, where it belongs."""
        slot = slot_of(self._originals.get(master))
        if slot and ((chunk := self._chunk(slot)).swapped or self._in_slabs(chunk)):
            return chunk.owned(slot, chunk.state(key, dtype))
        with torch.inference_mode(False):
            return torch.empty(master.shape, dtype=dtype, device=master.device)

    def adopt_edits(self) -> None:
        """Make the masters agree with the weights."""
        self.refresh()
        self.model.reclaim()
        for chunk in self.chunks:
            chunk.pull()
        self._streams.finish()
        for chunk in self.chunks:
            chunk.adopt()

    def check_alive(self) -> None:
        if self.model.retired:
            raise RuntimeError("this engine was destroyed, or a later initialize() has taken over its parameters")

    def settle(self, place: str, finish: bool = True) -> None:
        """Collective. Afterwards every gradient so far has been averaged, and the shards hold every edit."""
        model = self.model
        self.check_alive()
        model.recover()
        self.refresh()
        model.reducer.flush()
        model.schedule.settle(place, finish=finish)
        model.reclaim()

    def zero_grad(self) -> None:
        """Drop the gradients so far, unless `engine.step()` has already accepted them all into an open window.

        Loops written for upstream clear gradients before every micro-batch, and expect accumulation to go on.
        """
        self.model.recover()
        if self.model.window.fresh_gradients or not self.model.window.is_open:
            self.model.reducer.clear()

    @torch.no_grad()
    def step(self) -> bool:
        """Update the weights and clear the gradients. False if they were not finite, and the update was skipped."""
        model = self.model
        model.parking.reload()
        self.settle("step()", finish=False)
        grads = model.reducer.gradients()
        check_loaded(list(grads))
        scale = self.scaler.cur_scale
        self.norm = self.global_norm(grads) / scale
        self.overflow = not math.isfinite(self.norm)
        if self.overflow:
            self._report(grads)
        elif grads:
            limit = model.config.gradient_clipping
            self._apply(grads, (min(1.0, limit / (self.norm + 1e-6)) if limit else 1.0) / scale)
        model.reducer.clear()
        self.scaler.update_scale(self.overflow)
        return not self.overflow

    def global_norm(self, grads: dict[Slot, torch.Tensor]) -> float:
        """Collective, and the step's one wait for the device."""
        transport, offload, mpu = self.model.schedule.transport, self.model.optimizer_offload, self._mpu
        if self._streams.apart and (offload or (self.model.stage == 3 and self.model.config.zero_config.offload_param)):
            total = self._squares_with_offload(grads)
            if mpu is None:
                return math.sqrt(total)
            squares = torch.full((1,), total, dtype=torch.float64, device=transport.device)
        else:
            self._streams.epoch += 1  # No copy needs a wait, but what was read ahead will be stale.
            squares = self._squares(grads, transport.device)
            if (self.model.stage or self.model.experts) and transport.size > 1:
                transport.all_reduce(squares).wait()
        if mpu is not None:
            comm.all_reduce(squares, group=mpu.get_model_parallel_group())
        return math.sqrt(squares.item())

    def _squares(self, grads: dict[Slot, torch.Tensor], device: torch.device | str) -> torch.Tensor:
        total, mpu = torch.zeros(1, dtype=torch.float64, device=device), self._mpu
        counted = grads if mpu is None else {s: grad for s, grad in grads.items() if counts_in_norm(s.param, mpu)}
        if self.model.experts and not self.model.stage:  # The ranks add up, though each has its gradients whole.
            counted = {slot: grad for slot, grad in counted.items() if slot.transport.rank == 0}
        if counted:
            total += sum_of_squares(list(counted.values()))
        if len(counted) < len(grads):  # They add nothing, unless they are not finite.
            total += 0 * sum_of_squares([grad for slot, grad in grads.items() if slot not in counted])
        return total

    def _squares_with_offload(self, grads: dict[Slot, torch.Tensor]) -> float:
        """One wait brings the gradients, the device's part of the sum, and word of which weights were edited."""
        transport, offload = self.model.schedule.transport, self.model.optimizer_offload
        hosted = {slot: grad for slot, grad in grads.items() if offload and offload.hosts(slot)}
        rest = self._squares({slot: grad for slot, grad in grads.items() if slot not in hosted}, transport.device)
        flags = {chunk: flag for chunk in self.chunks if (flag := chunk.edited()) is not None}
        total, *edited = self._streams.read(torch.stack([rest[0], *(flag.double() for flag in flags.values())]))
        self._unedited = {chunk for chunk, flag in zip(flags, edited, strict=True) if not flag}
        return sum(transport.host.exchange(total + self._squares(hosted, "cpu").item()))

    def _apply(self, grads: dict[Slot, torch.Tensor], factor: float) -> None:
        chunks, masters = self.chunks, self.masters
        stale = [chunk for chunk in chunks if chunk.has_twin and chunk not in self._unedited]
        for chunk in stale:
            chunk.pull()
        if any(chunk.offload for chunk in stale):
            self._streams.finish()
        in_slabs = dict.fromkeys(filter(self._in_slabs, chunks))
        at_once = [chunk for chunk in chunks if chunk not in in_slabs]
        owned = (slot for chunk in at_once for slot in chunk.slots if slot.start < slot.stop and slot in grads)
        if (by_master := {masters[slot]: grads[slot] for slot in owned}) or not in_slabs:
            arrays = ((chunk.master, chunk.weights) for chunk in at_once)
            call_optimizer(self.optimizer, by_master, self._copies, arrays, factor)
        for chunk in at_once:
            chunk.push()
        if any(chunk.has_twin and is_swapped(chunk.shard) for chunk in at_once):
            self._streams.finish()  # The next reader is the disk.
        for chunk in at_once:
            chunk.join()
        if not in_slabs:
            self.model.publish(self._chunks)
            return
        limit = self.model.config.zero_config.sub_group_size
        with SlabStep(self.optimizer, masters, list(in_slabs), grads, factor, limit) as slabs:
            for flat, parts in self._chunks.items():
                for chunk in filter(in_slabs.__contains__, parts.values()):
                    slabs.update(chunk)
                    chunk.join()
                flat.publish().wait()

    def _report(self, grads: dict[Slot, torch.Tensor]) -> None:
        """Name the parameters at fault. Overflows are routine under a dynamic scale, so they are not warnings."""
        mine = [slot.name for slot, grad in grads.items() if not grad.isfinite().all()]
        found = {name for names in self.model.schedule.transport.host.exchange(mine) for name in names}
        names = [name for name in self.model.names.values() if name in found]
        where = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        cause = f"the gradient of {where} is NaN or inf" if names else "the gradient's norm is not finite"
        if self.scaler.dynamic:
            log_dist(f"Step skipped at loss scale {self.scaler.cur_scale:g}: {cause}", [0])
        else:
            log_dist(f"Step skipped: {cause}", [0], logging.WARNING)

    def close(self) -> None:
        """Give the optimizer its parameters back. State that describes only a range of them is dropped."""
        for group in self.optimizer.param_groups:
            group["params"][:] = [self._originals.get(master, master) for master in group["params"]]
        for master, param in self._originals.items():
            self.optimizer.state.pop(master, None)
            vars(param).pop("param_idx_in_group", None)
        self.masters, self._chunks, self._copies, self._originals, self._unedited = {}, {}, {}, {}, set()


def _own_part(value: Any, slot: Slot, master: torch.Tensor) -> Any:
    if not torch.is_tensor(value) or value.shape != slot.shape or (not value.dim() and slot.stop == slot.start):
        return value
    part = value.reshape(-1)[slot.start : slot.stop].view(master.shape)
    return part.to(master.device, master.dtype if value.is_floating_point() else value.dtype, copy=True)
