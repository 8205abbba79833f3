"""The search that the IQ1, IQ2 and IQ3 types share. A value is d * (2 * scale + 1) * a point's coordinate.

1. Each group finds its nearest points at a few trial scales. With the points fixed, its error is a parabola
   in the scale.
2. Those parabolas price every integer scale under several values of d, and the best d wins.
3. Each group picks its points again, at its scale as stored, and d is fitted to the result.
"""

from dataclasses import dataclass

import numpy as np

from quantkit.kernels.cpu import simd
from quantkit.kernels.cpu.encode.lanes import Blocks, Column, as_half, magnitude, splat
from quantkit.kernels.cpu.encode.lattice_nearest import Grid
from quantkit.kernels.cpu.flow import Variable, loop
from quantkit.kernels.cpu.values import Index, Value, maximum, minimum, select, table

SHIFT_BIT = 31
"""Set in an entry whose point is shifted down."""

_SHIFT = 0.125
_LEAST_HALF = 2.0**-24
_LEAST_SCALE = 1e-6  # of the block's peak


@dataclass(frozen=True)
class Lattice:
    group: int
    """Values that share an integer scale."""
    top_scale: int
    unit: float
    """What the type multiplies d by."""
    typical: float
    """A group's first guess at its scale puts its fourth-power mean at this level."""
    trials: int
    spread: float
    """The largest trial scale over that guess, and the guess over the smallest."""
    gain: float = 1.0
    parity: bool = False
    """Of each 8 signs, an even number is negative."""
    shift_span: int = 0
    """IQ1 has no signs, but shifts each run of this many values up or down by an eighth."""
    power: int = 0
    nd: int = 12
    dlo: float = 0.85
    dhi: float = 1.1
    flips: int = 1
    rounds: int = 1


@dataclass(frozen=True)
class Codes:
    d: Value
    scales: Column
    entries: Column
    signs: Column
    """A byte for each 8 values."""


class _Fit:
    """Sums for one choice of points q: at a scale s, they lower the error by 2 s xq - s**2 qq."""

    def __init__(self) -> None:
        self.xq, self.qq = Variable(splat(0)), Variable(splat(0))

    def add(self, xq: Value, qq: Value) -> None:
        self.xq.set(self.xq.get() + xq)
        self.qq.set(self.qq.get() + qq)


def _benefit(xq: Value, qq: Value, scale: Value) -> Value:
    return scale * (2 * xq - scale * qq)


