"""Cuts a sequence into consecutive parts. A result lists the start of each part, and then the sequence's end."""

import itertools
import math
from collections.abc import Callable, Sequence


def partition_uniform(num_items: int, num_parts: int) -> list[int]:
    """Cut into parts of equal length. The first parts take one item each of the remainder.

    Args:
        num_items: The number of items.
        num_parts: The number of parts. The result has the start of each, followed by the number of items.
    """
    size, over = divmod(num_items, num_parts)
    return [part * size + min(part, over) for part in range(num_parts + 1)]


def partition_balanced(weights: Sequence[float], num_parts: int) -> list[int]:
    """Make the heaviest part, which sets a pipeline's pace, as light as possible, and then the parts most alike.

    Args:
        weights: The cost of each item, in order.
        num_parts: The number of parts. The result has the start of each, followed by the number of items.
    """
    if len(weights) <= num_parts or not any(weights):
        return partition_uniform(len(weights), num_parts)
    sums = [0, *itertools.accumulate(weights)]
    heaviest, _ = _cheapest(sums, num_parts, max)
    return _cheapest(sums, num_parts, lambda cost, weight: cost + weight**2 if weight <= heaviest else math.inf)[1]


def _cheapest(sums: list[float], parts: int, add: Callable[[float, float], float]) -> tuple[float, list[int]]:
    """The lowest cost and its cuts, by dynamic programming. `add` folds a part's weight into the cost so far.

    Among cuts of equal cost the latest wins, so that a layer with no weight stays with the one before it.
    """
    best: dict[int, tuple[float, list[int]]] = {0: (0, [0])}  # By the number of items that the parts so far cover.
    for part in range(1, parts + 1):
        earlier = best
        best = {}
        for stop in range(part, len(sums) - (parts - part)):
            costs = ((add(cost, sums[stop] - sums[at]), -at) for at, (cost, _) in earlier.items() if at < stop)
            cost, negated = min(costs)
            best[stop] = cost, [*earlier[-negated][1], stop]
    return best[len(sums) - 1]
