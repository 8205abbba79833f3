"""The sets of levels that a code can stand for. A value divided by its scale is counted in `steps`."""

from abc import ABC, abstractmethod
from itertools import pairwise

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.values import Value, maximum, select
from quantkit.kernels.cpu.encode.lanes import magnitude, splat
from quantkit.reference.codebooks import IQ4_LEVELS


def clipped(values: Value, lowest: float, highest: float) -> Value:
    """NaN gives `lowest`. In this order of operands, x86 needs one instruction for each side."""
    raised = select(values > lowest, values, lowest)
    return select(raised < highest, raised, highest)


class Levels(ABC):
    @abstractmethod
    def nearest(self, steps: Value) -> Value:
        """The nearest level, as float32."""

    @abstractmethod
    def code(self, steps: Value) -> Value:
        """What is stored for that level, as int32."""


class Even(Levels):
    """The integers from `lowest` to `highest`. Level 0 is stored as `zero`."""

    def __init__(self, lowest: int, highest: int, zero: int = 0) -> None:
        self.lowest, self.highest, self.zero = lowest, highest, zero

    def nearest(self, steps: Value) -> Value:
        return simd.rounded(clipped(steps, self.lowest, self.highest))

    def code(self, steps: Value) -> Value:
        return simd.nearest_integers(clipped(steps, self.lowest, self.highest)) + self.zero


class Signs(Levels):
    def nearest(self, steps: Value) -> Value:
        return select(steps < 0, splat(-1), 1)

    def code(self, steps: Value) -> Value:
        return select(steps < 0, splat(0, np.int32), 1)


class FP4(Levels):
    """0, 1, 2, 3, 4, 6, 8 and 12 with a sign: floats with one bit of mantissa."""

    def nearest(self, steps: Value) -> Value:
        steps = clipped(steps, -12, 12)
        binade = maximum((steps.view(np.int32) & 0x7F800000).view(np.float32), 2)
        rounder = binade * (1.5 * 2**22)  # a sum this large has no room for the lower bits
        return steps + rounder - rounder

    def code(self, steps: Value) -> Value:
        level = self.nearest(steps)
        size = magnitude(level)
        code = select(size < 2, simd.nearest_integers(size), (size.view(np.int32) >> 22) - 254)
        return select(level < 0, code | 8, code)


class IQ4(Levels):
    """The line is cut into 16 equal spans, placed so that none holds two midpoints between levels.

    One look-up then gives the two levels that can be nearest, as the two bfloat16 halves of a word.
    """

    _WIDTH, _FIRST_CENTRE = 12.4, -100.2

    def __init__(self) -> None:
        midpoints = [(low + high) / 2 for low, high in pairwise(IQ4_LEVELS.tolist())]
        starts = [-np.inf, *(self._FIRST_CENTRE + self._WIDTH * (np.arange(15) + 0.5))]
        self._lower = np.searchsorted(midpoints, starts).astype(np.int32)
        assert np.diff(self._lower, append=15).max() == 1
        bits = IQ4_LEVELS.astype(np.float32).view(np.uint32)
        self._pairs = bits[self._lower] >> 16 | bits[self._lower + 1]

    def _neighbours(self, steps: Value) -> tuple[Value, Value, Value]:
        place = simd.multiply_add(steps, 1 / self._WIDTH, 0.5 - self._FIRST_CENTRE / self._WIDTH)
        span = simd.truncated(clipped(place, 0, 15))
        pair = simd.pick(self._pairs, span)
        return span, (pair << 16).view(np.float32), (pair & 0xFFFF0000).view(np.float32)

    def nearest(self, steps: Value) -> Value:
        _, low, high = self._neighbours(steps)
        return select(steps - low > high - steps, high, low)

    def code(self, steps: Value) -> Value:
        span, low, high = self._neighbours(steps)
        lower = simd.pick(self._lower, span)
        return select(steps - low > high - steps, lower + 1, lower)
