"""The point of a grid that is nearest to 4 or 8 values, by weighted squared error, trying every point.

A coordinate has 3 or 8 levels, so its cost at each level fits a few bytes. Those make four tables of 16 bytes
(one for each coordinate, or for each pair), and a point's cost is the sum of one entry from each. A byte
shuffle looks up 64 points at once. Costs are counted from each coordinate's best level, in units of 1/250 of
a known point's cost: only points that are worse than that one can saturate.

A point is named by an int32 *entry*: its level numbers from bit 0, and its index in the grid from bit 16.
"""

from functools import reduce

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, loop
from quantkit.kernels.cpu.compiler.values import Pointer, Value, constant, maximum, minimum, table, target
from quantkit.kernels.cpu.encode.lanes import Blocks, splat
from quantkit.reference.codebooks import grid

INDEX_SHIFT = 16

_WIDTH = 64  # points in a row of the scan
_TABLES = 4
_KNOWN_COST = 250.0


class Grid:
    def __init__(self, blocks: Blocks) -> None:
        points = grid(blocks.ggml_type.name)
        self.dimensions: int = points.shape[1]
        self._levels = np.unique(points)
        self._bits = 16 // self.dimensions
        numbers = np.searchsorted(self._levels, points)
        codes = (numbers << self._bits * np.arange(self.dimensions)).sum(axis=1)
        self._entries = (codes | np.arange(len(points)) << INDEX_SHIFT).astype(np.int32)
        self.smallest = int(self._entries[np.abs(points).sum(axis=1).argmin()])
        """The entry of the point nearest to the origin."""
        self._costs, self._found = blocks.column(2 * _TABLES, np.int32), blocks.column(1, np.int32)

    def coordinates(self, entry: Value) -> list[Value]:
        numbers = (entry >> self._bits * axis & (1 << self._bits) - 1 for axis in range(self.dimensions))
        levels = (simd.look_up(self._levels.view(np.uint8), number) for number in numbers)
        return [(level.view(np.int32) << 24 >> 24).astype(np.float32) for level in levels]

    def nearest(self, targets: list[Value], weights: list[Value], known: Value) -> Value:
        """The entry of the best point. The better the `known` one is, the finer the others are told apart."""
        self._store_costs(targets, weights, known)
        for lane in loop(0, target().lanes):
            self._found.start[lane] = table(self._entries)[self._scan(self._tables(lane))]
        return self._found[0]

    def _store_costs(self, targets: list[Value], weights: list[Value], known: Value) -> None:
        """Two words for each table: a byte for each level of its one or two coordinates."""
        squares = [[_square(x - float(level)) for level in self._levels] for x in targets]
        floors = [reduce(minimum, row) for row in squares]
        bound = splat(0)
        for x, weight, floor, level in zip(targets, weights, floors, self.coordinates(known), strict=True):
            bound = simd.multiply_add(weight, _square(x - level) - floor, bound)
        unit = _KNOWN_COST / maximum(bound, 1e-20)
        words = []
        for row, weight, floor in zip(squares, weights, floors, strict=True):
            costs = [simd.nearest_integers(minimum((s - floor) * (weight * unit), 255.0)) for s in row]
            placed = [cost << index % 4 * 8 for index, cost in enumerate(costs)]
            words += [reduce(Value.__or__, placed[first : first + 4]) for first in range(0, len(placed), 4)]
        for index, word in enumerate(words):
            self._costs[index] = word

    def _tables(self, lane: Value) -> list[Value]:
        words = [(self._costs + i).start[lane].broadcast(4).view(np.uint8) for i in range(2 * _TABLES)]
        pairs = zip(words[::2], words[1::2], strict=True)
        if self.dimensions == 4:
            return [low.shuffle([i + i // 4 % 2 * 16 for i in range(16)], high) for low, high in pairs]
        return [simd.saturating_add(low, high.shuffle([i // 4 for i in range(16)])) for low, high in pairs]

    def _scan(self, tables: list[Value]) -> Value:
        """Keeping only each column's least cost is quick. The winning column is then read again."""
        digits = (self._entries[:, None] >> 4 * np.arange(_TABLES) & 15).astype(np.uint8)
        used = np.unique(digits).tolist()
        rows = digits.reshape(-1, _WIDTH, _TABLES).transpose(0, 2, 1)
        height = max(len(rows), 16)
        columns = np.resize(rows, (height, _TABLES, _WIDTH)).transpose(2, 1, 0)

        def costs(start: Pointer, count: int) -> Value:
            parts = (simd.shuffle_bytes(t, start.load(i * count, count), used) for i, t in enumerate(tables))
            return reduce(simd.saturating_add, parts)

        lowest = Variable(constant(255, np.uint8).broadcast(_WIDTH))
        for first in loop(0, len(rows), 4):
            for row in range(4):
                lowest.set(minimum(lowest.get(), costs(table(rows) + (first + row) * rows[0].size, _WIDTH)))
        best = simd.least(lowest.get())
        column = simd.first_true(lowest.get().equals(best))
        found = costs(table(columns) + column * columns[0].size, height)
        return simd.first_true(found.equals(best)) * _WIDTH + column


def _square(value: Value) -> Value:
    return value * value
