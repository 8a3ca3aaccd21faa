"""Where training stands in the data: which epoch a pass over the loader gets, and at which sample it begins.

A *pass* is one `iter(loader)`. The loader cannot see what the program does with a batch, so it watches the engine's
steps. A pass *counts* once a step has followed one of its batches, or once it has run to its end with gradients
on. Only a pass that counts moves the epoch on, so one rank may look at the data and keep the order of the others.

After a load the next pass begins at the saved position. But many programs find their place by themselves, by taking
batches from the start and dropping them. Such a program shows itself by taking more batches before its first step than
it did when its run began. The pass then goes on as if it had begun at the start, so that nothing is skipped twice.
"""

import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from deepspeed._sharding import Window
from deepspeed._utils.logging import log_dist
from deepspeed.checkpoint.manifest import LoaderPosition


class EpochSampler(DistributedSampler):
    """A `DistributedSampler` that can begin inside an epoch, and that notes when the program sets the epoch."""

    start = 0  # This many samples of the epoch's order are left out. It counts those of all ranks.

    def __init__(self, dataset: Any, world: int | None, rank: int | None, shuffle: bool = True) -> None:
        self.current_epoch = 0
        self.requested_epoch = 0
        self.requests = 0
        super().__init__(dataset, world, rank, shuffle)
        self.requests = 0  # The base class has assigned an epoch, which is no request of the program's.

    @property
    def epoch(self) -> int:
        return self.current_epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.current_epoch = epoch
        self.requested_epoch = epoch
        self.requests += 1

    @property
    def dataset_size(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[int]:
        if not self.start:
            return super().__iter__()
        # The order is the same for any number of ranks, and the ranks take its samples in turn.
        whole: DistributedSampler[int] = DistributedSampler(self.dataset, 1, 0, self.shuffle, self.seed)
        whole.set_epoch(self.epoch)
        order = list(whole)
        turns = range(self.start, len(order), self.num_replicas)
        return iter([order[(turn + self.rank) % len(order)] for turn in turns])


@dataclass(eq=False)
class Pass:
    iterator: weakref.ref  # This dies when the program leaves its loop.
    epoch: int
    loads: int  # The number of loads, and below of calls of set_epoch, that came before it began.
    requests: int
    start: int = 0  # In samples of all ranks.
    stop: int | None = None  # Where it ends, if it has gone back for the part of the epoch that a resume had left out.
    taken: int = 0  # Batches since `start`.
    applied: int = 0  # Those of them whose gradients have gone into an update.
    is_resumed: bool = False
    is_trained: bool = False
    has_ended: bool = False

    @property
    def is_open(self) -> bool:
        return not self.has_ended and self.iterator() is not None


class DataPosition:
    """Follows the passes over one loader."""

    def __init__(self, sampler: EpochSampler, batch_size: int, drop_last: bool) -> None:
        self.window: Window | None = None  # Without an engine's steps to watch, every pass counts.
        self._sampler = sampler
        self._batch_samples = batch_size * sampler.num_replicas
        self._drop_last = drop_last
        self._thread = threading.get_ident()
        self._next_epoch = 0
        self._requests_served = 0
        self._steps_seen = 0
        # A program that calls `optimizer.step()` never moves the engine's count. There a backward stands for a step.
        self._steps_are_counted = False
        self._training: Pass | None = None  # The pass that the last step trained on.
        self._candidate: Pass | None = None  # The pass that the next step will be credited to.
        self._rivals: weakref.WeakSet[Pass] = weakref.WeakSet()  # Others that have given a batch since the last step.
        self._lead = 0  # The batches that the program takes before its first step, or 0 while that is unknown.
        self._loads = 0
        self._is_just_loaded = False  # No step has trained on this loader since the last load.
        self._resume_at: tuple[int, int] | None = None  # An epoch and a start, until a pass from there counts.
        self._resume_taken = 0  # Batches of resumed passes that ended before any step.
        self._resume_lead = 0  # A resumed program that takes more batches than this before a step is skipping.

    @property
    def training_epoch(self) -> int | None:
        """The epoch of the pass that the next step will be credited to."""
        return self._candidate.epoch if self._candidate else None

    # Passes.

    def begin(self, iterator: object) -> Pass:
        self._notice_steps()
        sampler = self._sampler
        new = Pass(weakref.ref(iterator), self._next_epoch, self._loads, sampler.requests)
        # A pass without gradients is an evaluation, which wants all the data. A prefetching thread runs ahead by an
        # amount that differs between ranks, so they could not agree on whether it is skipping.
        may_resume = torch.is_grad_enabled() and threading.get_ident() == self._thread
        if sampler.requests != self._requests_served:
            new.epoch = sampler.requested_epoch
        elif self._resume_at is not None and may_resume:
            new.epoch, new.start = self._resume_at
            new.is_resumed = True
        return new

    def is_outdated(self, current: Pass) -> bool:
        """Whether a load has brought a position since the pass began. One that is being trained on goes on."""
        self._notice_steps()
        return self._resume_at is not None and current.loads != self._loads and not current.is_trained

    def rewind_if_skipping(self, current: Pass) -> bool:
        """Move a resumed pass to where it would be without the load, if the program is finding its own place."""
        taken = self._resume_taken + current.taken
        if not current.is_resumed or current.is_trained or taken < self._resume_lead:
            return False
        log_dist("The program skips batches after the load, so the loader counts from the start of the data", [0])
        epochs, last_batch = divmod(taken - 1, max(self._batches_from(0), 1))
        current.epoch = self._next_epoch + epochs
        current.start = 0
        current.taken = last_batch + 1
        current.is_resumed = False
        return True

    def go_back_for_the_rest(self, current: Pass) -> None:
        """Let a resumed pass, which has reached the end of its epoch, go on with the part that it has left out."""
        current.stop = current.start
        current.start = 0
        current.taken = 0
        current.applied = 0

    def next_sample(self, current: Pass) -> int:
        return current.start + current.taken * self._batch_samples

    def note_batch(self, current: Pass) -> None:
        current.taken += 1
        if self._sampler.requests == current.requests:
            self._sampler.current_epoch = current.epoch
        if self.window is None:
            self._count(current)
        # A look at the data from inside the training loop must not take the credit for that loop's step.
        elif self._candidate is None or not self._candidate.is_open or current is self._training:
            self._candidate = current
        else:
            self._rivals.add(current)

    def note_end(self, current: Pass) -> None:
        current.has_ended = True
        if current.is_resumed and not current.is_trained:
            self._resume_at = (current.epoch + 1, 0)
            self._resume_taken += current.taken
            return
        if self.window is not None and not torch.is_grad_enabled():  # An evaluation may be one rank's alone.
            return
        self._count(current)
        if current.loads == self._loads:
            self._resume_at = None

    def _count(self, current: Pass) -> None:
        self._next_epoch = current.epoch + 1
        self._requests_served = max(self._requests_served, current.requests)

    def _notice_steps(self) -> None:
        if self.window is None:
            return
        if self.window.micro_steps != self._steps_seen:
            self._steps_are_counted = True
        elif self._steps_are_counted or not self.window.fresh_gradients:
            return
        self._steps_seen = self.window.micro_steps
        trained = self._candidate
        if trained is not None:
            if not self._lead and not self._is_just_loaded:  # After a load, the count might include skipped batches.
                self._lead = trained.taken - trained.applied
            # Of passes that began at the same place, only the following steps can tell which one was a look.
            for each in (trained, *self._rivals):
                each.is_trained |= (each.epoch, each.start) == (trained.epoch, trained.start)
            self._rivals.clear()
            self._count(trained)
            self._training = trained
            self._candidate = None
            self._resume_at = None
            self._is_just_loaded = False
        if self._training is not None and not self.window.is_open:
            self._training.applied = self._training.taken

    def _batches_from(self, start: int) -> int:
        world = self._sampler.num_replicas
        own_samples = -(-max(self._sampler.dataset_size - start, 0) // world)
        whole, rest = divmod(own_samples, self._batch_samples // world)
        return whole + bool(rest and not self._drop_last)

    # Checkpoints.

    def saved(self) -> LoaderPosition:
        """A resumed run starts an open accumulation window again, so that window's batches count as unused."""
        self._notice_steps()
        current = self._training
        epoch = self._next_epoch
        samples = 0
        if self._sampler.requests != self._requests_served:
            epoch = self._sampler.requested_epoch
        elif self._resume_at is not None:
            epoch, samples = self._resume_at
        elif current is not None and not current.has_ended:
            used = current.applied if current is self._candidate else current.taken
            if used < self._batches_from(current.start):
                epoch = current.epoch
                samples = current.start + current.applied * self._batch_samples
        return LoaderPosition(epoch=epoch, samples=samples, dataset_size=self._sampler.dataset_size, lead=self._lead)

    def load(self, saved: LoaderPosition | None, least_lead: int) -> None:
        """Call this once the engine's counters are loaded.

        least_lead: the program may take this many batches before a step, whatever it did in the saved run.
        """
        if self.window is None:
            return
        self._steps_seen = self.window.micro_steps
        self._loads += 1
        self._is_just_loaded = True
        self._candidate = None
        self._resume_at = None
        self._resume_taken = 0
        if saved is None:
            return
        if saved.dataset_size != self._sampler.dataset_size:
            log_dist("The dataset's size has changed since the save, so the loader does not take its position", [0])
            return
        self._lead = saved.lead
        self._resume_lead = max(saved.lead or self.window.size, least_lead)
        if self._batches_from(saved.samples):
            self._resume_at = (saved.epoch, saved.samples)
        else:
            self._resume_at = (saved.epoch + 1, 0)
