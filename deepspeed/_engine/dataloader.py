"""The data loader that `initialize` makes from `training_data`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset


class RepeatingLoader:
    """Starts the loader again each time that it runs out."""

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
        # If the sampler's epoch differs from this at the start of a pass, the client has called set_epoch itself.
        self._last_epoch = None
        self._own_sampler = data_sampler is None and not isinstance(dataset, IterableDataset)
        if self._own_sampler:
            data_sampler = DistributedSampler(dataset, data_parallel_world_size, data_parallel_rank)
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
        self._batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self.dataloader)

    def __iter__(self) -> "DeepSpeedDataLoader":
        if self._own_sampler:
            if self.data_sampler.epoch == self._last_epoch:
                self.data_sampler.set_epoch(self.data_sampler.epoch + 1)
            self._last_epoch = self.data_sampler.epoch
        self._batches = iter(self.dataloader)
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            iter(self)
        assert self._batches is not None
        return next(self._batches)
