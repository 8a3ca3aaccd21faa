"""The data loader that `initialize` makes from `training_data`."""

import gc
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from .data_position import DataPosition, EpochSampler, Pass


class RepeatingLoader:
    """Starts a loader again each time that it runs out.

    Args:
        loader: Anything that can be iterated over more than once.
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches = iter(loader)

    def __iter__(self) -> "RepeatingLoader":
        return self

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            self._batches = iter(self.loader)
            return next(self._batches)


class DeepSpeedDataLoader:
    """Gives each data-parallel rank its share of a dataset, shuffled anew for each epoch.

    An iterable dataset is passed through as it is: it has to split itself among the ranks.

    Args:
        dataset: A torch dataset.
        batch_size: The samples in one micro-batch of one rank.
        pin_memory, collate_fn: Those of torch's `DataLoader`.
        local_rank, tput_timer: Hints without effect.
        num_local_io_workers: The number of worker processes. By default there are none.
        data_sampler: A sampler of the program's own, which then has to divide the data among the ranks.
        data_parallel_world_size: The number of shares. By default it is the number of ranks.
        data_parallel_rank: This rank's share. By default it is its rank.
        dataloader_drop_last: Leave out an epoch's last batch if it is short.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        pin_memory: bool = False,
        local_rank: int = 0,
        tput_timer: Any = None,
        collate_fn: Callable[..., Any] | None = None,
        num_local_io_workers: int | None = None,
        data_sampler: Any = None,
        data_parallel_world_size: int | None = None,
        data_parallel_rank: int | None = None,
        dataloader_drop_last: bool = False,
    ) -> None:
        if data_sampler is None and not isinstance(dataset, IterableDataset):
            data_sampler = EpochSampler(dataset, data_parallel_world_size, data_parallel_rank)
        self._position: DataPosition | None = None
        if isinstance(data_sampler, EpochSampler):
            self._position = DataPosition(data_sampler, batch_size or 1, dataloader_drop_last)
        self.dataset = dataset
        self.batch_size = batch_size
        self.data_sampler = data_sampler
        self.dataloader = DataLoader(
            dataset,
            batch_size,
            sampler=data_sampler,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            num_workers=num_local_io_workers or 0,
            drop_last=dataloader_drop_last,
        )
        self._batches: Iterator[Any] | None = None  # What `next(loader)` reads.
        self._newest: weakref.ref[_Batches] | None = None
        # This keeps the newest iterator until its first batch, since a bare `iter(loader)` starts `next(loader)` anew.
        self._unread: list[Iterator[Any]] = []

    def __len__(self) -> int:
        return len(self.dataloader)

    def __iter__(self) -> Iterator[Any]:
        if self._position is None:
            self._batches = iter(self.dataloader)
            return self
        # Each pass has its own iterator, so that a look at the data leaves a running loop where it is.
        batches = _Batches(self.dataloader, self._position, self._unread)
        self._newest = weakref.ref(batches)
        self._unread[:] = [batches]
        return batches

    def __next__(self) -> Any:
        if self._newest is not None and (newest := self._newest()) is not None:
            self._batches = newest
        elif self._batches is None:
            self._batches = iter(self)
        return next(self._batches)


class _Batches:
    """One pass over a loader. It begins at its first batch, since a load or `set_epoch` may come after `iter`."""

    def __init__(self, dataloader: DataLoader, position: DataPosition, unread: list[Iterator[Any]]) -> None:
        self._dataloader = dataloader
        self._position = position
        self._unread = unread
        self._pass: Pass | None = None
        self._batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._dataloader)

    def __iter__(self) -> "_Batches":
        if self._pass is not None and self._pass.has_ended:  # Like the loader, it can be looped over again.
            self._pass = None
        return self

    def __next__(self) -> Any:
        if self in self._unread:
            self._unread.clear()
        if self._pass is None or self._position.is_outdated(self._pass):
            self._pass = self._position.begin(self)
            self._batches = None
        if self._pass.has_ended:
            raise StopIteration
        if self._position.rewind_if_skipping(self._pass):
            self._batches = None
        try:
            batch = self._next_batch(self._pass)
        except StopIteration:
            self._position.note_end(self._pass)
            raise
        except Exception:
            self._position.note_batch(self._pass)  # A program that goes on gets the batch after the one that failed.
            raise
        self._position.note_batch(self._pass)
        return batch

    def _next_batch(self, current: Pass) -> Any:
        if current.stop is not None and self._position.next_sample(current) >= current.stop:
            raise StopIteration
        try:
            return self._first_batch(current) if self._batches is None else next(self._batches)
        except StopIteration:
            if not (current.start and current.is_trained and self._is_cycled()):
                raise
        self._position.go_back_for_the_rest(current)
        return self._first_batch(current)

    def _is_cycled(self) -> bool:
        """`itertools.cycle` repeats one pass for good, so that must have all the data. It gives no other sign."""
        return any(isinstance(each, itertools.cycle) for each in gc.get_referrers(self))

    def _first_batch(self, current: Pass) -> Any:
        sampler: Any = self._dataloader.sampler
        sampler.current_epoch = current.epoch
        sampler.start = self._position.next_sample(current)
        # torch would draw the workers' seed from the global generator, so a look at the data would change dropout.
        seed = hash((torch.initial_seed(), current.epoch, sampler.rank))
        self._dataloader.generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
        try:
            self._batches = iter(self._dataloader)
            return next(self._batches)  # Without workers, torch reads the sampler only now.
        finally:
            sampler.start = 0
            self._dataloader.generator = None


def position_of(loader: object) -> DataPosition | None:
    """What follows the passes over `loader`. There is nothing for a client's loader, sampler or iterable dataset."""
    if isinstance(loader, RepeatingLoader):
        loader = loader.loader
    return loader._position if isinstance(loader, DeepSpeedDataLoader) else None
