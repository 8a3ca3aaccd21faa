"""The facade of the core: all that an engine asks of ZeRO."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from deepspeed._comm.host import RanksOutOfStep
from deepspeed._config.offload import OffloadStateTypeEnum
from deepspeed._config.training import DeepSpeedConfig
from deepspeed._utils.leaf_modules import mark_from_config
from deepspeed._utils.logging import warn_once
from deepspeed._utils.signals import signals_held_back
from deepspeed._utils.torch_internals import in_backward
from deepspeed._utils.wrappers import plain_parameters

from . import access, habits
from .arrival import Arrivals
from .axes import make_mesh
from .coordinator import coordinator_for
from .group import Policy
from .mesh import Placement
from .model import Model
from .module_hooks import ModelHooks
from .offload.placement import Offload
from .offload.states import OffloadedStates
from .optim.intercepts import Intercepts, intercepts_of
from .optim.update import Updater
from .optim.whole_tensors import lend_pieces
from .parameter import ShardedParameter, check_loaded, record_of, records_of
from .passes import Passes
from .reducer import Reducer
from .window import Window


class Sharding:
    """Shards one model and its optimizer. With no optimizer the model only evaluates.

    All ranks of `group` must make one, and must call alike the methods that say that they are collective.

    mpu: the client's model-parallel grid, if the gradient norm has to span it.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        config: DeepSpeedConfig,
        group: dist.ProcessGroup,
        device: torch.device,
        mpu: Any = None,
    ) -> None:
        zero = config.zero_config
        trains = optimizer is not None
        self.stage = zero.stage
        self.optimizer_offload = Offload.of(config, "offload_optimizer") if self.stage and trains else None
        self.retired = False
        self.mpu = mpu
        coordinator = self.coordinator = coordinator_for(group, device)
        self.window = Window(config, coordinator.ledger)
        self.mesh = make_mesh(coordinator.transport, zero, trains)
        self._passes = Passes(coordinator, self.window, trains)
        policy = Policy(
            live_limit=zero.max_live_parameters,
            reuse_limit=zero.max_reuse_distance,
            prefetch_limit=zero.prefetch_bucket_size,
            offload=Offload.of(config, "offload_param") if self.stage == 3 else None,
            join_backward=self._passes.join_backward,
            reattach=self._reattach_hooks,
            move_shard=lambda record, to_host: self._states.move_shard(record, to_host),
        )
        if self.stage == 3:
            mark_from_config(module, zero.leaf_module)
        self.model = Model(module, config, coordinator, self.mesh, policy)
        self.model.trains = trains
        self.hooks = ModelHooks(module, coordinator, policy, self._passes.begin_forward, self.model.packer.is_whole)
        dtypes = {param.dtype for param in module.parameters() if not config.dtype}
        self.reducer = Reducer(self._passes, config, self.optimizer_offload, dtypes)
        self._arrivals = Arrivals(coordinator.ledger, overlap=self.stage in (1, 2) and zero.overlap_comm is not False)
        self.updater: Updater | None = None
        if optimizer is not None:
            self.updater = Updater(
                optimizer, self.model, self.reducer, self._passes, self._arrivals, self.optimizer_offload, mpu
            )
        self._states = OffloadedStates(self.model, self.reducer, self.updater, coordinator.ledger)
        self._intercepts: Intercepts | None = None
        self._refresh()
        if self.updater:
            habits.watch(self.updater)
            self.updater.facade = self
            lend_pieces(self.updater)
            self.updater.fetch_wholes()
            self.updater.watch_own_methods(before=self._states.reload)

    # Training.

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """The context of a forward that the engine runs."""
        if not self.coordinator.ledger.depth:
            self._recover()
            self._refresh()
            self._states.before_forward()
            self._notice_conversion()
            self.coordinator.publish_shards()
        try:
            yield
        except BaseException as error:
            self.coordinator.ledger.has_failed = True
            if not isinstance(error, Exception):  # torch calls no hook after a KeyboardInterrupt or a SystemExit.
                self.coordinator.abandon()
            raise

    def backward(self) -> contextlib.AbstractContextManager:
        """The context of a backward that the engine runs, on a loss that it has scaled."""
        self._recover()
        self._passes.end_forward()
        return self.reducer.driving()

    def step(self, then: Callable[[bool], None] = lambda applied: None, epoch: int | None = None) -> None:
        """Collective. Update and clear the gradients, unless they are not finite.

        then: gets whether the update was applied. No signal handler runs in the middle of this call, so
            one that saves a checkpoint finds a whole number of steps.
        epoch: that of this rank's data. The ranks warn if theirs differ.
        """
        habits.notice_reads_of_grad(False)
        with signals_held_back():
            self._states.reload()
            self._passes.end_forward()
            self.coordinator.epoch = epoch
            try:
                self.reduce("step()", for_update=True)
            finally:
                self.coordinator.epoch = None
            try:
                with self.coordinator.ledger.rewriting():
                    applied = self.checked_updater().step()
                self.checked_updater().run_post_hooks()
            except BaseException:
                self.coordinator.ledger.has_failed = True
                raise
            then(applied)

    def zero_grad(self, beyond_optimizer: bool = False) -> None:
        """Drop the gradients so far, unless `engine.step()` has already accepted them all into an open window.

        Loops written for upstream clear gradients before every micro-batch, and expect accumulation to go on.

        beyond_optimizer: also clear the gradients of the module's parameters that the optimizer does not have.
        """
        self._recover()
        self._drop_failed_window()
        if self.window.may_be_cleared:
            self.reducer.clear()
            if beyond_optimizer:
                self.reducer.clear_unoptimized()

    def drop_gradient(self, record: ShardedParameter, set_to_none: bool) -> None:
        """This is `zero_grad` for one parameter. A hook that clears `.grad` inside a pass means only what is there."""
        self._recover()
        if self.window.may_be_cleared and not self.coordinator.ledger.depth and not in_backward():
            self.reducer.drop(record, set_to_none)

    def forget_failure(self) -> None:
        """Drop what an exception on any rank has left in the buckets, where torch's `zero_grad` cannot reach it."""
        self._recover()
        self._drop_failed_window()
        if self.window.has_failed:
            self.reducer.clear()

    def _drop_failed_window(self) -> None:
        """After an exception, a `zero_grad` of all ranks starts the window again. One rank alone may just try again."""
        window = self.window
        if not window.is_open or not window.has_failed or self.coordinator.ledger.depth:
            return
        if self.coordinator.pause("zero_grad() after an exception", defers=True):
            warn_once("zero_grad() after an exception drops the whole accumulation window, which then starts again")
            window.restart()

    def clear_after_failure(self) -> None:
        """Collective, straight after a barrier. Start the window again if any rank has had an exception in it."""
        self._recover()
        if self.updater and any(self.coordinator.transport.flags(self.window.has_failed)):
            self.window.restart()
            self.zero_grad()

    def send_gradients(self) -> None:
        """Start reducing what this rank has held back. The other ranks join at their next call."""
        self._recover()
        self.model.note_edits()
        self.reducer.send_held_back()

    def reduce(self, place: str, for_update: bool = False) -> None:
        """Collective. This is `flush`, after which every gradient so far has been reduced as well."""
        self.checked_updater()
        self._recover()
        self._refresh()
        self.send_gradients()
        self.flush(place, for_update)
        self._sum_replicas(for_update)

    def reduce_one(self, record: ShardedParameter, place: str) -> None:
        """Collective. This is `reduce` for one parameter, in a time that does not grow with the number of others."""
        self.checked_updater()
        self._recover()
        self.model.note_edits([record])
        self.reducer.send_held_back([record])
        self.coordinator.flush(place)
        self.model.reclaim([record])
        self._sum_replicas(for_update=False)

    def _sum_replicas(self, for_update: bool) -> None:
        if self.mesh.replicate:
            self.reducer.sum_replicas()
            if not for_update:
                self.coordinator.transport.streams.finish()

    def has_overflow(self) -> bool:
        """Collective. Whether the gradients so far would make the update be skipped."""
        self._states.reload(only=OffloadStateTypeEnum.lp_grads)
        self.reduce("check_overflow()")
        return self.checked_updater().check_overflow()

    def set_wire_dtype(self, dtype: torch.dtype) -> None:
        """Reduce gradients in another dtype from now on. All ranks must do so between the same two updates."""
        self._check_between_updates("communication_data_type")
        self.reducer.set_wire_dtype(dtype)

    def set_loss_scale(self, scale: float) -> None:
        scaler = self.window.scaler
        if not 0 < scale < math.inf:
            raise ValueError(f"a loss scale must be above 0 and finite, not {scale}")
        if scale != scaler.cur_scale:
            self._check_between_updates("the loss scale")
        scaler.cur_scale = float(scale)

    def _check_between_updates(self, what: str) -> None:
        if self.reducer.unread:
            raise RuntimeError(f"{what} cannot change between a backward and its update")

    # Weights.

    def flush(self, place: str, for_update: bool = False) -> None:
        """Collective. Afterwards the shards hold every edit, and may be read or written. `place` names the call."""
        self._recover()
        self._refresh()
        self.coordinator.flush(place, for_update=for_update)
        self.model.reclaim()

    def adopt_edits(self) -> None:
        """Make the optimizer's masters agree with the weights, which the program may have edited."""
        self._refresh()
        if self.updater:
            self.updater.adopt_edits()

    def before_checkpoint(self, place: str) -> None:
        """Collective. This is `flush`, which also leaves a forward that an interrupt has left open."""
        if self.updater:
            self.checked_updater()
        self._recover()
        self._passes.end_forward()
        self.flush(place)

    def publish(self) -> None:
        """Collective. After each rank has written its ranges of persistent parameters, give all ranks all of them."""
        buffers = dict.fromkeys(record.buffer for record in self.model.names)  # Some may be another engine's.
        for gather in [buffer.publish() for buffer in buffers]:
            gather.wait()
        if self.updater:
            self.updater.fetch_wholes()

    @contextlib.contextmanager
    def generating(self, gather: bool) -> Iterator[bool]:
        """The context of a `generate`. With `gather`, the whole model is gathered, and runs as a plain one.

        It yields whether that was done. Unlike `GatheredParameters` it ends with no barrier, so a rank that is done
        need not wait for the others.
        """
        self._recover()
        ledger = self.coordinator.ledger
        if self.retired or ledger.depth:  # A forward that generates stays within its pass.
            yield False
            return
        self._states.before_forward()
        if not gather or self.stage < 3:
            yield False
            return
        records = records_of(plain_parameters(self.model.module))
        records = [record for record in records if record.is_hidden and record.ledger is ledger]
        check_loaded(records)
        ledger.stale |= bool(records)  # What earlier passes left gathered would be a second copy.
        access.gather(self.coordinator, records)
        hooked = bool(self.hooks.handles)
        self.hooks.detach()
        try:
            yield True
        finally:
            self.coordinator.explicit.unpin(records, final=True)
            self.coordinator.explicit.close_unedited(records)  # The next agreement stores any edits.
            if hooked:
                self.hooks.attach()

    # Memory.

    def nbytes(self) -> tuple[int, int, int]:
        """The bytes of this rank's weights, gradients and masters, as they were really laid out."""
        weights = sum((buffer.shard if buffer.full is None else buffer.full).nbytes for buffer in self.model.members)
        weights += sum(param.nbytes for param in plain_parameters(self.model.module) if not record_of(param))
        sharded = self.model.stage.gradients is Placement.SHARDED
        gradients = sum((each.width if sharded else each.numel) * each.dtype.itemsize for each in self.reducer.buckets)
        masters = sum(master.nbytes for master in self.updater.masters.values()) if self.updater else 0
        return weights, gradients, masters

    def offload_states(self, include: Iterable[str] | None, device: str, pin_memory: bool, non_blocking: bool) -> None:
        """Collective. Move the kinds of state in `include`, or all, from the device to the host."""
        kinds = self._states.choose(include, device)
        if kinds is None:
            return
        if self.updater:
            self.reduce("offload_states()")
        else:
            self.flush("offload_states()")
        if kinds & {OffloadStateTypeEnum.lp_grads, OffloadStateTypeEnum.contiguous_grad_buffer}:
            self.free_idle_buffers()
            for bucket in self.reducer.buckets:
                if not bucket.used and not bucket.in_place:
                    bucket.clear(free=True)
        self._states.offload(kinds, pin_memory, non_blocking)

    def devices_of(self, kind: str) -> set[torch.device]:
        """Where this rank has a kind of state now."""
        kind = OffloadStateTypeEnum(kind)
        updater = self.updater
        masters = list(updater.masters.values()) if updater else []
        tensors: list[Any] = masters
        if kind is OffloadStateTypeEnum.lp_params:
            tensors = [buffer.shard for buffer in self.model.members]
        elif kind is OffloadStateTypeEnum.optim_states and updater:
            states = (updater.optimizer.state.get(master, {}) for master in masters)
            tensors = [value for state in states for key, value in state.items() if key != "step"]
        elif kind is not OffloadStateTypeEnum.hp_params:
            tensors = [total for bucket in self.reducer.buckets for total in bucket.totals_on_device()]
        return {tensor.device for tensor in tensors if torch.is_tensor(tensor)}

    def reload_states(self, non_blocking: bool) -> None:
        self._states.reload(non_blocking)

    def free_idle_buffers(self) -> None:
        for transport in {self.coordinator.transport, *(buffer.transport for buffer in self.model.members)}:
            transport.pool.clear()

    def empty_caches(self) -> None:
        """Collective. Let go of gathered parameters and idle buffers."""
        self.flush("empty_partition_cache()")
        if not self.model.trains:  # Its updates would do this.
            self.model.release_retained()
        self.free_idle_buffers()

    def destroy(self) -> None:
        """Stop training, and free all that is not the weights."""
        self._recover()
        # After a failure, ranks that got further still need this one's part in the pass.
        with contextlib.suppress(RanksOutOfStep):
            self.coordinator.finish_pass()
            if self.window.has_failed and not self.retired:  # They may have yet to begin their backward.
                self.coordinator.pause("destroy() after an exception", defers=True)
        self.retire()
        self.coordinator.prefetcher.let_go()
        self.free_idle_buffers()

    # The engine's hold on the parameters and the optimizer.

    def intercept(self, takes_over: bool) -> None:
        """Watch `zero_grad` of the module and the optimizer.

        takes_over: they cannot see the reduced gradients, so `zero_grad` here takes their place.
        """
        optimizer = self.checked_updater().optimizer
        self._intercepts = Intercepts(self, self.model.module, optimizer, self.reducer, takes_over)

    def lease(self) -> object:
        """Training stops when the result is dropped. Whatever can take a step should hold it."""
        return _Lease(self)

    def checked_updater(self) -> Updater:
        if self.retired:
            raise RuntimeError("this engine was destroyed, or a later initialize() has taken over its parameters")
        assert self.updater is not None
        return self.updater

    def rehook(self, record: ShardedParameter) -> None:
        self.reducer.rehook(record)

    def yields(self, record: ShardedParameter, is_wanted: bool) -> bool:
        """Whether this engine must retire for a later one that has the parameter, in its optimizer if `is_wanted`."""
        return not self.model.trains or (is_wanted and record in self.checked_updater().masters)

    def release(self, record: ShardedParameter) -> None:
        """Give up a parameter that the optimizer does not have."""
        self.reducer.release(record)
        record.trainer = None
        self._passes.reset((), ())

    def retire(self) -> None:
        """Stop training. The weights stay usable, and another engine may take them."""
        self.coordinator.ledger.wait_for_weights()
        self._states.before_forward()
        self.retired = True
        self._stop_training()
        for record in self.reducer.bucket_of:
            record.trainer = None
        self.reducer.close()
        if self._intercepts:
            self._intercepts.remove()
        if self.updater:
            self.updater.close()
        self.model.release_retained()
        self._passes.reset((), ())
        self.hooks.detach()

    def _stop_training(self) -> None:
        self.reducer.unhook_all()
        self.model.stop_training()
        self._passes.trains = False  # Or a later backward at stage 3 would follow the plan that reduces.

    def _recover(self) -> None:
        self.coordinator.recover()

    def _refresh(self) -> None:
        """Follow the model and the optimizer as parameters are added or unfrozen. It is collective if any were."""
        model = self.model
        updater = None if self.retired else self.updater
        if updater:
            updater.follow_edits()
        regrouped = updater is not None and updater.was_regrouped()
        if updater and regrouped:
            model.include(updater.unenrolled())
        if model.may_have_changed():
            self._repack()
        elif not regrouped:
            return
        if updater:
            with torch.inference_mode(False), torch.no_grad():  # The forward that gets here may be an evaluation.
                updater.enrol()

    def _repack(self) -> None:
        model = self.model
        if params := model.unpacked():
            self._states.reload()
            trained = model.pack(params)
            for records in trained.values():
                for record in records:
                    record.trainer = self
            self.reducer.add(trained, filter(None, map(record_of, model.module.parameters())))
        model.take_stock()
        self._arrivals.watch(model.module)
        if params:
            # With nothing to gather, a guess at the order of the reductions costs nothing.
            guess = self.reducer.buckets[::-1] if self.stage < 3 else []
            self._passes.reset(list(model.names), guess)
        if params and self.stage == 3:
            self.hooks.attach()
        else:
            self._reattach_hooks()

    def _reattach_hooks(self) -> None:
        if self.hooks.handles and not self.coordinator.ledger.depth:
            self.hooks.attach()

    def _notice_conversion(self) -> None:
        """`module.to(...)` and back replaces the data of every parameter, so one of them tells."""
        if self.reducer.buckets and torch.is_grad_enabled():
            record = self.reducer.buckets[0].records[0]
            if record.full is not None and not record.pins and record.was_replaced():
                self.model.reclaim()


class _Lease:
    """The gradient hooks close a cycle inside autograd, which the garbage collector cannot see. This breaks it."""

    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding

    def __del__(self) -> None:
        self._sharding._stop_training()


def trainer_of(param: Tensor) -> Sharding | None:
    """The facade that trains a parameter."""
    record = record_of(param)
    return cast(Sharding | None, record and record.trainer)


def sharding_of(optimizer: object) -> Sharding | None:
    """The facade that has taken over an optimizer."""
    intercepts = intercepts_of(optimizer)
    return cast(Sharding | None, intercepts.owner if intercepts and intercepts.takes_over else None)
