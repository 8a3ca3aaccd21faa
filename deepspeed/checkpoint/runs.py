"""Which ranks hold which elements of a tensor, in a form whose size does not depend on the number of ranks.

A tensor of 11 elements, of which rank 2 holds one, and ranks 3 to 6 three each, as far as they last:

    element   0 1 2 3 4 5 6 7 8 9 10
    rank      2 3 3 3 4 4 4 5 5 5 6        Run(0, 1, 1, 2, 0), Run(1, 11, 3, 3, 1)
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pydantic import NonNegativeInt, PositiveInt


class Run(NamedTuple):
    """Elements `start` to `stop`, in pieces of `width`. Piece i is with `rank + i * step`. The last may be short."""

    start: NonNegativeInt
    stop: NonNegativeInt
    width: PositiveInt
    rank: NonNegativeInt
    step: int


def single(start: int, stop: int, rank: int) -> Run:
    return Run(start, stop, stop - start, rank, 0)


def extend(runs: list[Run], more: Iterable[Run]) -> None:
    """Append the runs of later ranks, joining each to the one before it if it goes on in the same way."""
    for run in more:
        joined = _joined(runs[-1], run) if runs else None
        if joined:
            runs[-1] = joined
        else:
            runs.append(run)


def _joined(left: Run, right: Run) -> Run | None:
    count, rest = divmod(left.stop - left.start, left.width)
    step = left.step if count > 1 else right.rank - left.rank
    if rest or right.start != left.stop or right.rank != left.rank + count * step:
        return None
    is_one_piece = right.stop - right.start <= min(left.width, right.width)
    if is_one_piece or (right.width, right.step) == (left.width, step):
        return Run(left.start, right.stop, left.width, left.rank, step)
    return None


def pieces(runs: Iterable[Run], start: int = 0, stop: int | None = None) -> Iterator[tuple[int, int, int]]:
    """The start, stop and rank of every piece that has some of these elements."""
    for run in runs:
        first = max(start, run.start)
        last = run.stop if stop is None else min(stop, run.stop)
        if first < last:
            for index in range((first - run.start) // run.width, -(-(last - run.start) // run.width)):
                edge = run.start + index * run.width
                yield edge, min(edge + run.width, run.stop), run.rank + index * run.step


def covered(runs: Iterable[Run]) -> int:
    """How many elements the runs hold from the first on, without a gap."""
    end = 0
    for run in sorted(runs):
        if run.start <= end:
            end = max(end, run.stop)
    return end
