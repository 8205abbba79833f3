"""The search that the IQ1, IQ2 and IQ3 types share. A value is d * (2 * scale + 1) * a level.

1. Each group finds its nearest points at a few trial scales. With the points fixed, its error is a parabola
   in the scale.
2. Those parabolas price every integer scale under several values of d, and the best d wins.
3. Each group picks its points again, at its scale as stored, and d is fitted to the result.
"""

from dataclasses import dataclass

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, loop
from quantkit.kernels.cpu.compiler.values import Index, Value, maximum, minimum, select, table
from quantkit.kernels.cpu.encode.lanes import Blocks, Column, as_half, magnitude, splat
from quantkit.kernels.cpu.encode.lattice_nearest import Grid
from quantkit.kernels.cpu.encode.search import Best

SHIFT_BIT = 31
"""Set in an entry whose point is shifted down."""

SHIFT = 0.125
LEAST_HALF = 2.0**-24

_D_FACTORS = np.geomspace(0.85, 1.1, 12, dtype=np.float32)  # of the d that just reaches the largest scale
_LEAST_SCALE = 1e-6  # of the block's peak


@dataclass(frozen=True)
class Trials:
    """The scales at which each group is searched, around a guess."""

    level: float
    """The guess puts the group's fourth-power mean at this level of the grid."""
    count: int
    spread: float
    """The largest scale over the guess, and the guess over the smallest."""


@dataclass(frozen=True)
class Lattice:
    group: int
    """Values that share an integer scale."""
    top_scale: int
    unit: float
    """What the type multiplies d by."""
    trials: Trials
    stretch: float
    """How much larger a value of typical importance is made before the search. See `_stretch`."""
    parity: bool = False
    """Of each 8 signs, an even number is negative."""
    shift_span: int = 0
    """IQ1 has no signs, but shifts each run of this many values up or down by an eighth."""


@dataclass(frozen=True)
class Codes:
    d: Value
    scales: Column
    entries: Column
    signs: Column
    """A byte for each 8 values."""


class _Fit:
    """Sums for one choice of points q: at a scale s, the error is a constant + s**2 qq - 2 s xq."""

    def __init__(self) -> None:
        self.xq, self.qq = Variable(splat(0)), Variable(splat(0))

    def add(self, xq: Value, qq: Value) -> None:
        self.xq.set(self.xq.get() + xq)
        self.qq.set(self.qq.get() + qq)


def _error(xq: Value, qq: Value, scale: Value) -> Value:
    return scale * (scale * qq - 2 * xq)


def sign_byte(values: list[Value], weights: list[Value], parity: bool) -> Value:
    """A bit for each negative one of 8 values. Where parity demands a wrong sign, the cheapest takes it."""
    signs, cheapest, price = splat(0, np.int32), splat(0, np.int32), splat(np.inf)
    for index, (value, weight) in enumerate(zip(values, weights, strict=True)):
        signs = select(value < 0.0, signs | 1 << index, signs)
        cost = magnitude(value) * weight
        cheapest, price = select(cost < price, 1 << index, cheapest), minimum(price, cost)
    return select((simd.count_ones(signs) & 1).equals(1), signs ^ cheapest, signs) if parity else signs


def with_signs(values: list[Value], signs: Value) -> list[Value]:
    return [select((signs & 1 << index).equals(0), value, -value) for index, value in enumerate(values)]


def guess_scale(blocks: Blocks, lattice: Lattice, group: Value) -> Value:
    powers, weights = Variable(splat(0)), Variable(splat(0))
    for index in loop(group * lattice.group, (group + 1) * lattice.group):
        square = maximum(blocks.values[index] * blocks.values[index], 1e-12)
        weight = simd.square_root(blocks.importance[index])
        powers.set(simd.multiply_add(square * square, weight, powers.get()))
        weights.set(weights.get() + weight)
    return simd.square_root(simd.square_root(powers.get() / weights.get())) / lattice.trials.level


