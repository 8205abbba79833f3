"""Chooses each row's best blocks, in two stages. A row that has no more than it may choose scores none.

score    A job is one of INDEX_PARTS parts of one row's blocks. Neighbouring jobs share a part, so a prompt
         finds its keys in cache. Scores are kept as integers of the same order.
choose   A job is a row. It finds the lowest score that wins a bit at a time, by counting with whole vectors.
"""

import math

import numpy as np

from quantkit.kernels.cpu import teams
from quantkit.kernels.cpu.cells import Cache, expand
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Repeat, Variable, loop, when
from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.memory import GROUP
from quantkit.kernels.cpu.compiler.values import Pointer, Rows, Value, constant, maximum, minimum, select
from quantkit.kernels.cpu.sparse_shapes import INDEX_PARTS, TEAM, TILE, Cells

_LEAST_SHARE = 8 * TILE  # that is worth gathering the queries for
_LOWEST = -(1 << 31)


@kernel("ranks")
def score(
    job: Job,
    ranks: Rows,
    q: Rows,
    weights: Rows,
    pages: Rows,
    positions: Pointer,
    sequences: Pointer,
    tables: Rows,
    row_count: Pointer,
    top: Value,
    *,
    cells: Cells,
    heads: int,
    weighted: bool,
) -> None:
    part, row, size = job.index // row_count[0], job.index % row_count[0], cells.size
    blocks = (positions[row] + 1) // cells.ratio
    share = maximum((blocks + (INDEX_PARTS * TILE - 1)) // (INDEX_PARTS * TILE) * TILE, _LEAST_SHARE)
    begin, end = part * share, minimum((part + 1) * share, blocks)
    fold = math.gcd(size, max(1, TEAM >> (heads - 1).bit_length()))
    count, team_values = -(-heads // TEAM), size // fold * TEAM
    queries, factors, tile = teams.scratch_arrays(job, count * team_values, count * TEAM, TILE * cells.stride)
    with when((blocks > top) & (begin < end)):
        for team in loop(0, count):
            members, one = minimum(heads - team * TEAM, TEAM), constant(1, np.float32)
            own = q[row] + team * (TEAM * size)
            teams.gather_team(queries + team * team_values, own, members, size, one, fold)
            factors[team * TEAM] = simd.zeros(TEAM)
        for head in loop(0, heads):
            factors[head * fold] = weights[row][head] if weighted else 1.0
        cache, at_once = Cache(cells, pages, tables[sequences[row]], 0), teams.at_once()
        for first in loop(begin, end, at_once):
            for offset in loop(0, at_once):
                expand(tile + offset * cells.stride, cache.cell(minimum(first + offset, end - 1)), cells)
                simd.prefetch(cache.cell(minimum(first + offset + at_once, end - 1)), 0, cells.cell_bytes)
            sums = tile + at_once * cells.stride
            for place in range(at_once):
                sums[place * TEAM] = simd.zeros(TEAM)
            for team in loop(0, count):
                found = teams.scores(queries + team * team_values, tile, cells.stride, size, fold)
                for place, each in enumerate(found):
                    terms = maximum(each, 0.0), factors.load(team * TEAM, TEAM), sums.load(place * TEAM, TEAM)
                    sums[place * TEAM] = simd.multiply_add(*terms)
            for offset in loop(0, minimum(end - first, at_once)):
                bits = simd.total(sums.load(offset * TEAM, TEAM)).view(np.int32)
                ranks[row].view(np.int32)[first + offset] = bits ^ (bits >> 31 & 0x7FFFFFFF)


def _count_from(ranks: Pointer, blocks: Value, least: Value) -> Value:
    counts = Variable(constant(0, np.int32).broadcast(GROUP))
    for first in loop(0, blocks, GROUP):
        counts.set(select(ranks.load(first, GROUP) >= least, counts.get() + 1, counts.get()))
    return simd.total(counts.get()).astype(np.int64)


@kernel("out", "ranks")
def choose(job: Job, out: Rows, ranks: Rows, positions: Pointer, ratio: Value, top: Value) -> None:
    """A row of `ranks` has room for a group after its last block."""
    blocks, chosen, own = (positions[job.index] + 1) // ratio, out[job.index], ranks[job.index].view(np.int32)
    with when(blocks <= top):
        for number in loop(0, top):
            chosen[number] = select(number < blocks, number, -1).astype(np.float32)
    with when(blocks > top):
        own[blocks] = constant(_LOWEST, np.int32).broadcast(GROUP)
        least, step, reached, above = Variable(_LOWEST), Variable(1 << 31), Variable(blocks), Variable(0)
        with Repeat() as again:
            again.only_if((step.get() > 0) & (reached.get() > top))
            count = _count_from(own, blocks, (least.get() + step.get()).astype(np.int32))
            least.set(least.get() + select(count >= top, step.get(), 0))
            reached.set(select(count >= top, count, reached.get()))
            above.set(select(count >= top, above.get(), count))
            step.set(step.get() >> 1)
        bar, taken = least.get().astype(np.int32), Variable(0)
        ties = Variable(select(reached.get() > top, top - above.get(), top))
        for first in loop(0, blocks, TEAM):
            with when(simd.reduce(own.load(first, TEAM), maximum) >= bar):
                for number in loop(first, minimum(first + TEAM, blocks)):
                    is_tie = own[number].equals(bar) & (ties.get() > 0)
                    with when((own[number] > bar) | is_tie):
                        chosen[taken.get()] = number.astype(np.float32)
                        taken.set(taken.get() + 1)
                        ties.set(select(is_tie, ties.get() - 1, ties.get()))
