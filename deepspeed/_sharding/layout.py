"""Offsets and padding: pure arithmetic.

Parameters of 5, 9 and 3 elements, on two ranks, aligned to 4:

    flat buffer   aaaaa...bbbbbbbbb...ccc.
    owner         000000000000111111111111

Rank 0 owns all of a and b[0:4]; rank 1 owns b[4:9] and all of c.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

T = TypeVar("T")

# Matrix kernels want their operands on 16-byte boundaries, which 8 elements give in 16 bits and above.
ALIGNMENT = 8


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True, eq=False)
class Layout:
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]
    ranks: int
    width: int  # The length of each rank's shard.

    @classmethod
    def of(cls, sizes: Sequence[int], ranks: int, alignment: int = ALIGNMENT) -> "Layout":
        offsets = []
        end = 0
        for size in sizes:
            offsets.append(end)
            end += round_up(size, alignment)
        return cls(tuple(sizes), tuple(offsets), ranks, round_up(end, ranks * alignment) // ranks)

    @property
    def length(self) -> int:
        return self.ranks * self.width

    def owned(self, index: int, rank: int) -> tuple[int, int, int]:
        """The range of one parameter that a rank owns, and where that begins in the rank's shard."""
        first = rank * self.width - self.offsets[index]
        size = self.sizes[index]
        start, stop = (min(max(edge, 0), size) for edge in (first, first + self.width))
        return start, stop, start - first if start < stop else 0


class Cut(NamedTuple):
    """A parameter's elements from `start` on, as `rows` x `columns`, lie in a bucket from `offset` on."""

    start: int
    rows: int
    columns: int
    offset: int


def cuts(layout: Layout, index: int, column: int, bucket_width: int) -> list[Cut]:
    """Where a parameter lies in a bucket, which has a row for each rank and this buffer's shards from `column` on.

    There are three cuts at most, whatever the number of ranks: a part of a row, whole rows, a part of a row.
    """
    size = layout.sizes[index]
    width = layout.width
    if width == bucket_width:
        return [Cut(0, 1, size, layout.offsets[index])] if size else []
    found = []
    done = 0
    while done < size:
        row, inside = divmod(layout.offsets[index] + done, width)
        left = size - done
        rows, columns = (left // width, width) if inside == 0 and left >= width else (1, min(left, width - inside))
        found.append(Cut(done, rows, columns, row * bucket_width + column + inside))
        done += rows * columns
    return found


def runs(items: Iterable[tuple[T, int]], limit: int) -> Iterator[list[T]]:
    """Group (item, size) pairs into runs of at most `limit`. An item above the limit is a run of its own."""
    run: list[T] = []
    total = 0
    for item, size in items:
        if run and total + size > limit:
            yield run
            run = []
            total = 0
        run.append(item)
        total += size
    if run:
        yield run