class Search:
    def __init__(self, blocks: Blocks, lattice: Lattice) -> None:
        self._blocks, self._lattice, self._grid = blocks, lattice, Grid(blocks)
        self._groups, self._points = blocks.size // lattice.group, lattice.group // self._grid.dimensions
        self._trials = lattice.trials.count
        self._peak = maximum(blocks.peak, LEAST_HALF)
        self._signs = blocks.column(blocks.size // 8, np.int32)
        self._entries = blocks.column(self._groups * self._points, np.int32)
        self._shifted = blocks.column(self._points, np.int32)
        # Of each trial of each group:
        self._xq, self._qq = (blocks.column(self._groups * self._trials) for _ in range(2))
        self._tried = blocks.column(self._groups * self._trials * self._points, np.int32)

    def run(self) -> Codes:
        self._stretch()
        if not self._lattice.shift_span:
            self._take_signs()
        d = self._choose_d(self._try_scales())
        scales, whole = self._blocks.column(self._groups, np.int32), _Fit()
        for group in loop(0, self._groups):
            _, odd, trial = self._choose_scale(group, d)
            scales[group] = simd.nearest_integers(odd) >> 1
            for point in loop(0, self._points):
                entry = splat(0, np.int32)
                for index in range(self._trials):
                    entry = select(trial.equals(index), self._trial_entries(group, index)[point], entry)
                self._entries[group * self._points + point] = entry
            fit = self._pick_points(group, d * odd)
            whole.add(fit.xq.get() * odd, fit.qq.get() * odd * odd)
        d = maximum(whole.xq.get() / whole.qq.get(), 0.0)
        return Codes(d * self._peak / self._lattice.unit, scales, self._entries, self._signs)

    def _stretch(self) -> None:
        """Divide by the peak, and enlarge each value by about as much as least squares will shrink it.

        Shrinking compounds from matrix to matrix, where rounding errors mostly cancel. It falls on the values
        of least importance: a larger d would instead spoil the important ones, which are fitted closely.
        """
        values, importance = self._blocks.values, self._blocks.importance
        logarithms = Variable(splat(0, np.int32))  # a float's bits are nearly its logarithm
        for index in loop(0, self._blocks.size):
            logarithms.set(logarithms.get() + importance[index].view(np.int32) // self._blocks.size)
        typical, inverse = logarithms.get().view(np.float32), 1 / self._peak
        for index in loop(0, self._blocks.size):
            factor = 1 + 2 * self._lattice.stretch * typical / (typical + importance[index])
            value = values[index] * inverse * factor
            values[index] = select(magnitude(value) > 1e-9, value, 0.0)  # squares would be subnormal: slow

    def _take_signs(self) -> None:
        """Leave magnitudes. A value with the wrong sign is left negative."""
        for byte in loop(0, self._blocks.size // 8):
            column, importance = self._blocks.values + 8 * byte, self._blocks.importance + 8 * byte
            values, weights = ([each[index] for index in range(8)] for each in (column, importance))
            signs = self._signs[byte] = sign_byte(values, weights, self._lattice.parity)
            for index, value in enumerate(with_signs(values, signs)):
                column[index] = value

    def _trial_entries(self, group: Value, trial: Index) -> Column:
        return self._tried + (group * self._trials + trial) * self._points

    def _try_scales(self) -> Value:
        """Give the largest of the groups' best scales."""
        spread, largest = self._lattice.trials.spread, Variable(splat(0))
        # From large to small, so that the points found last are always near those to be found next.
        factors = np.geomspace(spread, 1 / spread, self._trials, dtype=np.float32)
        for group in loop(0, self._groups):
            entries, guess = (
                self._entries + group * self._points,
                guess_scale(self._blocks, self._lattice, group),
            )
            for point in range(self._points):
                entries[point] = splat(self._grid.smallest, np.int32)
            best = Best(splat(0))
            for trial in loop(0, self._trials):
                fit = self._pick_points(group, guess * table(factors)[trial])
                xq, qq = fit.xq.get(), fit.qq.get()
                self._xq[group * self._trials + trial], self._qq[group * self._trials + trial] = xq, qq
                for point in range(self._points):
                    self._trial_entries(group, trial)[point] = entries[point]
                scale = maximum(xq / qq, 0.0)
                best.offer(_error(xq, qq, scale), scale)
            largest.set(maximum(largest.get(), best.get()[0]))
        return largest.get()

    def _choose_d(self, largest: Value) -> Value:
        factors = _D_FACTORS / (2 * self._lattice.top_scale + 1)
        stored_unit = self._lattice.unit / self._peak
        best = Best(splat(0))
        for trial in loop(0, len(factors)):
            d = maximum(as_half(largest * table(factors)[trial] / stored_unit), LEAST_HALF) * stored_unit
            error = Variable(splat(0))
            for group in loop(0, self._groups):
                error.set(error.get() + self._choose_scale(group, d)[0])
            best.offer(error.get(), d)
        return best.get()[0]

    def _choose_scale(self, group: Value, d: Value) -> list[Value]:
        """The error at a group's best odd multiple of d, that odd number, and the trial that it is from."""
        best = Best(splat(0), splat(1), splat(0, np.int32))
        for trial in range(self._trials):
            xq, qq = (sums[group * self._trials + trial] for sums in (self._xq, self._qq))
            wanted = minimum(maximum(xq / (2 * qq * d) - 0.5, 0.0), float(self._lattice.top_scale))
            odd = (2 * simd.nearest_integers(wanted) + 1).astype(np.float32)
            error = _error(xq, qq, d * odd)
            best.offer(error, error, odd, splat(trial, np.int32))
        return best.get()

    def _pick_points(self, group: Value, scale: Value) -> _Fit:
        """Replace a group's entries with the best at this scale."""
        scale, fit = maximum(scale, _LEAST_SCALE), _Fit()
        first, span = group * self._points, self._lattice.shift_span // self._grid.dimensions
        if span:
            for start in loop(first, first + self._points, span):
                self._pick_shifted(start, span, scale, fit)
        else:
            for point in loop(first, first + self._points):
                self._entries[point] = self._pick_point(point, scale, splat(0), fit)
        return fit

    def _pick_shifted(self, first: Value, count: int, scale: Value, fit: _Fit) -> None:
        """Search points that share a shift with both of its signs."""
        entries = self._entries + first
        best = Best(splat(0), splat(0), *(entries[point] for point in range(count)))
        for down in loop(0, 2):
            shift, shifted = SHIFT - 2 * SHIFT * down.astype(np.float32), _Fit()
            for point in loop(0, count):
                entry = self._pick_point(first + point, scale, shift, shifted)
                self._shifted[point] = entry | down.astype(np.int32) << SHIFT_BIT
            xq, qq = shifted.xq.get(), shifted.qq.get()
            best.offer(_error(xq, qq, scale), xq, qq, *(self._shifted[point] for point in range(count)))
        xq, qq, *chosen = best.get()
        fit.add(xq, qq)
        for index, entry in enumerate(chosen):
            entries[index] = entry

    def _pick_point(self, point: Value, scale: Value, shift: Value, fit: _Fit) -> Value:
        first, axes = point * self._grid.dimensions, range(self._grid.dimensions)
        values, weights = self._blocks.values + first, self._blocks.importance + first
        inverse = 1 / scale
        targets = [values[axis] * inverse - shift for axis in axes]
        entry = self._grid.nearest(targets, [weights[axis] for axis in axes], self._entries[point])
        xq, qq = splat(0), splat(0)
        for axis, level in enumerate(self._grid.coordinates(entry)):
            weighted = weights[axis] * (level + shift)
            xq = simd.multiply_add(weighted, values[axis], xq)
            qq = simd.multiply_add(weighted, level + shift, qq)
        fit.add(xq, qq)
        return entry
