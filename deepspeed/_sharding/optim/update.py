"""The optimizer step: norm, overflow, clipping, the update of each rank's ranges, and their write-back.

The client's optimizer is changed in place. Each trained parameter in its groups gives way to a *master*: the range
that this rank owns, in fp32. In fp32 with no offload, the master is the weight's own memory.
"""

import logging
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from deepspeed._comm import collectives as comm
from deepspeed._comm.grid import counts_in_norm
from deepspeed._utils.logging import log_dist
from deepspeed.ops.norm import sum_of_squares
from deepspeed.ops.optimizer import OnePassOptimizer
from deepspeed.ops.whole import WholeTensorOptimizer

from ..arrival import Arrivals
from ..buffer import FlatBuffer
from ..mesh import Placement
from ..model import Model
from ..offload.placement import Offload
from ..offload.swap import is_swapped
from ..parameter import ShardedParameter, check_loaded, record_of
from ..passes import Passes
from ..reducer import Reducer
from .masters import Chunk, call_optimizer
from .shardable import is_known
from .sub_groups import SubGroupStep

Gradients = dict[ShardedParameter, Tensor]


class Updater:
    facade: Any  # The `Sharding` that made it. Only the layers above the core use this.

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: Model,
        reducer: Reducer,
        passes: Passes,
        arrivals: Arrivals,
        offload: Offload | None,
        mpu: Any,
    ) -> None:
        self.optimizer = optimizer
        self.model = model
        self.reducer = reducer
        self.scaler = passes.window.scaler
        self.masters: dict[ShardedParameter, Tensor] = {}
        self.norm: float | None = None  # Of the last step's gradient, before clipping.
        self.overflow = False
        self.is_torn = False  # An exception has left the last update half done.
        self._coordinator = passes.coordinator
        self._transport = passes.coordinator.transport
        self._streams = self._transport.streams
        self._arrivals = arrivals
        self._offload = offload
        self._mpu = mpu
        self._sharded = model.stage.optimizer is Placement.SHARDED
        # Each buffer has at most two chunks, under whether they are updated on the host.
        self._chunks: dict[FlatBuffer, dict[bool, Chunk]] = {}
        self._weights: dict[Tensor, Tensor] = {}  # From a master to its 16-bit weights.
        self._originals: dict[Tensor, Tensor] = {}  # From a master to the parameter whose place it took.
        self._grouping: object = None

    # Masters.

    def was_regrouped(self) -> bool:
        """Whether the program has added to the optimizer's groups since the last `enrol`."""
        return self._grouping != self._current_grouping()

    def _current_grouping(self) -> object:
        return [(id(group["params"]), len(group["params"])) for group in self.optimizer.param_groups]

    def unenrolled(self) -> Iterator[tuple[str, Tensor]]:
        """The parameters in the optimizer's groups that are no masters, each with a name."""
        for number, group in enumerate(self.optimizer.param_groups):
            for index, param in enumerate(group["params"]):
                if param not in self._originals:
                    yield f"optimizer.{number}.{index}", param

    def enrol(self) -> None:
        """Put a master in the place of each trained parameter in the optimizer's groups."""
        self._coordinator.ledger.wait_for_weights()
        marks = self._sharded and self.model.stage.weights is Placement.REPLICATED
        for group in self.optimizer.param_groups:
            group["params"][:] = map(self._master_for, group["params"])
            for index, master in enumerate(group["params"]):
                if marks and master in self._originals:  # axolotl tells stages 1 and 2 by this attribute.
                    vars(self._originals[master])["param_idx_in_group"] = index
        # The optimizer's order may differ between ranks, so collectives follow the model's.
        self._chunks = {buffer: self._chunks[buffer] for buffer in self.model.members if buffer in self._chunks}
        self._grouping = self._current_grouping()

    def _master_for(self, param: Tensor) -> Tensor:
        record = record_of(param)
        if record is None or record not in self.reducer.bucket_of or self.masters.get(record) is param:
            return param
        if record in self.masters:
            raise ValueError(f"{record.name} is in the optimizer more than once")
        chunk = self._chunk(record)
        chunk.records.append(record)
        shape = (record.stop - record.start,) if self._sharded else record.shape
        if not self._sharded and chunk.master is chunk.weights:
            master = param
        else:
            master = torch.nn.Parameter(chunk.owned(record, chunk.master).view(shape))
            self._originals[master] = param
        if chunk.master is not chunk.weights:
            self._weights[master] = chunk.owned(record, chunk.weights).view(shape)
        # The optimizer's constructor may have made state, and so may steps before initialize().
        if state := self.optimizer.state.pop(param, None):
            self.optimizer.state[master] = {key: _own_part(value, record, master) for key, value in state.items()}
            if chunk.swapped:
                chunk.stow(record, self.optimizer.state[master])
        self.masters[record] = master
        return master

    def _chunk(self, record: ShardedParameter) -> Chunk:
        buffer = record.buffer
        offload = self._offload
        hosted = bool(offload and record.is_hosted(offload))
        parts = self._chunks.setdefault(buffer, {})
        if hosted not in parts:
            cut = offload.cut(buffer.layout, buffer.rank) if offload else 0
            chunk = Chunk(buffer, 0, cut, offload) if hosted else Chunk(buffer, cut, len(buffer.shard), None)
            parts[hosted] = chunk
            if chunk.swapped and isinstance(self.optimizer, OnePassOptimizer):
                for key in self.optimizer.STATES:  # A disk that is too small then shows at the start.
                    chunk.state(key, chunk.master.dtype)
        return parts[hosted]

    @property
    def chunks(self) -> list[Chunk]:
        return [chunk for parts in self._chunks.values() for chunk in parts.values()]

    def views_of_weights(self, chunk: Chunk) -> list[Tensor]:
        return [self._weights.get(master, master) for master in map(self.masters.__getitem__, chunk.records)]

    def _in_sub_groups(self, chunk: Chunk) -> bool:
        """Other optimizers get one call a step where they can, as some keep totals over all parameters."""
        if not chunk.offload or isinstance(self.optimizer, WholeTensorOptimizer):
            return False  # LAMB and Muon reach what is swapped through its mapping.
        return chunk.swapped or (chunk.has_copy and isinstance(self.optimizer, OnePassOptimizer))

    def empty_state(self, master: Tensor, key: str, dtype: torch.dtype) -> Tensor:
        """Room for an element-wise state of a master, where it belongs."""
        record = record_of(self._originals.get(master))
        if record and ((chunk := self._chunk(record)).swapped or self._in_sub_groups(chunk)):
            return chunk.owned(record, chunk.state(key, dtype))
        with torch.inference_mode(False):
            return torch.empty(master.shape, dtype=dtype, device=master.device)

    def adopt_edits(self) -> None:
        """Make the masters agree with the weights."""
        self._coordinator.ledger.wait_for_weights()
        self.model.reclaim()
        for chunk in self.chunks:
            chunk.pull()
        self._streams.finish()
        for chunk in self.chunks:
            chunk.adopt()

    # The step.

    @torch.no_grad()
    def step(self) -> bool:
        """Collective, straight after a barrier at which all gradients were reduced. Return whether it updated."""
        grads = self._gradients()
        check_loaded(grads)
        self.model.release_retained()
        for chunk in self.chunks:  # The wait for the norm covers these copies too.
            chunk.pull()
        scale = self.reducer.scale
        self.norm = self._global_norm(grads) / scale
        self.overflow = not math.isfinite(self.norm)
        if self.overflow:
            self._report(grads)
        elif grads:
            limit = self.model.config.gradient_clipping
            clipping = min(1.0, limit / (self.norm + 1e-6)) if limit else 1.0
            self.is_torn = True
            self._apply(grads, clipping / scale)
            self.is_torn = False
        self.reducer.clear()
        self.scaler.update_scale(self.overflow)
        return not self.overflow

    def check_overflow(self) -> bool:
        self.overflow = not math.isfinite(self._global_norm(self._gradients()))
        return self.overflow

    def _gradients(self) -> Gradients:
        """Parameters that the optimizer does not have count neither in the norm nor in the overflow check."""
        for record in self._coordinator.explicit.pinned():
            if record.full is None and record in self.reducer.bucket_of:
                raise RuntimeError(
                    f"{record.name} is still gathered, and would miss the update; leave GatheredParameters, or call "
                    "partition() after all_gather(), before step()"
                )
        grads = {record: grad for record, grad in self.reducer.gradients().items() if record in self.masters}
        if not self._sharded:
            # The classes that we know either refuse a sparse gradient, or make of it what they make of its dense form.
            keeps_sparse = not is_known(self.optimizer)
            for record in [record for record, grad in grads.items() if grad.is_sparse]:
                grads[record] = grads[record].coalesce() if keeps_sparse else grads[record].to_dense()
        return grads

    def _global_norm(self, grads: Gradients) -> float:
        """Collective. This is the step's one wait for the device."""
        transport = self._transport
        if self._streams.apart and (self._offload or any(buffer.offload for buffer in self.model.members)):
            total = self._squares_with_offload(grads)
            if self._mpu is None:
                return math.sqrt(total)
            squares = torch.full((1,), total, dtype=torch.float64, device=transport.device)
        else:
            self._streams.epoch += 1  # No copy needs a wait, but what was read ahead will be stale.
            squares = self._squares(grads, transport.device)
            if (self._sharded or self.model.experts) and transport.size > 1:
                transport.all_reduce(squares).wait()
        if self._mpu is not None:
            comm.all_reduce(squares, group=self._mpu.get_model_parallel_group())
        return math.sqrt(squares.item())

    def _squares(self, grads: Gradients, device: torch.device | str) -> Tensor:
        total = torch.zeros(1, dtype=torch.float64, device=device)
        if not self._sharded:
            grads = {record: _stored_values(grad) for record, grad in grads.items()}
        counted = grads
        if self._mpu is not None:
            counted = {record: grad for record, grad in counted.items() if counts_in_norm(record.param, self._mpu)}
        if self.model.experts and not self._sharded:
            # The ranks' sums are added, though each rank has its gradients whole, so only one copy may count.
            counted = {record: grad for record, grad in counted.items() if record.buffer.transport.rank == 0}
        if counted:
            total += sum_of_squares(list(counted.values()))
        if len(counted) < len(grads):  # The others add nothing, unless they are not finite.
            total += 0 * sum_of_squares([grad for record, grad in grads.items() if record not in counted])
        return total

    def _squares_with_offload(self, grads: Gradients) -> float:
        """One wait brings the host its gradients, the edited weights, and the device's part of the sum."""
        offload = self._offload
        hosted = {record: grad for record, grad in grads.items() if offload and record.is_hosted(offload)}
        others = {record: grad for record, grad in grads.items() if record not in hosted}
        [on_device] = self._streams.read(self._squares(others, self._transport.device))
        return sum(self._transport.host.exchange(on_device + self._squares(hosted, "cpu").item()))

    def _apply(self, grads: Gradients, factor: float) -> None:
        chunks = self.chunks
        in_sub_groups = dict.fromkeys(filter(self._in_sub_groups, chunks))
        at_once = [chunk for chunk in chunks if chunk not in in_sub_groups]
        owned = [record for chunk in at_once for record in chunk.records if record.start < record.stop]
        by_master = {self.masters[record]: grads[record] for record in owned if record in grads}
        if by_master or not in_sub_groups:
            arrays = ((chunk.master, chunk.weights) for chunk in at_once)
            call_optimizer(self.optimizer, by_master, self._weights, arrays, factor)
        copied = [chunk for chunk in at_once if chunk.has_copy]
        for chunk in copied:
            chunk.push()
        if any(is_swapped(chunk.shard) for chunk in copied):
            self._streams.finish()  # The next reader is the disk.
        for chunk in copied:
            chunk.join()
        if not in_sub_groups:
            self._arrivals.publish({buffer: self.model.members[buffer] for buffer in self._chunks})
            return
        limit = self.model.config.zero_config.sub_group_size
        with SubGroupStep(self.optimizer, self.masters, list(in_sub_groups), grads, factor, limit) as step:
            for buffer, parts in self._chunks.items():
                for chunk in filter(in_sub_groups.__contains__, parts.values()):
                    step.update(chunk)
                    chunk.join()
                buffer.publish().wait()  # This overlaps with the host's work on the next buffer.

    def _report(self, grads: Gradients) -> None:
        """Name the parameters at fault. Overflows are routine under a dynamic scale, so they are not warnings."""
        mine = [record.name for record, grad in grads.items() if not _stored_values(grad).isfinite().all()]
        found = {name for names in self._transport.host.exchange(mine) for name in names}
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
        self.masters = {}
        self._chunks = {}
        self._weights = {}
        self._originals = {}


def _stored_values(grad: Tensor) -> Tensor:
    return grad.values() if grad.is_sparse else grad


def _own_part(value: Any, record: ShardedParameter, master: Tensor) -> Any:
    """This rank's range of one entry of a parameter's state, if that has one value for each element."""
    if not torch.is_tensor(value) or value.shape != record.shape or (not value.dim() and record.stop == record.start):
        return value
    part = value.reshape(-1)[record.start : record.stop].view(master.shape)
    return part.to(master.device, master.dtype if value.is_floating_point() else value.dtype, copy=True)
