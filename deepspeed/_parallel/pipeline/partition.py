"""Cuts a sequence into runs. The result has a bound for each run's start, and then the end."""

import itertools
import math
from collections.abc import Callable, Sequence


def partition_uniform(num_items: int, num_parts: int) -> list[int]:
    """The first runs take what is left over."""
    size, over = divmod(num_items, num_parts)
    return [part * size + min(part, over) for part in range(num_parts + 1)]


def partition_balanced(weights: Sequence[float], num_parts: int) -> list[int]:
    """The heaviest run, which sets a pipeline's pace, is as light as it can be. Below that, the runs are most alike."""
    if len(weights) <= num_parts or not any(weights):
        return partition_uniform(len(weights), num_parts)
    sums = [0, *itertools.accumulate(weights)]
    heaviest, _ = _cheapest(sums, num_parts, max)
    return _cheapest(sums, num_parts, lambda cost, weight: cost + weight**2 if weight <= heaviest else math.inf)[1]


def _cheapest(sums: list[float], parts: int, add: Callable[[float, float], float]) -> tuple[float, list[int]]:
    """Of equal cuts the latest wins, so that a layer with no weight stays with the one before it."""
    best: dict[int, tuple[float, list[int]]] = {0: (0, [0])}  # By the number of items that the runs so far cover.
    for part in range(1, parts + 1):
        earlier, best = best, {}
        for stop in range(part, len(sums) - (parts - part)):
            costs = ((add(cost, sums[stop] - sums[at]), -at) for at, (cost, _) in earlier.items() if at < stop)
            cost, negated = min(costs)
            best[stop] = cost, [*earlier[-negated][1], stop]
    return best[len(sums) - 1]