class Search:
    def __init__(self, blocks: Blocks, lattice: Lattice) -> None:
        self._blocks, self._lattice, self._grid = blocks, lattice, Grid(blocks)
        self._groups, self._points = blocks.size // lattice.group, lattice.group // self._grid.dimensions
        self._peak = maximum(blocks.peak, _LEAST_HALF)
        self._signs = blocks.column(blocks.size // 8, np.int32)
        self._entries = blocks.column(self._groups * self._points, np.int32)
        self._shifted = blocks.column(2 * self._points, np.int32)
        # Of each trial of each group:
        self._xq, self._qq = (blocks.column(self._groups * lattice.trials) for _ in range(2))
        self._tried = blocks.column(self._groups * lattice.trials * self._points, np.int32)

    def run(self) -> Codes:
        self._normalize()
        if not self._lattice.shift_span:
            self._take_signs()
        d = self._choose_d(self._try_scales())
        scales, whole = self._blocks.column(self._groups, np.int32), _Fit()
        for group in loop(0, self._groups):
            _, odd, trial = self._choose_scale(group, d)
            scales[group] = simd.nearest_integers(odd) >> 1
            for point in loop(0, self._points):
                entry = splat(0, np.int32)
                for index in range(self._lattice.trials):
                    entry = select(trial.equals(index), self._trial_entries(group, index)[point], entry)
                self._entries[group * self._points + point] = entry
            fit = self._pick_points(group, d * odd)
            whole.add(fit.xq.get() * odd, fit.qq.get() * odd * odd)
        d = maximum(whole.xq.get() / whole.qq.get(), 0.0) * self._lattice.gain
        return Codes(d * self._peak / self._lattice.unit, scales, self._entries, self._signs)

    def _normalize(self) -> None:
        values, importance = self._blocks.values, self._blocks.importance
        inverse, energy = 1 / self._peak, Variable(splat(0))
        for index in loop(0, self._blocks.size):
            value = values[index] * inverse
            value = select(magnitude(value) > 1e-9, value, 0.0)  # squares would be subnormal, and slow
            values[index] = value
            energy.set(simd.multiply_add(value, value, energy.get()))
        if self._lattice.power:
            floor = maximum(energy.get() * (2 / self._blocks.size), 1e-6)
            for index in loop(0, self._blocks.size):
                f = simd.square_root(simd.multiply_add(values[index], values[index], floor))
                importance[index] *= f if self._lattice.power == 1 else simd.square_root(f)

    def _take_signs(self) -> None:
        """Leave magnitudes. Where parity demands a wrong sign, the cheapest value takes it and is negative."""
        for byte in loop(0, self._blocks.size // 8):
            values, importance = self._blocks.values + 8 * byte, self._blocks.importance + 8 * byte
            signs, cheapest, price = splat(0, np.int32), splat(0, np.int32), splat(np.inf)
            for index in range(8):
                signs = select(values[index] < 0.0, signs | 1 << index, signs)
                cost = magnitude(values[index]) * importance[index]
                cheapest, price = select(cost < price, 1 << index, cheapest), minimum(price, cost)
            if self._lattice.parity:
                signs = select((simd.count_ones(signs) & 1).equals(1), signs ^ cheapest, signs)
            self._signs[byte] = signs
            for index in range(8):
                values[index] = select((signs & 1 << index).equals(0), values[index], -values[index])

    def _trial_entries(self, group: Value, trial: Index) -> Column:
        return self._tried + (group * self._lattice.trials + trial) * self._points

    def _try_scales(self) -> Value:
        """Give the largest of the groups' best scales."""
        lattice, largest = self._lattice, Variable(splat(0))
        # From large to small, so that the points found last are always near those to be found next.
        factors = np.geomspace(lattice.spread, 1 / lattice.spread, lattice.trials, dtype=np.float32)
        for group in loop(0, self._groups):
            entries, guess = self._entries + group * self._points, self._guess_scale(group)
            for point in range(self._points):
                entries[point] = splat(self._grid.smallest, np.int32)
            best, best_benefit = Variable(splat(0)), Variable(splat(0))
            for trial in loop(0, lattice.trials):
                fit = self._pick_points(group, guess * table(factors)[trial])
                xq, qq = fit.xq.get(), fit.qq.get()
                self._xq[group * lattice.trials + trial], self._qq[group * lattice.trials + trial] = xq, qq
                for point in range(self._points):
                    self._trial_entries(group, trial)[point] = entries[point]
                scale = maximum(xq / qq, 0.0)
                best.set(select(scale * xq > best_benefit.get(), scale, best.get()))
                best_benefit.set(maximum(best_benefit.get(), scale * xq))
            largest.set(maximum(largest.get(), best.get()))
        return largest.get()

    def _guess_scale(self, group: Value) -> Value:
        powers, weights = Variable(splat(0)), Variable(splat(0))
        for index in loop(group * self._lattice.group, (group + 1) * self._lattice.group):
            square = maximum(self._blocks.values[index] * self._blocks.values[index], 1e-12)
            weight = simd.square_root(self._blocks.importance[index])
            powers.set(simd.multiply_add(square * square, weight, powers.get()))
            weights.set(weights.get() + weight)
        return simd.square_root(simd.square_root(powers.get() / weights.get())) / self._lattice.typical

    def _choose_d(self, largest: Value) -> Value:
        L = self._lattice
        factors = np.geomspace(L.dlo, L.dhi, L.nd, dtype=np.float32) / (2 * self._lattice.top_scale + 1)
        stored_unit = self._lattice.unit / self._peak
        best, best_benefit = Variable(splat(0)), Variable(splat(-np.inf))
        for trial in loop(0, len(factors)):
            d = maximum(as_half(largest * table(factors)[trial] / stored_unit), _LEAST_HALF) * stored_unit
            benefit = Variable(splat(0))
            for group in loop(0, self._groups):
                benefit.set(benefit.get() + self._choose_scale(group, d)[0])
            best.set(select(benefit.get() > best_benefit.get(), d, best.get()))
            best_benefit.set(maximum(best_benefit.get(), benefit.get()))
        return best.get()

    def _choose_scale(self, group: Value, d: Value) -> tuple[Value, Value, Value]:
        """The benefit of a group's best odd multiple of d, that odd number, and the trial that it is from."""
        best, best_odd, best_trial = splat(-np.inf), splat(1), splat(0, np.int32)
        for trial in range(self._lattice.trials):
            xq, qq = (sums[group * self._lattice.trials + trial] for sums in (self._xq, self._qq))
            wanted = minimum(maximum(xq / (2 * qq * d) - 0.5, 0.0), float(self._lattice.top_scale))
            odd = (2 * simd.nearest_integers(wanted) + 1).astype(np.float32)
            benefit = _benefit(xq, qq, d * odd)
            better = benefit > best
            best_odd, best_trial = select(better, odd, best_odd), select(better, trial, best_trial)
            best = maximum(best, benefit)
        return best, best_odd, best_trial

    def _pick_points(self, group: Value, scale: Value) -> _Fit:
        """Replace a group's entries with the best at this scale."""
        scale, fit = maximum(scale, _LEAST_SCALE), _Fit()
        first, span = group * self._points, self._lattice.shift_span // self._grid.dimensions
        if not span:
            for point in loop(first, first + self._points):
                self._entries[point] = self._pick_point(point, scale, splat(0), fit)
            return fit
        for start in loop(first, first + self._points, span):
            xq, qq, benefit = Variable(splat(0)), Variable(splat(0)), Variable(splat(-np.inf))
            for down in loop(0, 2):
                shift, shifted = (_SHIFT - 2 * _SHIFT * down.astype(np.float32)), _Fit()
                for point in loop(0, span):
                    entry = self._pick_point(start + point, scale, shift, shifted)
                    self._shifted[point] = entry | down.astype(np.int32) << SHIFT_BIT
                found = _benefit(shifted.xq.get(), shifted.qq.get(), scale)
                better = found > benefit.get()
                for kept, new in ((xq, shifted.xq.get()), (qq, shifted.qq.get()), (benefit, found)):
                    kept.set(select(better, new, kept.get()))
                for index in range(span):
                    self._entries[start + index] = select(
                        better, self._shifted[index], self._entries[start + index]
                    )
            fit.add(xq.get(), qq.get())
        return fit

    def _pick_point(self, point: Value, scale: Value, shift: Value, fit: _Fit) -> Value:
        first, axes = point * self._grid.dimensions, range(self._grid.dimensions)
        values, weights = self._blocks.values + first, self._blocks.importance + first
        inverse = 1 / scale
        targets = [values[axis] * inverse - shift for axis in axes]
        entry = self._grid.nearest(targets, [weights[axis] for axis in axes], self._entries[point])
        xq, qq = splat(0), splat(0)
        for axis, level in enumerate(self._grid.coordinates(entry)):
            weighted = weights[axis] * (level + shift)
            xq, qq = (
                simd.multiply_add(weighted, values[axis], xq),
                simd.multiply_add(weighted, level + shift, qq),
            )
        fit.add(xq, qq)
        return entry
