"""The optimizer step: clipping, the update of each rank's ranges, and their write-back.

The client's optimizer is changed in place. Each trained parameter in its groups gives way to a *master*: the range
that this rank owns, in fp32. In fp32 with no offload, the master is the weight's own memory, and so it is in 16 bits
if the state is lean (lean.py). An optimizer that cannot work on ranges gets whole copies beside the masters
(whole_masters.py).
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from deepspeed._comm.host import RanksOutOfStep, digest
from deepspeed._comm.splits import splits
from deepspeed._utils.logging import warn_once
from deepspeed._utils.torch_internals import get_data, set_data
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
from .dealing import LARGEST_HAND
from .gradient_norm import GradientNorm, Gradients
from .group_edits import GroupEdits
from .inner import family_of, state_tables
from .intercepts import Call, programs_hooks
from .lean import Rounding, StateForm, counter_of, widened_dtype
from .masters import Chunk, call_optimizer, client_attributes, is_known, is_one_pass, steps_in_one_pass, substitute
from .own_methods import OwnMethods
from .post_hooks import LatePostHooks
from .shardable import Needs, check_form, check_part, needs_of
from .state_table import install_state_table
from .step_watch import StepWatch
from .sub_groups import SubGroupStep
from .whole_masters import WholeMasters, joined_slices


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
        self._is_torn = False
        self._replicated_steps = 0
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
        self._own_methods: OwnMethods | None = None
        self._has_inner = len(family_of(optimizer)) > 1
        self._gradient_norm = GradientNorm(model, self._transport, offload, mpu)
        self._edits = GroupEdits(self._coordinator, model.module)
        self._watch = StepWatch(optimizer)
        self._post_hooks = LatePostHooks(optimizer)
        self.call: Call | None = None  # The call of the optimizer that is running.
        self.wholes: WholeMasters | None = None
        config = model.config
        self.form = StateForm.of(config)
        check_form(optimizer, self.form)
        self._counters: dict[Tensor, int] = {}  # Those of the optimizer's tensors, for stochastic rounding.
        self._rounding = Rounding(self.form, self._counters) if self.form.is_lean else None
        self._tried: set[Tensor] = set()  # The parameters that were in the optimizer at some trial.
        is_split = any(param in splits for param in model.module.parameters())
        if self._sharded or config.tensor_parallel.autotp_size > 1 or is_split:
            is_alone = self._transport.size == 1 and mpu is None
            needs = needs_of(optimizer, self._transport.device, config.zero_allow_untested_optimizer, is_alone)
            self._tried = {param for _, param in self.unenrolled()}
            if needs is not Needs.RANGES:
                hand = min(config.zero_config.reduce_bucket_size, LARGEST_HAND)
                on_host = bool(offload and offload.ratio)
                self.wholes = WholeMasters(self.masters, hand, on_host, needs is Needs.ONLY_WHOLE_TENSORS)
        if self.wholes and offload and offload.swap:
            warn_once(f"{type(optimizer).__name__} needs whole tensors, so its state stays in host memory, not on NVMe")

    # Masters.

    @property
    def is_torn(self) -> bool:
        """Whether an exception has left the last update, or the last load, half done."""
        return self._is_torn

    @is_torn.setter
    def is_torn(self, is_torn: bool) -> None:
        if self._is_torn and not is_torn:
            self._edits.settle()
        self._is_torn = is_torn
        self._coordinator.ledger.has_failed_update &= is_torn

    def follow_edits(self) -> None:
        """Carry the program's edits of the tensors in the optimizer's groups to the weights."""
        if not self._is_torn and not self._coordinator.ledger.depth:
            self._edits.follow()
        if self._originals and not self._has_inner:  # An inner optimizer may share the table.
            install_state_table(self)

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

    @property
    def optimized(self) -> dict[ShardedParameter, Tensor]:
        """What stands in the optimizer's groups, and has its state: the masters, unless it needs whole tensors."""
        return self.wholes.tensors if self.wholes else self.masters

    def original_of(self, master: Tensor) -> Tensor | None:
        return self._originals.get(master)

    def substitutes(self) -> list[Tensor]:
        """The tensors in the optimizer's groups that are not the client's parameters."""
        return [tensor for tensor in self.optimized.values() if tensor in self._originals]

    def enrol(self) -> None:
        """Put a master in the place of each trained parameter in the optimizer's groups."""
        self._coordinator.ledger.wait_for_weights()
        self._try_new_parameters()
        new = self._new_records()
        for record in new:
            self._make_master(record)
        if self.wholes:
            self.wholes.add(new)
        tables = state_tables(self.optimizer)
        for record in new:
            self._take_place(record, tables)
        self._substitute({record.param: self.optimized[record] for record in new})
        if self._sharded and self.model.stage.weights is Placement.REPLICATED:
            for group in self.optimizer.param_groups:
                for index, master in enumerate(group["params"]):
                    if master in self._originals:  # axolotl tells stages 1 and 2 by this attribute.
                        vars(self._originals[master])["param_idx_in_group"] = index
        # The optimizer's order may differ between ranks, so collectives follow the model's.
        self._chunks = {buffer: self._chunks[buffer] for buffer in self.model.members if buffer in self._chunks}
        self._grouping = self._current_grouping()
        self.follow_edits()

    @property
    def has_ranges(self) -> bool:
        """Whether the optimizer's groups hold flat ranges."""
        return self._sharded and not self.wholes

    def _try_new_parameters(self) -> None:
        new = {param for _, param in self.unenrolled()} - self._tried
        shares_model = self._transport.size > 1 and (self._sharded or bool(self.model.packer.experts))
        is_alone = not shares_model and (self._mpu is None or self._mpu.get_model_parallel_group().size() == 1)
        check_part(self.optimizer, self._transport.device, new, self.has_ranges, is_alone)
        self._tried |= new

    def _new_records(self) -> list[ShardedParameter]:
        new: dict[ShardedParameter, None] = {}
        for group in self.optimizer.param_groups:
            for param in group["params"]:
                record = record_of(param)
                if record is None or record not in self.reducer.bucket_of or self.optimized.get(record) is param:
                    continue
                if record in self.masters or (record in new and self._sharded):
                    raise ValueError(f"{record.name} is in the optimizer more than once")
                new[record] = None
        return list(new)

    def _make_master(self, record: ShardedParameter) -> None:
        chunk = self._chunk(record)
        chunk.records.append(record)
        shape = (record.stop - record.start,) if self._sharded else record.shape
        if not self._sharded and chunk.master is chunk.weights:
            master = record.param
        else:  # Unlike a plain view, this has a version counter of its own.
            master = torch.nn.Parameter(get_data(chunk.owned(record, chunk.master).view(shape)))
        if chunk.master is not chunk.weights:
            self._weights[master] = chunk.owned(record, chunk.weights).view(shape)
        self.masters[record] = master

    def _take_place(self, record: ShardedParameter, tables: dict[str, Any]) -> None:
        param = record.param
        master = self.optimized[record]
        if master is not param:
            self._originals[master] = param
            self._edits.add(master, record, is_whole_copy=bool(self.wholes))
            if not is_known(self.optimizer) or self.wholes:
                vars(master).update(client_attributes(param))
        self._counters[master] = counter_of(record.name) + (0 if self.wholes else record.start)
        # The optimizer's constructor may have made state, and so may steps before initialize().
        own_part = _kept_part if self.wholes else _own_part
        for path, table in tables.items():
            if state := table.pop(param, None):
                table[master] = {key: own_part(value, record, master) for key, value in state.items()}
                if (chunk := self._chunk(record)).swapped and not self.wholes and not path:
                    chunk.stow(record, table[master])

    def _substitute(self, substitutes: dict[Tensor, Tensor]) -> None:
        for group in self.optimizer.param_groups:
            group["params"][:] = [substitutes.get(param, param) for param in group["params"]]
        if not is_known(self.optimizer):
            substitute(self.optimizer, substitutes)

    def give_ranges(self) -> None:
        """Let an optimizer that has had whole tensors go on with flat ranges, and with no state."""
        assert self.wholes is not None
        wholes = self.wholes.tensors
        self.wholes = None
        self._watch.takes_empty_gradients = False  # It reduces its tensors.
        self._edits.clear()
        tables = state_tables(self.optimizer)
        for record, whole in wholes.items():
            del self._originals[whole]
            del self._counters[whole]
            for table in tables.values():
                table.pop(whole, None)
            self._take_place(record, tables)
        self._substitute({whole: self.masters[record] for record, whole in wholes.items()})

    def _chunk(self, record: ShardedParameter) -> Chunk:
        buffer = record.buffer
        offload = self._offload
        hosted = bool(offload and record.is_hosted(offload))
        parts = self._chunks.setdefault(buffer, {})
        if hosted not in parts:
            cut = offload.cut(buffer.layout, buffer.rank) if offload else 0
            start, stop = (0, cut) if hosted else (cut, len(buffer.shard))
            chunk = Chunk(buffer, start, stop, offload if hosted else None, self.form, not is_known(self.optimizer))
            parts[hosted] = chunk
            if chunk.swapped and is_one_pass(self.optimizer) and not self.wholes:
                for key in self.optimizer.STATES:  # A disk that is too small then shows at the start.
                    chunk.state(key, widened_dtype(chunk.master.dtype))
        return parts[hosted]

    @property
    def chunks(self) -> list[Chunk]:
        return [chunk for parts in self._chunks.values() for chunk in parts.values()]

    def views_of_weights(self, chunk: Chunk) -> list[Tensor]:
        return [self._weights.get(master, master) for master in map(self.masters.__getitem__, chunk.records)]

    def _in_sub_groups(self, chunk: Chunk) -> bool:
        """Other optimizers get one call a step where they can, as some keep totals over all parameters."""
        if chunk.visits or self.wholes or isinstance(self.optimizer, WholeTensorOptimizer):
            return False  # LAMB and Muon reach what is swapped through its mapping.
        if self._has_inner:
            return False  # An inner optimizer cannot be shown a sub-group, so it too goes through the mapping.
        if self._rounding and is_known(self.optimizer) and not steps_in_one_pass(self.optimizer):
            return True
        return chunk.swapped or bool(chunk.offload and chunk.has_copy and is_one_pass(self.optimizer))

    def empty_state(self, master: Tensor, key: str, dtype: torch.dtype) -> Tensor:
        """Room for an element-wise state of a master, where it belongs and in this engine's form.

        dtype: what the state has had so far, perhaps in another form.
        """
        if dtype.is_floating_point and (is_known(self.optimizer) or is_one_pass(self.optimizer)):
            dtype = widened_dtype(master.dtype)
        record = record_of(self._originals.get(master))
        with torch.inference_mode(False):
            if not record or self.wholes or not self._sharded:
                return torch.empty(master.shape, dtype=dtype, device=master.device)
            chunk = self._chunk(record)
            if chunk.swapped or self._in_sub_groups(chunk):
                return chunk.owned(record, chunk.state(key, dtype))
            return self.form.empty_state(
                key, dtype, len(master), lambda length, dtype: torch.empty(length, dtype=dtype, device=chunk.device)
            )

    def load_optimizer_state(self, state_dict: dict[str, Any]) -> None:
        """The optimizer's `load_state_dict`, which by itself would give all state the dtype of a lean master."""
        self.optimizer.load_state_dict(state_dict)
        if not self._rounding:
            return
        for saved, group in zip(state_dict["param_groups"], self.optimizer.param_groups, strict=True):
            for index, master in zip(saved["params"], group["params"], strict=True):
                for key, value in state_dict["state"].get(index, {}).items():
                    if not torch.is_tensor(value) or not value.dim():
                        continue
                    if value.shape == master.shape:
                        self.optimizer.state[master][key] = self.empty_state(master, key, value.dtype).copy_(value)
                    else:
                        self.optimizer.state[master][key] = value.to(master.device, copy=True)

    def adopt_edits(self) -> None:
        """Make the masters agree with the weights."""
        self._coordinator.ledger.wait_for_weights()
        self.model.reclaim()
        for chunk in self.chunks:
            chunk.pull()
        self._streams.finish()
        for chunk in self.chunks:
            chunk.adopt()

    def fetch_wholes(self) -> None:
        """Collective. Bring the optimizer's whole copies, if it has any, up to date with the masters."""
        if self.wholes:
            self._streams.finish()
            self.wholes.fetch()

    # Edits that the optimizer makes outside a step.

    def watch_own_methods(self, before: Callable[[], None]) -> None:
        """`before` runs ahead of each call of a method that the optimizer's class has added."""
        is_its_own_master = not (self._sharded or self.wholes or self.model.config.dtype)
        if not is_known(self.optimizer) and not is_its_own_master:
            self._own_methods = OwnMethods(self, before)

    def begin_edit(self, place: str, writes: bool) -> bool:
        """Collective. Return whether any rank writes to its masters. If so, all must call `end_edit` afterwards."""
        self._coordinator.barrier(place)
        if not any(self._transport.flags(writes)):
            return False
        self._check_not_gathered(place)
        self._coordinator.flush(place)
        self.model.release_retained()
        self.adopt_edits()
        self.fetch_wholes()
        return True

    @torch.no_grad()
    def end_edit(self) -> None:
        """Collective."""
        with self._coordinator.ledger.rewriting():
            self._write_back()
            self._push(self.chunks)
        self._edits.settle()
        for gather in [buffer.publish() for buffer in self._chunks]:
            gather.wait()

    def _write_back(self) -> None:
        if self.wholes:
            self.wholes.store()
        for chunk in self.chunks:
            if chunk.master is not chunk.weights:
                chunk.weights.copy_(chunk.master)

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
        self.norm = self._gradient_norm.of(grads) / scale
        self.overflow = not math.isfinite(self.norm)
        if self.overflow:
            self._gradient_norm.report_overflow(grads, self.scaler)
        elif grads:
            limit = self.model.config.gradient_clipping
            clipping = min(1.0, limit / (self.norm + 1e-6)) if limit else 1.0
            self.is_torn = True
            self._watch.begin()
            with contextlib.ExitStack() as stack:
                if self._own_methods:
                    stack.enter_context(self._own_methods.lifted())
                # Another class may call the hooks in the middle of its step, and whole copies cannot be edited later.
                if is_known(self.optimizer) and self._originals and not self.wholes:
                    stack.enter_context(self._post_hooks.held_back(self._originals))
                self._apply_in_step(grads, clipping / scale)
            self._watch.end()
            self.is_torn = False
            if not self._sharded:
                self.model.note_update()
        self.reducer.clear()
        self.scaler.update_scale(self.overflow)
        return not self.overflow

    def run_post_hooks(self) -> None:
        """Call this straight after `step`, once the shards may be read again."""
        if not self._post_hooks.are_due:
            return
        try:
            with torch.no_grad(), self._watch.watching(self.optimized, self.has_ranges, model_is_ready=True):
                self._post_hooks.run()
        except BaseException:
            self.is_torn = True
            self._coordinator.ledger.has_failed_update = True
            raise
        self.follow_edits()
        self._coordinator.publish_shards()

    @contextlib.contextmanager
    def _calling(self, call: Call) -> Iterator[None]:
        self.call = call
        try:
            with self._watch.watching(self.optimized, self.has_ranges):
                yield
        finally:
            self.call = None

    def check_overflow(self) -> bool:
        self.overflow = not math.isfinite(self._gradient_norm.of(self._gradients()))
        return self.overflow

    def _check_not_gathered(self, place: str) -> None:
        for record in self._coordinator.explicit.pinned():
            if record.full is None and record in self.reducer.bucket_of:
                raise RuntimeError(
                    f"{record.name} is still gathered, and would miss the update; leave GatheredParameters, or call "
                    f"partition() after all_gather(), before {place}"
                )

    def _gradients(self) -> Gradients:
        """Parameters that the optimizer does not have count neither in the norm nor in the overflow check."""
        self._check_not_gathered("step()")
        grads = {record: grad for record, grad in self.reducer.gradients().items() if record in self.masters}
        if not self._sharded:
            # The classes that we know either refuse a sparse gradient, or make of it what they make of its dense form.
            keeps_sparse = not is_known(self.optimizer)
            for record in [record for record, grad in grads.items() if grad.is_sparse]:
                grads[record] = grads[record].coalesce() if keeps_sparse else grads[record].to_dense()
        return grads

    def _apply_in_step(self, grads: Gradients, factor: float) -> None:
        """A rank whose optimizer raises, as for lack of memory, still joins the gathers that the others have begun."""
        unpublished = dict.fromkeys(self._chunks)
        try:
            self._apply(grads, factor, unpublished)
        except RanksOutOfStep:
            raise
        except Exception:
            self._coordinator.ledger.has_failed_update = True
            for buffer in unpublished:
                buffer.publish().wait()
            raise

    @contextlib.contextmanager
    def _drawing_as_replicas_do(self) -> Iterator[None]:
        """Under hybrid sharding several ranks make the same update, so any noise in it must be the same too."""
        mesh = next(iter(self._chunks)).mesh
        device = self._transport.device
        with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=mesh.replicate is not None):
            if mesh.replicate:
                self._replicated_steps += 1
                seed = digest((self.norm, self._replicated_steps, mesh.shard.rank))
                torch.default_generator.manual_seed(seed)
                if device.type == "cuda":
                    torch.cuda.manual_seed(seed)
            yield

    def _apply(self, grads: Gradients, factor: float, unpublished: dict[FlatBuffer, None]) -> None:
        chunks = self.chunks
        in_sub_groups = dict.fromkeys(filter(self._in_sub_groups, chunks))
        others = [chunk for chunk in chunks if chunk not in in_sub_groups]
        if self.wholes:
            for chunk in chunks:
                chunk.adopt()
            self.wholes.fetch()
            whole_grads = self.wholes.gradients(grads)
            try:
                with self._drawing_as_replicas_do(), self.wholes.shown_to(self.optimizer), self._calling(Call.KEPT):
                    call_optimizer(self.optimizer, whole_grads, {}, (), factor, self._rounding)
            finally:
                self._write_back()
            self._push(chunks)
        else:
            self._update_in_turns(others, grads, factor, is_all=not in_sub_groups)
        if not in_sub_groups:
            unpublished.clear()
            self._arrivals.publish({buffer: self.model.members[buffer] for buffer in self._chunks})
            return
        limit = self.model.config.zero_config.sub_group_size
        step = SubGroupStep(self.optimizer, self.masters, list(in_sub_groups), grads, factor, limit, self._rounding)
        with step:
            for buffer, parts in self._chunks.items():
                for chunk in filter(in_sub_groups.__contains__, parts.values()):
                    with self._calling(Call.PIECES):
                        step.update(chunk)
                    chunk.join()
                del unpublished[buffer]
                buffer.publish().wait()  # This overlaps with the host's work on the next buffer.

    def _update_in_turns(self, chunks: list[Chunk], grads: Gradients, factor: float, is_all: bool) -> None:
        """Weights that visit the device come a chunk at a time, if the optimizer can be called for each."""
        in_turn = [chunk for chunk in chunks if chunk.visits and steps_in_one_pass(self.optimizer)]
        turns = [[chunk for chunk in chunks if not (in_turn and chunk.visits)], *([chunk] for chunk in in_turn)]
        try:
            for turn, following in zip(turns, [*turns[1:], []], strict=True):
                for chunk in turn + following:
                    if chunk.visits:
                        chunk.begin_visit()
                self._update(turn, grads, factor, is_all=is_all and not in_turn)
        finally:
            self._end_visits(chunks)

    def _update(self, chunks: list[Chunk], grads: Gradients, factor: float, is_all: bool) -> None:
        """One call of the optimizer. If these are all chunks, it is made even on a rank that owns no gradient."""
        for chunk in chunks:
            if chunk.visits:
                chunk.join()
                self._follow_weights(chunk)
                self._gather_state(chunk)
        # Code that we do not know may not expect a gradient to be missing, so its empty ranges get empty ones.
        is_foreign = not is_known(self.optimizer) or bool(programs_hooks(self.optimizer))
        with_empty = is_all and is_foreign and self._watch.takes_empty_gradients
        owned = [record for chunk in chunks for record in chunk.records if with_empty or record.start < record.stop]
        by_master = {self.masters[record]: grads[record] for record in owned if record in grads}
        if by_master or is_all:
            arrays = ((chunk.master, chunk.weights) for chunk in chunks)
            call = Call.RANGES if self._sharded else Call.EVERYTHING
            with self._calling(call if is_all else Call.PIECES):
                call_optimizer(self.optimizer, by_master, self._weights, arrays, factor, self._rounding)
        for chunk in chunks:
            if chunk.swapped and self.form.narrow_moments:  # LAMB and Muon have made theirs in memory.
                for record in chunk.records:
                    chunk.stow(record, self.optimizer.state.get(self.masters[record], {}))
        self._push(chunks)
        self._end_visits(chunks)

    def _end_visits(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if chunk.visits and chunk.weights is not chunk.shard:
                chunk.end_visit()
                self._follow_weights(chunk)

    def _follow_weights(self, chunk: Chunk) -> None:
        for record in chunk.records:
            if chunk.master is chunk.weights:
                set_data(self.masters[record], chunk.owned(record, chunk.weights))
            else:
                self._weights[self.masters[record]] = chunk.owned(record, chunk.weights)

    def _gather_state(self, chunk: Chunk) -> None:
        """A load puts state beside its master, which between steps may be the shard on the host."""
        counts_on_device = any(group.get("fused") or group.get("capturable") for group in self.optimizer.param_groups)
        for record in chunk.records:
            state = self.optimizer.state.get(self.masters[record], {})
            for key, value in state.items():
                if torch.is_tensor(value) and value.device != chunk.device and (value.dim() or counts_on_device):
                    state[key] = value.to(chunk.device)

    def _push(self, chunks: list[Chunk]) -> None:
        """Copy updated weights to the shards that lie in the other memory."""
        copied = [chunk for chunk in chunks if chunk.weights is not chunk.shard]
        for chunk in copied:
            chunk.push()
        if any(is_swapped(chunk.shard) for chunk in copied):
            self._streams.finish()  # The next reader is the disk.
        for chunk in copied:
            chunk.join()

    def close(self) -> None:
        """Give the optimizer its parameters back. State that describes only a range of them is dropped."""
        if self._own_methods:
            self._own_methods.remove()
        tables = state_tables(self.optimizer)
        for master, param in self._originals.items():
            for table in tables.values():
                table.pop(master, None)
            vars(param).pop("param_idx_in_group", None)
        self._substitute(self._originals)
        self._edits.clear()
        self.wholes = None
        self.masters = {}
        self._chunks = {}
        self._weights = {}
        self._originals = {}
        self._tried = set()
        self._counters.clear()


def _kept_part(value: Any, record: ShardedParameter, whole: Tensor) -> Any:
    """One entry of a parameter's state, for its whole copy. That is empty on all ranks but its keeper."""
    if not torch.is_tensor(value) or (not value.dim() and record.shape):
        return value
    dtype = widened_dtype(whole.dtype) if value.is_floating_point() else value.dtype
    if not whole.numel():
        return whole.new_empty(whole.shape, dtype=dtype)
    if value.shape == record.shape:
        value = joined_slices(record, value)
    return value.to(whole.device, dtype)


def _own_part(value: Any, record: ShardedParameter, master: Tensor) -> Any:
    """This rank's range of one entry of a parameter's state, if that has one value for each element."""
    if not torch.is_tensor(value) or value.shape != record.shape or (not value.dim() and record.stop == record.start):
        return value
    part = value.reshape(-1)[record.start : record.stop].view(master.shape)
    dtype = widened_dtype(master.dtype) if value.is_floating_point() else value.dtype
    return part.to(master.device, dtype, copy=True)
