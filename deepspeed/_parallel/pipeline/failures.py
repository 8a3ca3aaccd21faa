"""Takes a pipeline through a batch in which some rank has failed, so that all ranks raise and all can go on.

A rank that fails keeps its error and follows the rest of the schedule without computing. It still takes its data, and
sends and receives every message, so no neighbour waits for it. At the next `agree`, every rank raises.

That cannot help a *partner*: a rank that is in the same collectives of the failed work, as under tensor parallelism.
Unless all partners have failed at the same place, the rank gives up, and those who wait for it raise in turn.
"""

import contextlib
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from deepspeed._comm.endpoint import Refusal
from deepspeed._comm.host import HostGroup, RanksOutOfStep, by_rank, host_group
from deepspeed._utils.logging import logger

from .module import PipelineError

_PATIENCE_SECONDS = 20.0  # Partners have this long to fail at the same place.
_PAUSE_SECONDS = 0.05
_TOPIC = "the last failure in a pipeline"


class _Record:
    """What other ranks may ask this process, whichever of its pipelines has failed."""

    batches = 0
    last_failure: tuple[int, str] | None = None  # The number of the batch, and the place in it.


def describe(error: BaseException) -> str:
    """An error's class and the start of its message."""
    return f"{type(error).__name__}: {error!s:.500}".removesuffix(": ")


class Failures:
    """The failures in one batch. All ranks make one for each batch."""

    def __init__(self, stage: int) -> None:
        _Record.batches += 1
        self.error: BaseException | None = None  # This rank's first.
        self.agreed = False  # All ranks know of a failure, and have raised at the same place.
        self._stage = stage
        self._world = host_group()
        self._world.offer(_TOPIC, lambda: _Record.last_failure)

    @contextlib.contextmanager
    def kept(self, place: str, partners: Callable[[], Sequence[int]]) -> Iterator[None]:
        """Keep an error of the block for `agree`. It comes out at once if the other ranks cannot follow.

        Args:
            place: Names the work, in the same words on all partners.
            partners: Gives their global ranks.
        """
        try:
            yield
        except RanksOutOfStep:
            raise
        except BaseException as error:
            if self.error is not None:
                return
            self.error = error
            _Record.last_failure = (_Record.batches, place)
            # If a collective of the model's own now hangs, this line is all that tells why.
            logger.warning(f"stage {self._stage} of the pipeline drops this batch, after {describe(error)}")
            if isinstance(error, torch.OutOfMemoryError):  # The frames hold activations, and receiving needs room.
                traceback.clear_frames(error.__traceback__)
            if not self._failed_alike(partners()):
                raise

    def _failed_alike(self, partners: Sequence[int]) -> bool:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for rank in set(partners) - {self._world.rank}:
            try:
                while self._world.ask(rank, _TOPIC, seconds=_PATIENCE_SECONDS) != _Record.last_failure:
                    if time.monotonic() > deadline:
                        return False
                    time.sleep(_PAUSE_SECONDS)
            except (OSError, Refusal):
                return False
        return True

    def agree(self, count: int = 0) -> int:
        """Collective over all ranks. Raise on all if any has failed. Otherwise return the least `count`."""
        world = self._world
        if world.unanimous(count if self.error is None else -1 - world.rank) and self.error is None:
            return count
        report = None if self.error is None else f"stage {self._stage}, {describe(self.error)}"
        reports, counts = zip(*world.exchange((report, count)), strict=True)
        failed = [(rank, text) for rank, text in enumerate(reports) if text is not None]
        if not failed:
            return min(counts)
        self.agreed = True
        if self.error is None:
            raise PipelineError(f"all ranks have given up this batch, because some failed in it:{by_rank(failed)}")
        try:
            raise self.error
        finally:
            self.error = None  # Its traceback holds this object, and the cycle would keep the activations alive.


def give_up(hosts: Iterable[HostGroup], error: BaseException) -> None:
    """This rank has left the schedule. Make every rank that waits for it on these groups raise, and say why."""
    doing = f"in a batch of a pipeline, by {describe(error)}"
    for host in hosts:
        host.whereabouts = lambda: (doing, "the start of the batch")
        host.note_interrupt()
