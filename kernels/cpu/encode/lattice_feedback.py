"""The search for IQ1, IQ2 and IQ3 blocks with error feedback.

`d` follows from a guess at each group's scale. When a group's turn comes, it tries the integer scales next to
a new guess, passing its misses on from each 8 values to the next, and keeps the try that costs least.
"""

from collections.abc import Callable

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, loop
from quantkit.kernels.cpu.compiler.values import Value, maximum, select
from quantkit.kernels.cpu.encode.feedback import RUN, FedBlocks
from quantkit.kernels.cpu.encode.lanes import as_half, splat
from quantkit.kernels.cpu.encode.lattice_nearest import Grid
from quantkit.kernels.cpu.encode.lattice_search import (
    LEAST_HALF,
    SHIFT,
    SHIFT_BIT,
    Codes,
    Lattice,
    guess_scale,
    sign_byte,
    with_signs,
)
from quantkit.kernels.cpu.encode.levels import clipped
from quantkit.kernels.cpu.encode.search import Best

_HEADROOM = 1.1  # of the largest integer scale, over the largest guess


class FedSearch:
    def __init__(self, blocks: FedBlocks, lattice: Lattice) -> None:
        self._blocks, self._lattice, self._grid = blocks, lattice, Grid(blocks)
        self._size, self._dimensions = lattice.group, self._grid.dimensions
        # Of the try at hand:
        self._entries = blocks.column(self._size // self._dimensions, np.int32)
        self._signs = blocks.column(self._size // RUN, np.int32)
        self._best_misses = blocks.column(self._size)

    def run(self) -> Codes:
        blocks, lattice = self._blocks, self._lattice
        blocks.unit = maximum(blocks.peak, LEAST_HALF)
        for index in loop(0, blocks.size):
            blocks.values[index] /= blocks.unit
        largest = Variable(splat(0))
        for group in loop(0, blocks.size // self._size):
            largest.set(maximum(largest.get(), guess_scale(blocks, lattice, group)))
        stored_unit = lattice.unit / blocks.unit
        stored = as_half(largest.get() * (_HEADROOM / (2 * lattice.top_scale + 1)) / stored_unit)
        counts = (blocks.size // size for size in (self._size, self._dimensions, RUN))
        codes = Codes(stored, *(blocks.column(count, np.int32) for count in counts))
        for group in loop(0, blocks.size // self._size):
            self._settle(group, stored * stored_unit, codes)
        return codes

    def _settle(self, group: Value, d: Value, codes: Codes) -> None:
        blocks, lattice, first = self._blocks, self._lattice, group * self._size
        count, shifts = lattice.trials.count + 1, 1 + (lattice.shift_span == self._size)
        middle = guess_scale(blocks, lattice, group) / (2 * d) - 0.5
        top = simd.rounded(clipped(middle + (count - 1) / 2, count - 1, lattice.top_scale))
        for point in range(self._size // self._dimensions):
            self._entries[point] = splat(self._grid.smallest, np.int32)
        least, own = Variable(splat(np.inf)), blocks.place(first) // self._size
        # From large to small, so that the points found last are always near those to be found next.
        for trial in loop(0, count * shifts):
            integer = top - (trial // shifts).astype(np.float32)
            cost = self._attempt(first, d * (2 * integer + 1), trial % shifts)
            wins = (cost < least.get()) | trial.equals(0)
            least.set(select(wins, cost, least.get()))
            codes.scales[own] = select(wins, simd.nearest_integers(integer), codes.scales[own])
            self._keep(wins, first, codes)
        for index in loop(0, self._size):
            blocks.misses[first + index] = self._best_misses[index]
        blocks.accept(first, self._size)

    def _keep(self, wins: Value, first: Value, codes: Codes) -> None:
        for start in loop(0, self._size, self._dimensions):
            place = self._blocks.place(first + start)
            point, run = place // self._dimensions, place // RUN
            codes.entries[point] = select(
                wins, self._entries[start // self._dimensions], codes.entries[point]
            )
            if not self._lattice.shift_span:
                codes.signs[run] = select(wins, self._signs[start // RUN], codes.signs[run])
        for index in loop(0, self._size):
            self._best_misses[index] = select(
                wins, self._blocks.misses[first + index], self._best_misses[index]
            )

    def _attempt(self, first: Value, scale: Value, down: Value) -> Value:
        inverse = 1 / maximum(scale, 1e-6)

        def rounding(start: Value, values: list[Value]) -> Callable[[int, Value], Value]:
            steps = [value * inverse for value in values]
            weights = [self._blocks.importance[first + start + index] for index in range(RUN)]
            if self._lattice.shift_span:
                levels = self._shifted_point(start // RUN, steps, weights, down)
            else:
                levels = self._signed_points(start, steps, weights)
            return lambda index, _: levels[index] * scale

        return self._blocks.attempt(first, self._size, rounding)

    def _signed_points(self, start: Value, steps: list[Value], weights: list[Value]) -> list[Value]:
        signs = self._signs[start // RUN] = sign_byte(steps, weights, self._lattice.parity)
        sizes, levels = with_signs(steps, signs), []
        for axis in range(0, RUN, self._dimensions):
            point, own = (start + axis) // self._dimensions, slice(axis, axis + self._dimensions)
            entry = self._entries[point] = self._grid.nearest(sizes[own], weights[own], self._entries[point])
            levels += self._grid.coordinates(entry)
        return with_signs(levels, signs)

    def _shifted_point(
        self, point: Value, steps: list[Value], weights: list[Value], down: Value
    ) -> list[Value]:
        """A point with a shift of its own tries both. Otherwise `down` is the group's."""
        best = Best(self._entries[point])
        for tried in loop(0, 2) if self._lattice.shift_span == RUN else [down]:
            targets = [step - (SHIFT - 2 * SHIFT * tried.astype(np.float32)) for step in steps]
            entry, cost = self._grid.nearest(targets, weights, self._entries[point]), splat(0)
            for step, weight, level in zip(targets, weights, self._grid.coordinates(entry), strict=True):
                cost = simd.multiply_add((step - level) * weight, step - level, cost)
            best.offer(cost, entry | tried.astype(np.int32) << SHIFT_BIT)
        entry = self._entries[point] = best.get()[0]
        return [level + select(entry < 0, splat(-SHIFT), SHIFT) for level in self._grid.coordinates(entry)]
