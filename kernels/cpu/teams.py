"""Products of cached cells with a team of query heads, which lie across the lanes of a vector.

A cell is shared by many heads, and a row's cells lie anywhere. So a tile of cells is expanded to floats once,
and each of its values is broadcast against the whole team. Scores, softmax and weighted sums then need no
horizontal sum, and six cells or columns at a time keep the multipliers busy.
"""

from collections.abc import Callable, Sequence

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, in_batches, loop
from quantkit.kernels.cpu.compiler.jit import SCRATCH_BYTES, Job
from quantkit.kernels.cpu.compiler.memory import round_up
from quantkit.kernels.cpu.compiler.values import Index, Pointer, Value, target
from quantkit.kernels.cpu.sparse_shapes import TEAM


def at_once() -> int:
    """The team's vectors that registers hold. It divides TILE."""
    return 12 if target().has_avx512 else 6


def scratch_arrays(job: Job, *sizes: int) -> list[Pointer]:
    """Of so many floats each."""
    starts = np.cumsum([0, *(round_up(size, TEAM) for size in sizes)]).tolist()
    assert 4 * starts[-1] <= SCRATCH_BYTES
    return [job.scratch.view(np.float32) + start for start in starts[:-1]]


def gather_team(team: Pointer, heads: Pointer, count: Value, size: int, factor: Value, fold: int = 1) -> None:
    """[size / fold][head][fold], from `count` heads. With a fold, each of few heads takes several lanes."""
    for index in loop(0, size // fold):
        team[index * TEAM] = simd.zeros(TEAM)
    for head in loop(0, count):
        for index in loop(0, size // fold):
            team[index * TEAM + head * fold] = heads.load(head * size + index * fold, fold) * factor


def products(
    starts: Sequence[Value], vectors: Pointer, count: Index, factor: Callable[[int, Value], Value]
) -> list[Value]:
    """Start i, plus the sum over j below `count` of `factor(i, j)` times the team's vector j."""
    sums = [Variable(start) for start in starts]
    for first, size in in_batches(0, count, [2, 1]):
        for index in (first + offset for offset in range(size)):
            vector = vectors.load(index * TEAM, TEAM)
            for number, total in enumerate(sums):
                total.set(simd.multiply_add(vector, factor(number, index), total.get()))
    return [total.get() for total in sums]


def scores(team: Pointer, cells: Pointer, stride: int, size: int, fold: int = 1) -> list[Value]:
    """Of the next `at_once()` cells of a tile. All of a head's lanes get its score."""

    def factor(cell: int, index: Value) -> Value:
        values = cells.load(cell * stride + index * fold, fold)
        return values if fold == 1 else values.shuffle([lane % fold for lane in range(TEAM)])

    sums = products([simd.zeros(TEAM)] * at_once(), team, size // fold, factor)
    for step in (1 << bit for bit in range(fold.bit_length() - 1)):
        sums = [each + each.shuffle([lane ^ step for lane in range(TEAM)]) for each in sums]
    return sums
