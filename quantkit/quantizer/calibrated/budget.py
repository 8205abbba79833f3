"""One option for each item, so that the summed cost is least and the summed size fits: a knapsack problem."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Costs = NDArray[np.float64]
"""Of one item's options."""

_MOST_CELLS = 1 << 17


def cheapest(
    sizes: Sequence[Sequence[int]], costs: Sequence[Sequence[float]], least: int, most: int
) -> list[int]:
    """The options' indices. Their sizes sum to at most `most`, and to at least `least` if any choice does.

    The smallest options must fit. The table has a cell for each possible sum, and gives the optimum, unless
    that takes too many: then sums that differ by a few millionths of the budget share a cell.
    """
    extras = [[size - min(own) for size in own] for own in sizes]
    smallest = sum(map(min, sizes))
    room = min(most - smallest, sum(map(max, extras)))
    assert room >= 0
    unit = max(math.gcd(*(extra for own in extras for extra in own)), -(-room // _MOST_CELLS), 1)
    steps = [[extra // unit for extra in own] for own in extras]
    cells = room // unit + 1
    cost, taken = np.full(cells, np.inf), np.zeros(cells, np.int64)
    cost[0], picks = 0, np.zeros((len(sizes), cells), np.uint8)
    for item, pick in enumerate(picks):
        cost_before, taken_before = cost, taken
        cost, taken = np.full(cells, np.inf), np.zeros(cells, np.int64)
        for option, (step, extra) in enumerate(zip(steps[item], extras[item], strict=True)):
            if step < cells:
                tried, total = (
                    cost_before[: cells - step] + costs[item][option],
                    taken_before[: cells - step] + extra,
                )
                wins = (tried < cost[step:]) & (total <= room)
                for table, new in ((cost, tried), (taken, total), (pick, np.uint8(option))):
                    np.copyto(table[step:], new, where=wins)
    large_enough = np.where(taken >= least - smallest, cost, np.inf)
    cell = int((large_enough if np.isfinite(large_enough).any() else cost).argmin())
    chosen = []
    for item in reversed(range(len(sizes))):
        chosen.append(int(picks[item, cell]))
        cell -= steps[item][chosen[-1]]
    return chosen[::-1]
