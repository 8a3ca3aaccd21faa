"""The optimizer step: norm, overflow, clipping, the update of each rank's ranges, and their write-back.

The client's optimizer is changed in place. Each trained parameter in its groups gives way to a *master*: the range
that this rank owns, in fp32. In fp32 with no offload, the master is the weight's own memory.
"""

import logging
import math
from typing import Any

import torch
import torch.distributed as dist

from deepspeed.ops.norm import sum_of_squares
from deepspeed.ops.optimizer import OnePassOptimizer
from deepspeed.runtime.utils import counts_in_norm
from deepspeed.utils.logging import log_dist

from .flat import Flat
from .loans import check_loaded
from .model import ShardedModel
from .slot import Slot, slot_of


class _Chunk:
    """One flat's owned weights, as the optimizer sees them."""

    def __init__(self, flat: Flat, model: ShardedModel) -> None:
        self.flat, offload = flat, model.optimizer_offload
        dtype = torch.promote_types(flat.dtype, torch.float32)
        # `weights` is the shard, or its twin on the host.
        self.weights = offload.empty(len(flat.shard), flat.dtype) if offload and not flat.offload else flat.shard
        self.pull()
        self.master = self.weights.to(dtype)

    def pull(self) -> None:
        if self.weights is not self.flat.shard:
            self.weights.copy_(self.flat.shard)

    def push(self) -> None:
        if self.weights is not self.flat.shard:
            self.flat.shard.copy_(self.weights)

    def adopt(self) -> None:
        """A weight that is no longer its rounded master has been edited."""
        if self.master is not self.weights:
            torch.where(self.weights == self.master.to(self.weights.dtype), self.master, self.weights, out=self.master)

    def write_back(self) -> None:
        if self.master is not self.weights:
            self.weights.copy_(self.master)


class Updater:
    def __init__(self, optimizer: torch.optim.Optimizer, model: ShardedModel, mpu: Any) -> None:
        self.optimizer, self.model, self._mpu = optimizer, model, mpu
        self.scaler = model.window.scaler
        self.masters: dict[Slot, torch.Tensor] = {}
        self.norm: float | None = None  # Of the last step's gradient, before clipping.
        self.overflow = False
        self._chunks: dict[Flat, _Chunk] = {}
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
        self._enrolled = (shape, len(model.reducer.buckets))

    def _enrol(self, param: torch.Tensor) -> torch.Tensor:
        slot = slot_of(param)
        if slot is None or slot.bucket is None or self.masters.get(slot) is param:
            return param
        if slot in self.masters:
            raise ValueError(f"{slot.name} is in the optimizer more than once")
        flat, whole = slot.flat, self.model.stage == 0
        if flat not in self._chunks:
            self._chunks[flat] = _Chunk(flat, self.model)
        chunk, shape = self._chunks[flat], slot.shape if whole else (slot.stop - slot.start,)
        if whole and chunk.master is chunk.weights:
            master = param
        else:
            master = torch.nn.Parameter(flat.owned(slot, chunk.master).view(shape))
            self._originals[master] = param
        if chunk.master is not chunk.weights:
            self._copies[master] = flat.owned(slot, chunk.weights).view(shape)
        if state := self.optimizer.state.pop(param, None):  # Made by the constructor, or by steps before initialize().
            self.optimizer.state[master] = {key: _own_part(value, slot, master) for key, value in state.items()}
        self.masters[slot] = master
        return master

    def adopt_edits(self) -> None:
        """Make the masters agree with the weights."""
        self.refresh()
        self.model.reclaim()
        for chunk in self._chunks.values():
            chunk.pull()
            chunk.adopt()

    def check_alive(self) -> None:
        if self.model.retired:
            raise RuntimeError("this engine was destroyed, or a later initialize() has taken over its parameters")

    def settle(self, place: str) -> None:
        """Collective. Afterwards every gradient so far has been averaged, and the shards hold every edit."""
        model = self.model
        self.check_alive()
        model.recover()
        self.refresh()
        model.reducer.flush()
        model.schedule.settle(place)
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
        self.settle("step()")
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
        transport, mpu = self.model.schedule.transport, self._mpu
        total = torch.zeros(1, dtype=torch.float64, device=transport.device)
        counted = grads if mpu is None else {s: grad for s, grad in grads.items() if counts_in_norm(s.param, mpu)}
        if counted:
            total += sum_of_squares(list(counted.values())).to(total.device)
        if len(counted) < len(grads):  # They add nothing, unless they are not finite.
            total += 0 * sum_of_squares([g for slot, g in grads.items() if slot not in counted]).to(total.device)
        if self.model.stage and transport.size > 1:
            transport.all_reduce(total).wait()
        if mpu is not None:
            dist.all_reduce(total, group=mpu.get_model_parallel_group())
        return math.sqrt(total.item())

    def _apply(self, grads: dict[Slot, torch.Tensor], factor: float) -> None:
        masters, chunks = self.masters, self._chunks.values()
        by_master = {masters[slot]: grad for slot, grad in grads.items() if slot in masters and slot.start < slot.stop}
        for chunk in chunks:
            chunk.pull()
        if isinstance(self.optimizer, OnePassOptimizer):
            self.optimizer.step(grads=by_master, weights=self._copies, grad_factor=factor)
        else:
            self._step_any_optimizer(by_master, factor)
        for chunk in chunks:
            chunk.push()
        self.model.publish(self._chunks)

    def _step_any_optimizer(self, grads: dict[torch.Tensor, torch.Tensor], factor: float) -> None:
        for chunk in self._chunks.values():
            chunk.adopt()
        for master, grad in grads.items():
            master.grad = grad.to(master.dtype)
        if factor != 1 and grads:
            torch._foreach_mul_([master.grad for master in grads], factor)  # type: ignore[misc]
        self.optimizer.step()
        for master in grads:
            master.grad = None
        for chunk in self._chunks.values():
            chunk.write_back()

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
        for master in self._originals:
            self.optimizer.state.pop(master, None)
        self.masters, self._chunks, self._copies, self._originals = {}, {}, {}, {}


def _own_part(value: Any, slot: Slot, master: torch.Tensor) -> Any:
    if not torch.is_tensor(value) or value.shape != slot.shape or (not value.dim() and slot.stop == slot.start):
        return value
    part = value.reshape(-1)[slot.start : slot.stop].view(master.shape)
    return part.to(master.device, master.dtype if value.is_floating_point() else value.dtype, copy=True)
