"""Turns the ranks' own batches into shares of common ones."""

import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from deepspeed._comm.host import exchange_objects
from deepspeed._utils.slices import divide

_IGNORED = -100


class _Replay:
    """Accelerate resumes in mid-epoch with a new DataLoader, made from the old one's dataset and batch sampler.

    This object serves as both. Its indices are the batches themselves, so the new loader yields what the adapter does.
    """

    def __init__(self, adapter: "UlyssesSPDataLoaderAdapter") -> None:
        self._adapter = adapter
        self.set_epoch = adapter.set_epoch

    def __len__(self) -> int:
        return len(self._adapter)

    def __iter__(self) -> Iterator[list[Any]]:
        return ([batch] for batch in self._adapter)

    def __getitem__(self, batch: Any) -> Any:
        return batch


class UlyssesSPDataLoaderAdapter:
    """Each rank of the group loads a batch of its own. All then work through those batches, each on its own tokens.

    `labels` become `shift_labels`, since a share's last label lies in the next share. `position_ids` are added if
    absent. Lengths may vary, and need not be multiples of the group's size.

    Args:
        dl: This rank's own loader. Its batches are dicts with `input_ids` and `labels`.
        sp_rank: This rank's place in `sp_group`.
        sp_group: The ranks that share each sequence.
        sp_world_size: The size of that group.
        device: The device to which each batch is moved.
    """

    # Accelerate copies these into the DataLoader that it builds around a _Replay.
    sampler = None
    prefetch_factor = None
    collate_fn = operator.itemgetter(0)

    def __init__(
        self, dl: Iterable[Any], sp_rank: int, sp_group: dist.ProcessGroup, sp_world_size: int, device: Any
    ) -> None:
        if (sp_rank, sp_world_size) != (sp_group.rank(), sp_group.size()):
            raise ValueError(
                f"sp_rank and sp_world_size are {sp_rank} and {sp_world_size}, but this is rank {sp_group.rank()} of "
                f"the {sp_group.size()} in sp_group"
            )
        self.dl = dl
        self.sp_rank = sp_rank
        self.sp_group = sp_group
        self.sp_world_size = sp_world_size
        self.device = device
        self._running: Iterator[dict[str, Any]] | None = None
        self.dataset = self.batch_sampler = _Replay(self)

    def set_epoch(self, epoch: int) -> None:
        """Tell the loader and its samplers the epoch, if they want to know it.

        Args:
            epoch: Its number.
        """
        for path in ("dl", "dl.sampler", "dl.batch_sampler", "dl.batch_sampler.batch_sampler"):
            with contextlib.suppress(AttributeError):
                operator.attrgetter(path)(self).set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.dl) * self.sp_world_size  # type: ignore[arg-type]

    def __next__(self) -> dict[str, Any]:
        self._running = self._running or iter(self)
        try:
            return next(self._running)
        except StopIteration:
            self._running = None
            raise

    def __iter__(self) -> Iterator[dict[str, Any]]:
        source = iter(self.dl)
        while True:
            loaded = exchange_objects(self.sp_group, _portable(next(source, None)))
            batches = [each for each in loaded if each is not None]
            if not batches:
                return
            yield from map(self._share, batches)

    def _share(self, batch: Any) -> dict[str, Any]:
        tokens = batch.get("input_ids", batch.get("inputs_embeds")) if isinstance(batch, dict) else None
        if not torch.is_tensor(tokens) or tokens.dim() < 2:
            raise TypeError("Ulysses needs each batch to be a dict with input_ids of shape (batch, tokens)")
        rows, length = tokens.shape[:2]
        if length < self.sp_world_size:
            raise ValueError(f"a batch of {length} token(s) cannot be divided among {self.sp_world_size} ranks; pad it")
        if "position_ids" not in batch:
            edges = batch.get("cu_seq_lens_q")  # A flattening collator may mark its documents by these alone.
            sizes = [length] * rows if edges is None else edges.diff().tolist()
            batch["position_ids"] = torch.cat([torch.arange(size) for size in sizes]).view(rows, length)
        if (labels := batch.pop("labels", None)) is not None:
            if labels.shape != (rows, length):
                raise ValueError(f"Ulysses needs a label for each token, not labels of shape {tuple(labels.shape)}")
            batch.setdefault("shift_labels", F.pad(labels[:, 1:], (0, 1), value=_IGNORED))
        own = slice(*divide(length, self.sp_world_size)[self.sp_rank])
        for key, value in batch.items():
            if torch.is_tensor(value):
                by_token = value.dim() > 1 and value.shape[1] == length and value.shape[0] in (1, rows)
                batch[key] = (value[:, own].contiguous() if by_token else value).to(self.device)
        return batch


def _portable(batch: Any) -> Any:
    """Copy the tensors to the host for pickling. A pickled view would carry its whole storage."""
    if not isinstance(batch, Mapping):
        return batch
    return {key: value.to("cpu", copy=True) if torch.is_tensor(value) else value for key, value in batch.items()}
