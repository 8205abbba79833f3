"""A group is the values that share a scale. These are the passes over one that every search is made of.

A group decodes as scale * level + offset. `None` stands for the offset of a type that has none.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, loop
from quantkit.kernels.cpu.compiler.values import Index, Value, maximum, minimum, select
from quantkit.kernels.cpu.encode.lanes import Blocks, Column, magnitude, ratio, splat
from quantkit.kernels.cpu.encode.levels import Levels, clipped

_UNROLL = 4
_STRESS = 0.1  # what a value of the block's RMS adds to a weight of 1


@dataclass(frozen=True)
class Weighted:
    values: Column
    weights: Column
    size: int

    def fold(self, start: Sequence[Value], step: Callable[..., Sequence[Value]]) -> list[Value]:
        """Pass `step` each value and its weight, followed by what it last returned."""
        kept = [Variable(value) for value in start]
        for first in loop(0, self.size, _UNROLL):
            state: Sequence[Value] = [variable.get() for variable in kept]
            values, weights = self.values + first, self.weights + first
            for index in range(_UNROLL):
                state = step(values[index], weights[index], *state)
            for variable, value in zip(kept, state, strict=True):
                variable.set(value)
        return [variable.get() for variable in kept]

    def span(self, positive_offsets: bool) -> list[Value]:
        """The least and the greatest value. Without positive offsets, it starts no higher than 0."""
        first = self.values[0]
        low, high = self.fold([first, first], lambda x, _, low, high: (minimum(low, x), maximum(high, x)))
        return [low if positive_offsets else select(low < 0, low, 0.0), high]

    def signed_peak(self) -> Value:
        """The first value of the largest magnitude, or +0."""

        def step(x: Value, _: Value, size: Value, peak: Value) -> Sequence[Value]:
            return maximum(size, magnitude(x)), select(magnitude(x) > size, x, peak)

        return self.fold([splat(0)] * 2, step)[1]

    def total_and_mean(self) -> tuple[Value, Value]:
        """The sum of the weights, and the values' mean by them."""
        total, moment = self.fold([splat(0)] * 2, lambda x, w, t, m: (t + w, simd.multiply_add(w, x, m)))
        return total, ratio(moment, total)

    def energy(self) -> Value:
        first, second = self.fold([splat(0)] * 2, lambda x, w, a, b: (b, simd.multiply_add(w * x, x, a)))
        return first + second


@dataclass(frozen=True)
class Group(Weighted):
    levels: Levels

    @classmethod
    def of(cls, blocks: Blocks, levels: Levels, size: int = 0, index: Index = 0) -> "Group":
        """Group `index` of that size, or the whole block."""
        return cls(
            blocks.values + index * size, blocks.importance + index * size, size or blocks.size, levels
        )

    def error(self, scale: Value, offset: Value | None = None) -> Value:
        """The weighted squared error, with each value rounded to its nearest level."""
        to_steps = steps_at(scale, offset)

        def step(x: Value, weight: Value, total: Value, other: Value) -> Sequence[Value]:
            shifted = x if offset is None else x - offset
            miss = simd.multiply_add(self.levels.nearest(to_steps(x)), -scale, shifted)
            return other, simd.multiply_add(weight * miss, miss, total)  # two sums take turns, to overlap

        first, second = self.fold([splat(0)] * 2, step)
        return first + second

    def moments(self, scale: Value, offset: Value | None = None) -> list[Value]:
        """Round, and give the weighted sums of level**2, level * miss and miss**2, with misses in steps.

        With an offset, the sum of the levels follows. Sums of misses, unlike sums of values, cancel little
        when one weight dwarfs the rest.
        """
        to_steps = steps_at(scale, offset)

        def step(x: Value, weight: Value, *sums: Value) -> Sequence[Value]:
            level = self.levels.nearest(to_steps(x))
            miss, weighted = to_steps(x) - level, weight * level
            terms = [(weighted, level), (weighted, miss), (weight * miss, miss)]
            products = [simd.multiply_add(*term, total) for term, total in zip(terms, sums, strict=False)]
            return products + [total + weighted for total in sums[3:]]

        return self.fold([splat(0)] * (3 if offset is None else 4), step)

    def refit(self, scale: Value) -> tuple[Value, Value]:
        """Round with `scale`, and give the least error that those levels allow, and the scale that has it."""
        levels, cross, misses = self.moments(scale)
        change = ratio(cross, levels)
        return (misses - change * cross) * (scale * scale), simd.multiply_add(change, scale, scale)

    def refit_with_offset(
        self, scale: Value, offset: Value, total: Value, mean: Value, *, positive_offsets: bool
    ) -> tuple[Value, Value, Value]:
        """The same for a scale and an offset. `total` and `mean` are those of `total_and_mean`."""
        to_steps = steps_at(scale, offset)
        levels, cross, misses, level_sum = self.moments(scale, offset)
        mean_level = level_sum / total
        mean_miss = to_steps(mean) - mean_level
        spread, covariance = levels - mean_level * level_sum, cross - mean_miss * level_sum
        # Where nearly all the weight is on one level, the slope is rounding noise.
        change = select(spread > levels * 1e-5, clipped(covariance / spread, -0.5, 0.5), 0.0)
        shift = mean_miss - change * mean_level
        if not positive_offsets:
            limit = to_steps(splat(0))
            through_zero = clipped(ratio(cross - limit * level_sum, levels), -0.5, 0.5)
            change, shift = select(shift > limit, through_zero, change), minimum(shift, limit)
        error = (
            misses
            + change * (change * levels - 2 * cross)
            + shift * (total * (shift - 2 * mean_miss) + 2 * change * level_sum)
        )
        return error * (scale * scale), scale + change * scale, offset + shift * scale

    def round(self, codes: Column, scale: Value, offset: Value | None = None) -> None:
        to_steps = steps_at(scale, offset)
        for first in loop(0, self.size, _UNROLL):
            values, out = self.values + first, codes + first
            for index in range(_UNROLL):
                out[index] = self.levels.code(to_steps(values[index]))

    def codes(self, blocks: Blocks, scale: Value, offset: Value | None = None) -> Column:
        codes = blocks.column(self.size, np.int32)
        self.round(codes, scale, offset)
        return codes


def steps_at(scale: Value, offset: Value | None) -> Callable[[Value], Value]:
    inverse = ratio(1, scale)
    if offset is None:
        return lambda x: x * inverse
    return lambda x: (x - offset) * inverse


def makeup_gain(blocks: Blocks, error: Value) -> Value:
    """What to multiply a block's scales by, once its codes are fixed, given its weighted squared error.

    A least-squares fit that loses a share e of the energy also comes out smaller by e. Unlike rounding
    noise, that points the same way in every layer, so it adds up. Undoing it adds that share to the error.
    """
    energy = Weighted(blocks.values, blocks.importance, blocks.size).energy()
    return 1 + clipped(ratio(error, energy - error), 0, 0.5)


def stress_large_values(blocks: Blocks) -> None:
    """Without importance, take a weight's size as a hint of it, so that outliers are clipped less."""
    if blocks.weighted:
        return
    factor = ratio(_STRESS * blocks.size, Weighted(blocks.values, blocks.importance, blocks.size).energy())
    for index in loop(0, blocks.size):
        x = blocks.values[index]
        blocks.importance[index] = simd.multiply_add(x * x, factor, 1.0)
