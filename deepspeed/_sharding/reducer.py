"""Sums gradients across ranks, a bucket at a time.

One rule keeps every loop right: a gradient is either still in `param.grad`, or has been *taken* by a bucket, and a
reduction *adds* its result to what came before. So a gradient may come many times, late, or never, and holding it
back (accumulation below stage 2, `no_sync`, `ds_grad_is_ready`) only means leaving it where autograd put it.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from deepspeed._comm.host import RanksOutOfStep, digest
from deepspeed._config.training import DeepSpeedConfig
from deepspeed._utils.logging import warn_once
from deepspeed._utils.signals import signals_held_back
from deepspeed._utils.torch_internals import making_aliases, plain_tensor_ops, set_grad

from .bucket import Bucket, InFlight, Settings
from .buffer import FlatBuffer
from .habits import notice_reads_of_grad
from .layout import runs
from .mesh import STAGES, Placement
from .offload.placement import Offload
from .parameter import ShardedParameter
from .passes import Passes


@dataclass
class _Filling:
    """A bucket that has some of this backward's gradients."""

    missing: set[ShardedParameter]
    last_arrival: int = 0  # A reading of the reducer's clock.


class Reducer:
    # The reducer whose engine.backward() is running. A graph may run through other engines' parameters too.
    driver: ClassVar["Reducer | None"] = None

    def __init__(
        self, passes: Passes, config: DeepSpeedConfig, offload: Offload | None, dtypes: Iterable[torch.dtype]
    ) -> None:
        """dtypes: those of the model's parameters."""
        self._passes = passes
        self._coordinator = passes.coordinator
        self._window = passes.window
        self._bucket_size = config.zero_config.reduce_bucket_size
        stage = STAGES[config.zero_config.stage]
        accumulation = config.data_types.grad_accum_dtype
        self._gathers = stage.weights is Placement.SHARDED
        self._can_wait = stage.gradients is Placement.REPLICATED
        # Gradients that wait in `param.grad` add up in the parameter's dtype, which may not be the one asked for.
        self._every_backward = not self._can_wait or accumulation not in (None, config.dtype or torch.float32)
        # A sum over the ranks could overflow in fp16, and at stage 0 the program reads the mean from `param.grad`.
        narrow = torch.float16 in {*dtypes, config.dtype, accumulation, config.communication_data_type}
        divides_late = stage.optimizer is Placement.SHARDED and not narrow
        self._settings = Settings(passes.key, accumulation, config.communication_data_type, offload, divides_late)
        self.buckets: list[Bucket] = []
        self.bucket_of: dict[ShardedParameter, Bucket] = {}
        self.unread = False  # A backward has run, and no update has taken its gradients.
        self._held_back = False  # This rank has a gradient that it has not sent.
        self._active = False  # A backward is running.
        self._reducing = False  # The running backward reduces its gradients.
        self._clock = 0  # The elements of gradient that have arrived so far.
        self._filling: dict[Bucket, _Filling] = {}
        self._spans: dict[Bucket, int] = {}
        self._in_flight = InFlight()
        self._hooks: dict[ShardedParameter, tuple[Any, ...]] = {}

    @property
    def scale(self) -> float:
        """The factor by which the reduced gradients exceed the mean gradient of the loss."""
        ranks = self._coordinator.transport.size if self._settings.divides_late else 1
        return self._window.scaler.cur_scale * ranks

    def scale_of(self, record: ShardedParameter) -> float:
        return self.scale if self.bucket_of[record].optimized else self._window.scaler.cur_scale

    def set_wire_dtype(self, dtype: torch.dtype) -> None:
        """Reduce in another dtype from now on. No gradient may be on its way."""
        divides_late = self._settings.divides_late and dtype is not torch.float16
        self._settings = replace(self._settings, wire_dtype=dtype, divides_late=divides_late)
        for bucket in self.buckets:
            bucket.configure(self._settings)

    # Buckets and hooks.

    def add(self, members: Mapping[FlatBuffer, Sequence[ShardedParameter]], order: Iterable[ShardedParameter]) -> None:
        """Reduce the gradients of these buffers from now on. `order` has all parameters, as the module lists them."""
        kinds: dict[tuple[Any, ...], list[FlatBuffer]] = {}
        for buffer in members:
            kinds.setdefault((buffer.dtype, buffer.stage, buffer.optimized, buffer.mesh), []).append(buffer)
        for alike in kinds.values():
            for run in runs(((buffer, buffer.numel) for buffer in alike), self._bucket_size):
                own = {buffer: members[buffer] for buffer in run}
                bucket = Bucket(own, self._settings, self._in_flight, self._coordinator.ledger)
                self.buckets.append(bucket)
                for record in bucket.records:
                    self.bucket_of[record] = bucket
                    self.hook(record)
                self._held_back |= bucket.holds_back()
        self._measure_spans(order)

    def release(self, record: ShardedParameter) -> None:
        """Stop reducing a parameter's gradient. One that is left from before the last update is dropped."""
        self._unhook(record)
        bucket = self.bucket_of.pop(record)
        bucket.release(record)
        if not bucket.records:
            self.buckets.remove(bucket)
        if not self.unread:
            set_grad(record.param, None)

    def _measure_spans(self, order: Iterable[ShardedParameter]) -> None:
        """A bucket of norm weights is small, but its gradients come from one end of the backward to the other."""
        self._spans = {bucket: bucket.numel for bucket in self.buckets}
        first: dict[Bucket, int] = {}
        position = 0
        for record in order:
            if bucket := self.bucket_of.get(record):
                start = first.setdefault(bucket, position)
                position += record.numel
                self._spans[bucket] = max(position - start, bucket.numel)

    def hook(self, record: ShardedParameter) -> None:
        self._unhook(record)
        bucket = self.bucket_of[record]
        param = record.param
        with making_aliases():
            trainable = param.requires_grad
            param.requires_grad = True  # The method would refuse inside a transform of `torch.func`.
            node = torch.autograd.graph.get_gradient_edge(param).node
            param.requires_grad = trainable
        # The parameter holds its node only weakly, so the node is kept here.
        self._hooks[record] = (
            node,
            node.register_prehook(
                functools.partial(self._rescale, bucket.arrival_factor * self._window.gradient_factor)
            ),
            node.register_hook(functools.partial(self._arrived, bucket, record)),
        )

    def rehook(self, record: ShardedParameter) -> None:
        """A parameter that changes its dtype or device, even for a moment, gets a new node from autograd."""
        if record in self._hooks:
            self.hook(record)

    def _unhook(self, record: ShardedParameter) -> None:
        for handle in self._hooks.pop(record, ())[1:]:
            handle.remove()

    def unhook_all(self) -> None:
        for record in list(self._hooks):
            self._unhook(record)

    # The two hooks run for every gradient, so they call little else in the common case.

    def _rescale(self, factor: float, grads: tuple[Tensor | None, ...]) -> tuple[Tensor, ...] | None:
        """Apply what engine.backward() would have applied to the loss."""
        driver = Reducer.driver
        if (driver is self and factor == 1) or grads[0] is None:
            return None
        window = self._window
        if driver:
            factor *= window.loss_factor / driver._window.loss_factor
        else:
            if not window.loss_was_scaled and window.scaler.cur_scale != 1:
                warn_once("small fp16 gradients underflow in a plain loss.backward(); call engine.backward(loss)")
            factor *= window.plain_backward_factor()
        return None if factor == 1 else (grads[0] * factor,)

    def _arrived(self, bucket: Bucket, record: ShardedParameter, *_: Any) -> None:
        if not self._active:
            self._join_backward()
        param = record.param
        with plain_tensor_ops():
            grad = param.grad
            if grad is None:
                return
            if not self._reducing or not param.__dict__.get("ds_grad_is_ready", True):
                self._held_back = True
                return
            if bucket not in self._filling:
                self._start_filling(bucket)
                if param.grad is None:  # The bucket's turn came meanwhile, and took the gradient along.
                    return
            bucket.take(record, grad)
        self._clock += record.numel
        filling = self._filling[bucket]
        filling.last_arrival = self._clock
        filling.missing.discard(record)
        if not filling.missing:
            self._send(bucket)

    def _start_filling(self, bucket: Bucket) -> None:
        # A bucket with an unused parameter never fills. It goes out once backward has clearly moved on.
        for other, filling in list(self._filling.items()):
            if self._clock - filling.last_arrival > 2 * max(self._spans[other], bucket.numel):
                self._send(other)
        self._filling[bucket] = _Filling({record for record in bucket.records if record.param.requires_grad})

    def _send(self, bucket: Bucket) -> None:
        self._filling.pop(bucket, None)
        bucket.move()
        self._coordinator.reduce_in_turn(bucket, self._can_wait)

    # The start and the end of a backward.

    def _join_backward(self) -> None:
        if not self._active:
            self._begin()
            self._coordinator.at_end_of_backward(self._end)

    def _begin(self, flush: bool = False) -> None:
        notice_reads_of_grad(False)
        self._coordinator.waits.note_use()
        self._coordinator.ledger.wait_for_weights()
        self._reducing = flush or self._window.reduces_now(self._every_backward)
        if self._reducing or self._gathers:
            self._coordinator.enter(self._passes, self._passes.backward(self._reducing, is_last=flush))
        self._active = True
        self.unread = True
        self._window.fresh_gradients = True

    def _end(self, failed: bool = False) -> None:
        if not self._active:
            return
        self._active = False
        try:
            if self._reducing and not failed:
                self._send_the_rest()
        except BaseException:
            failed = True
            raise
        finally:
            self._held_back |= failed
            self._coordinator.ledger.has_failed |= failed
            self._filling.clear()
            if self._reducing or self._gathers:
                self._coordinator.leave(failed)
        notice_reads_of_grad(True)

    def _send_the_rest(self) -> None:
        for bucket in reversed(self.buckets):
            if self._held_back:
                bucket.sweep(everything=True)
            if bucket.has_gradients and bucket not in self._coordinator.runner.waiting:
                self._send(bucket)
        self._held_back = False

    @contextlib.contextmanager
    def driving(self, flush: bool = False) -> Iterator[None]:
        """The context of a backward that the engine runs itself, on a loss that it has scaled."""
        with signals_held_back():
            outer = Reducer.driver
            Reducer.driver = self
            try:
                self._begin(flush)
                yield
            except BaseException:
                self._end(failed=True)
                raise
            finally:
                Reducer.driver = outer
            self._end()

    def send_held_back(self, among: Sequence[ShardedParameter] | None = None) -> None:
        """Reduce what this rank has held back, or the program has assigned. The others join at their next agreement.

        among: the parameters on which to look for an assigned gradient, if not all.
        """
        if among is None:
            assigned = [bucket.holds_back() for bucket in self.buckets]
        else:
            assigned = [self.bucket_of[record].holds_back([record]) for record in among]
        if self._held_back or any(assigned):
            self._held_back = True
            with self.driving(flush=True):
                pass

    # The results.

    def sum_replicas(self) -> None:
        """Collective, straight after a barrier. Do what the last backward has left undone under hybrid sharding."""
        if not self._coordinator.uneven_reductions(self._passes):  # `gradients` raises for that.
            for bucket in self.buckets:
                bucket.start_sum_of_replicas()
            for bucket in self.buckets:
                bucket.wait_for_replicas()

    def gradients(self) -> dict[ShardedParameter, Tensor]:
        """The gradients for an update, straight after its barrier. They exceed the mean by `scale`."""
        if counts := self._coordinator.uneven_reductions(self._passes):
            self.clear()
            raise RanksOutOfStep(
                "zero_grad() or `grad = None` dropped different gradients on different ranks, so all have been "
                f"dropped. To skip a batch, let all ranks skip its backward, or all run it. Reductions kept:{counts}"
            )
        notice_reads_of_grad(False)
        self.unread = False
        found: dict[ShardedParameter, Tensor] = {}
        for bucket in self.buckets:
            found.update(bucket.gradients())
        return found

    def clear(self, free: bool = False) -> None:
        if not free:
            self._coordinator.finish_pass()  # Or the rest of a failed backward would arrive afterwards.
        self._in_flight.wait()
        self._held_back = False
        self.unread = False
        self._filling.clear()
        self._coordinator.runner.reductions.pop(self._passes.key, None)
        self._coordinator.drops.pop(self._passes.key, None)
        for bucket in self.buckets:
            bucket.clear(free)

    def drop(self, record: ShardedParameter, set_to_none: bool) -> None:
        """Forget one parameter's reduced gradient, or make it zero."""
        self._coordinator.finish_pass()
        if self.bucket_of[record].drop(record, set_to_none):
            self._coordinator.drops[self._passes.key] += digest(record.key)

    def clear_unoptimized(self) -> None:
        for bucket in self.buckets:
            if not bucket.optimized:
                for record in bucket.records:
                    set_grad(record.param, None)

    def close(self) -> None:
        self.clear(free=True)
        self.unhook_all()
        self.buckets = []
        self.bucket_of = {}
