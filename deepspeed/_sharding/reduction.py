"""Averages gradients across ranks, a bucket at a time.

One rule keeps every loop right: a gradient is either still in `param.grad`, or has been *moved* into a bucket, and a
reduction *adds* its result to what came before. So a gradient may come many times, late, or never, and holding it
back (accumulation below stage 2, `no_sync`, `ds_grad_is_ready`) only means leaving it where autograd put it.
"""

import collections
import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from deepspeed._comm.host import RanksOutOfStep
from deepspeed._comm.transport import Pending
from deepspeed._utils.logging import warn_once
from deepspeed._utils.torch_internals import after_backward, plain_tensor_ops

from .bucket import Bucket, is_ready
from .flat import Flat
from .layout import runs
from .slot import Slot, slot_of

if TYPE_CHECKING:
    from .model import ShardedModel

_MOST_IN_FLIGHT = 1  # Besides the one being issued.


class Reducer:
    # The reducer whose engine.backward() is running. A graph may run through other engines' parameters too.
    driver: ClassVar["Reducer | None"] = None

    def __init__(self, model: "ShardedModel") -> None:
        self.model, self.schedule, self.window = model, model.schedule, model.window
        self.buckets: list[Bucket] = []
        self.unreduced = False  # Some gradient of this rank's has not been sent.
        self.unread = False  # A backward has run, and no update has taken its gradients.
        self._active = self._reducing = False
        self._clock = 0  # Elements of gradient so far.
        self._unfinished: dict[Bucket, None] = {}
        self._in_flight: collections.deque[tuple[Bucket, Pending]] = collections.deque()
        self._hooks: dict[Slot, tuple[Any, Any]] = {}

    def add(self, flats: Sequence[Flat]) -> None:
        """Reduce these flats' gradients from now on. They are given in the order of the forward pass."""
        limit, buckets = self.model.config.zero_config.reduce_bucket_size, []
        kind_of = operator.attrgetter("dtype", "placement", "transport")
        for kind in dict.fromkeys(map(kind_of, flats)):
            alike = [(flat, flat.numel) for flat in flats if kind_of(flat) == kind]
            buckets += [Bucket(run, self) for run in runs(alike, limit)]
        self.buckets += buckets
        self._measure_spans()
        for bucket in buckets:
            for slot in bucket.slots:
                self.hook(slot)
            self.unreduced |= bool(bucket.held())

    def _measure_spans(self) -> None:
        """A bucket of norm weights is small, but its gradients come from one end of the backward to the other."""
        first: dict[Bucket, int] = {}
        self._spans = {bucket: bucket.numel for bucket in self.buckets}
        position = 0
        for slot in map(slot_of, self.model.module.parameters()):
            if slot and slot.bucket in self._spans:
                start = first.setdefault(slot.bucket, position)
                position += slot.numel
                self._spans[slot.bucket] = max(position - start, slot.bucket.numel)

    def hook(self, slot: Slot) -> None:
        assert slot.bucket is not None
        for hook in self._hooks.pop(slot, ()):
            hook.remove()
        with plain_tensor_ops(), torch.inference_mode(False):
            trainable = slot.param.requires_grad
            slot.param.requires_grad_()
            node = slot.accumulator = torch.autograd.graph.get_gradient_edge(slot.param).node
            arrived = functools.partial(self._arrived, slot.bucket, slot)
            rescale = functools.partial(self._rescale, slot.bucket.arrival_factor)
            self._hooks[slot] = node.register_prehook(rescale), node.register_hook(arrived)
            slot.param.requires_grad_(trainable)

    def _rescale(self, factor: float, grads: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor, ...] | None:
        """Apply what engine.backward() would have applied to the loss."""
        driver, window = Reducer.driver, self.window
        if (driver is self and factor == 1) or grads[0] is None:
            return None
        if not driver and not window.loss_was_scaled and window.scaler.cur_scale != 1:
            warn_once("small fp16 gradients underflow in a plain loss.backward(); call engine.backward(loss)")
        factor *= window.loss_factor / driver.window.loss_factor if driver else window.plain_backward_factor()
        return None if factor == 1 else (grads[0] * factor,)

    def _arrived(self, bucket: Bucket, slot: Slot, *_: Any) -> None:
        if not self._active:
            self._join_backward()
        with plain_tensor_ops():
            grad = slot.param.grad
            if grad is None or not self._reducing or not is_ready(slot):
                self.unreduced |= grad is not None
                return
            if bucket.missing is None:
                self._expect(bucket)
                if slot.param.grad is None:  # The bucket's turn came meanwhile, and took the gradient along.
                    return
            bucket.move(slot, grad)
        assert bucket.missing is not None
        bucket.missing.discard(slot)
        bucket.last_touched = self._clock = self._clock + slot.numel
        if not bucket.missing:
            self._due(bucket)

    def _expect(self, bucket: Bucket) -> None:
        # A bucket with an unused parameter never fills. It goes out once backward has clearly moved on.
        for other in list(self._unfinished):
            if self._clock - other.last_touched > 2 * max(self._spans[other], bucket.numel):
                self._due(other)
        bucket.missing = {slot for slot in bucket.slots if slot.param.requires_grad}
        self._unfinished[bucket] = None

    def _due(self, bucket: Bucket, can_wait: bool = False) -> None:
        bucket.missing = None
        self._unfinished.pop(bucket, None)
        if self.model.fenced:
            self.schedule.hold(bucket)
        else:
            self.schedule.due(bucket, can_wait or self.model.stage < 2)

    def fence(self) -> None:
        """From inside backward, ahead of an exchange between experts."""
        if self.model.trains:
            self._join_backward()
            if self._reducing:
                self.schedule.fence("the backward of a layer of experts")

    def _join_backward(self) -> None:
        if not self._active:
            self._begin()
            after_backward(self._end)

    def _begin(self, flush: bool = False) -> None:
        self._reducing = flush or self.window.reduces_now(self.model.reduces_every_backward)
        if self._reducing or self.model.stage == 3:
            self.schedule.enter(self.model, self.model.backward_pass(self._reducing))
        self._active = self.unread = self.window.fresh_gradients = True

    def _end(self, failed: bool = False) -> None:
        if not self._active:
            return
        self._active = False
        if failed:
            self.unreduced = True
            self._unfinished.clear()
            for bucket in self.buckets:
                bucket.missing = None
        elif self._reducing:
            for bucket in reversed(self.buckets):
                if self.unreduced:
                    bucket.sweep(everything=True)
                if bucket.buffer is not None and not self.schedule.is_waiting(bucket):
                    self._due(bucket)
                bucket.missing = None
            self._unfinished.clear()
            self.unreduced = False
        if self._reducing or self.model.stage == 3:
            self.schedule.leave(failed)

    @contextlib.contextmanager
    def driving(self, flush: bool = False) -> Iterator[None]:
        """Around a backward that the engine runs itself, on a loss that it has scaled."""
        outer, Reducer.driver = Reducer.driver, self
        try:
            self._begin(flush)
            yield
        except BaseException:
            self._end(failed=True)
            raise
        finally:
            Reducer.driver = outer
        self._end()

    def recover(self) -> None:
        """Outside any backward: clean up after one that raised."""
        self._end(failed=True)

    def flush(self) -> None:
        """Send what this rank has held back. The others join in at their next vote."""
        self.model.resume()
        self.model.note_edits()
        self.unreduced = self.unreduced or any(bucket.held() for bucket in self.buckets)  # Assigned by the program.
        if self.unreduced:
            with self.driving(flush=True):
                pass

    def issued(self, bucket: Bucket, pending: Pending) -> None:
        self._in_flight.append((bucket, pending))
        while len(self._in_flight) > _MOST_IN_FLIGHT:
            self._in_flight.popleft()[1].wait()

    def wait(self, only: Bucket | None = None) -> None:
        while any(only in (None, bucket) for bucket, _ in self._in_flight):
            self._in_flight.popleft()[1].wait()

    def gradients(self) -> dict[Slot, torch.Tensor]:
        """For an update, straight after its meeting."""
        self.schedule.loans.check_none_pinned(self.model)
        if counts := self.schedule.uneven(self.model):
            self.clear()
            raise RanksOutOfStep(
                "zero_grad() dropped different gradients on different ranks, so all have been dropped. To skip a "
                f"batch, let all ranks skip its backward, or all run it. Reductions kept:{counts}"
            )
        self.unread = False
        self.schedule.residency.sweep(updated=self.model.names)
        # Parameters that the optimizer does not have count neither in the norm nor in the overflow check.
        trained = self.model.updater.masters if self.model.updater else {}
        found = ((slot, bucket.gradient(slot)) for bucket in self.buckets for slot in bucket.slots if slot in trained)
        return {slot: grad for slot, grad in found if grad is not None}

    def clear(self, free: bool = False) -> None:
        if not free:
            self.schedule.finish_abandoned()  # Or the rest of a failed backward would arrive afterwards.
        self.wait()
        self.unreduced = self.unread = False
        self.schedule.summed.pop(self.model.key, None)
        for bucket in self.buckets:
            bucket.clear(free)

    def close(self) -> None:
        self.clear(free=True)
        self.unhook()
        for bucket in self.buckets:
            for slot in bucket.slots:
                slot.bucket = None
        self.buckets = []

    def rehook(self) -> None:
        for slot in list(self._hooks):
            self.hook(slot)

    def unhook(self) -> None:
        while self._hooks:
            slot, hooks = self._hooks.popitem()
            slot.accumulator = None
            for hook in hooks:
                hook.remove()


class Lease:
    """Held by whatever can step. The hooks close a cycle inside autograd, which the garbage collector cannot see."""

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer

    def __del__(self) -> None:
        self._reducer.unhook()
        self._reducer.model.trains = False  # Or a later backward at stage 3 would follow the plan that reduces.
