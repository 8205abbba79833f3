"""Attention over the cells that each row has chosen. Its cost follows their number, and not the context.

Units    A unit is one team of query heads (see `teams.py`) of one KV head of one row.
Splits   A row's cells are cut into up to SPLITS shares, each with a running softmax, which are folded
         together in order. The cut depends on the row alone, so its bits do not depend on the step.
Jobs     In a step of up to FEW_ROWS rows each share is a job, and `merge` folds them. In a larger one a
         unit's first job takes all its shares in turn, and the other jobs and `merge` have nothing to do.
Softmax  [weighted values, largest score, sum of weights][TEAM].
"""

from dataclasses import replace

import numpy as np

from quantkit.kernels.cpu import teams
from quantkit.kernels.cpu.cells import Cache, expand
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, in_batches, loop, when
from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.values import Pointer, Rows, Value, as_index, maximum, minimum, select
from quantkit.kernels.cpu.sparse_shapes import FEW_ROWS, SPLITS, TEAM, TILE, Cells, Sparsity

_NO_SCORE = -1e30  # finite, so that subtracting it from itself is not NaN


class _Unit:
    """Its list of cells has those of the blocks, and then the latest positions."""

    def __init__(self, number: Value, positions: Pointer, kv_heads: Value, sparsity: Sparsity) -> None:
        self.row, self.head = number // sparsity.teams // kv_heads, number // sparsity.teams % kv_heads
        first = number % sparsity.teams * TEAM
        self.first_head, self.members = (
            self.head * sparsity.group + first,
            minimum(sparsity.group - first, TEAM),
        )
        length = positions[self.row] + 1
        self.blocks = length // sparsity.block
        self.per_block = sparsity.block // sparsity.far_ratio if sparsity.far_ratio else 0
        self.far = (minimum(self.blocks, sparsity.top) if sparsity.top else self.blocks) * self.per_block
        near = length % sparsity.block if sparsity.tail else minimum(length, sparsity.window)
        self.count, self.first_near = self.far + near, length - near
        self.share = maximum((self.count + (SPLITS * TILE - 1)) // (SPLITS * TILE), 2) * TILE


class _Softmax:
    def __init__(self, start: Pointer, sparsity: Sparsity) -> None:
        self._start, self._size = start, sparsity.value_size

    def _row(self, index: Value | int) -> Value:
        return self._start.load(index * TEAM, TEAM)

    def clear(self, largest: Value, total: Value) -> None:
        for column in loop(0, self._size):
            self._start[column * TEAM] = simd.zeros(TEAM)
        self._start[self._size * TEAM], self._start[(self._size + 1) * TEAM] = largest, total

    def soften(self, scores: Pointer, count: Value) -> Value:
        """Turns a tile's scores into weights, and gives how much the earlier tiles fade."""
        best = Variable(self._row(self._size))
        for cell in loop(0, count):
            best.set(maximum(best.get(), scores.load(cell * TEAM, TEAM)))
        fade = simd.exp(self._row(self._size) - best.get())
        total = Variable(self._row(self._size + 1) * fade)
        for cell in loop(0, count):
            scores[cell * TEAM] = weight = simd.exp(scores.load(cell * TEAM, TEAM) - best.get())
            total.set(total.get() + weight)
        self._start[self._size * TEAM], self._start[(self._size + 1) * TEAM] = best.get(), total.get()
        return fade

    def weigh(self, weights: Pointer, count: Value, fade: Value, tile: Pointer, stride: int) -> None:
        def add(first: Value, size: int) -> None:
            starts = [self._row(first + offset) * fade for offset in range(size)]
            sums = teams.products(starts, weights, count, lambda i, cell: (tile + first)[cell * stride + i])
            for offset, total in enumerate(sums):
                self._start[(first + offset) * TEAM] = total

        for batch in in_batches(0, self._size, [teams.at_once(), self._size % teams.at_once()]):
            add(*batch)

    def fold(self, other: "_Softmax") -> None:
        largest = maximum(self._row(self._size), other._row(self._size))
        old, new = (simd.exp(each._row(self._size) - largest) for each in (self, other))
        for index in loop(0, self._size + 2):
            self._start[index * TEAM] = simd.multiply_add(other._row(index), new, self._row(index) * old)
        self._start[self._size * TEAM] = largest

    def write(self, row: Pointer, unit: _Unit) -> None:
        for member in loop(0, unit.members):
            head, own = row + (unit.first_head + member) * self._size, self._start + member
            factor = 1.0 / own[(self._size + 1) * TEAM]
            for column in loop(0, self._size):
                head[column] = own[column * TEAM] * factor


@kernel("out", "partial")
def attend(
    job: Job,
    out: Rows,
    partial: Rows,
    q: Rows,
    chosen: Rows,
    sinks: Pointer,
    near_keys: Rows,
    near_values: Rows,
    near_tables: Rows,
    far_keys: Rows,
    far_values: Rows,
    far_tables: Rows,
    positions: Pointer,
    sequences: Pointer,
    row_count: Pointer,
    kv_heads: Value,
    scale: Value,
    *,
    sparsity: Sparsity,
) -> None:
    unit, split = _Unit(job.index // SPLITS, positions, kv_heads, sparsity), job.index % SPLITS
    keys, values, room = sparsity.keys, sparsity.values, sparsity.softmax_values
    is_spread, begin, sequence = row_count[0] <= FEW_ROWS, split * unit.share, sequences[unit.row]
    stride = max(keys.stride, values.stride if values else 0)
    sizes = keys.size * TEAM, 2 * room, TILE * TEAM, 2 * TILE, TILE * stride
    team, own, scores, listed, tile = teams.scratch_arrays(job, *sizes)
    addresses = listed.view(np.int64)

    def fetch(cells: Cells, near: Rows, far: Rows, first: Value, stop: Value) -> None:
        """All are asked for before any is read, so that their misses overlap."""
        if unit.per_block:
            blocks = Cache(replace(cells, ratio=sparsity.far_ratio), far, far_tables[sequence], unit.head)
            for index in loop(first, minimum(stop, unit.far)):
                block = index // unit.per_block
                if sparsity.top:
                    block = as_index(simd.nearest_integers(chosen[unit.row][block]))
                    block = maximum(minimum(block, unit.blocks - 1), 0)
                addresses[index - first] = blocks.cell(
                    block * unit.per_block + index % unit.per_block
                ).address()
        latest = Cache(cells, near, near_tables[sequence], unit.head)
        for index in loop(maximum(first, unit.far), stop):
            addresses[index - first] = latest.cell(unit.first_near + index - unit.far).address()
        for index in loop(0, stop - first):
            simd.prefetch(Pointer.at(addresses[index], np.uint8), 0, 2 * simd.CACHE_LINE)
        for index in loop(0, stop - first):
            expand(tile + index * stride, Pointer.at(addresses[index], np.uint8), cells)

    with when(split.equals(0) | (is_spread & (begin < unit.count))):
        teams.gather_team(team, q[unit.row] + unit.first_head * keys.size, unit.members, keys.size, scale)
        sink = sinks.load(unit.first_head, TEAM) if sparsity.sinks else simd.zeros(TEAM) + _NO_SCORE
        for start in loop(begin, select(is_spread, begin + 1, maximum(unit.count, 1)), unit.share):
            place = select(
                is_spread, partial[job.index].address(), (own + minimum(start, 1) * room).address()
            )
            softmax, end = _Softmax(Pointer.at(place, np.float32), sparsity), start + unit.share
            ones = select(start > 0, simd.zeros(TEAM), 1.0)
            softmax.clear(select(start > 0, _NO_SCORE, sink), ones)
            for first in loop(start, minimum(end, unit.count), TILE):
                stop = minimum(first + TILE, unit.count)
                fetch(keys, near_keys, far_keys, first, stop)
                for cell in loop(0, stop - first, teams.at_once()):
                    for offset, each in enumerate(
                        teams.scores(team, tile + cell * stride, stride, keys.size)
                    ):
                        scores[(cell + offset) * TEAM] = each
                fade = softmax.soften(scores, stop - first)
                if values:
                    fetch(values, near_values, far_values, first, stop)
                softmax.weigh(scores, stop - first, fade, tile, stride)
            with when(start > begin):
                _Softmax(own, sparsity).fold(softmax)
        with when(row_count[0] > FEW_ROWS):
            _Softmax(own, sparsity).write(out[unit.row], unit)


@kernel("out", "partial")
def merge(
    job: Job,
    out: Rows,
    partial: Rows,
    positions: Pointer,
    row_count: Pointer,
    kv_heads: Value,
    *,
    sparsity: Sparsity,
) -> None:
    """One job is one unit."""
    with when(row_count[0] <= FEW_ROWS):
        unit, shares = (
            _Unit(job.index, positions, kv_heads, sparsity),
            partial.starting_at(job.index * SPLITS, 0),
        )
        total = _Softmax(shares[0], sparsity)
        for start in loop(unit.share, unit.count, unit.share):
            total.fold(_Softmax(shares[start // unit.share], sparsity))
        total.write(out[unit.row], unit)
