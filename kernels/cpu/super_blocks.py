"""Activations with one scale for each 256, so that K and IQ weights stay in integers across a super-block.

Only CPUs with AMX get such rows. Their matrix unit (`planes.py`) and their vector unit (here) make the same
integer sum of `step * (code - zero) * activation`, and take the same float steps: each group's offset in
order, and then that sum.

A super-block takes the room of eight blocks of `activations.py`, in 32-bit words:
    0-63     the codes, from -127 to 127
    64       their scale
    65-72    the sums of each 32 codes, scaled and as floats: they multiply a weight type's offsets
    80-95    the same of each 16
    96-103   minus the sums of each 32: they cancel a weight type's zero point
    112-127  the same of each 16
"""

from collections.abc import Callable, Sequence

import numpy as np

from quantkit.kernels.cpu.activations import to_codes
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable
from quantkit.kernels.cpu.compiler.memory import GROUP, SUPER_BLOCK, SUPER_BLOCK_MARK, X_BLOCK_WORDS
from quantkit.kernels.cpu.compiler.values import Index, Pointer, Value, concatenate, constant, target
from quantkit.kernels.cpu.dot import IntegerDot, Sums, each_word, integer_dots
from quantkit.kernels.cpu.unpack import Coding, Group

X_BLOCKS = SUPER_BLOCK // GROUP
WORDS = X_BLOCKS * X_BLOCK_WORDS
_SCALE, _SCALED_SUMS, _MINUS_SUMS = 64, {32: 65, 16: 80}, {32: 96, 16: 112}


def is_used(x: Pointer) -> bool:
    return x.dtype == SUPER_BLOCK_MARK


def _zeros() -> Value:
    return constant(0, np.int32).broadcast(target().lanes)


def _in_twos(sums: Value) -> Value:
    return sums.shuffle(range(0, sums.lanes, 2)) + sums.shuffle(range(1, sums.lanes, 2))


def write(x: Pointer, values: Value) -> None:
    words, floats, lanes = x.view(np.int32), x.view(np.float32), target().lanes
    codes, scale = to_codes(values)
    words[0] = packed = codes.astype(np.int8).view(np.int32)
    floats[_SCALE] = scale
    fours = []
    for part in packed.split(lanes):
        dot = IntegerDot(_zeros(), largest=1)
        dot.add(constant(1, np.uint8).broadcast(4 * lanes).view(np.uint32), part)
        fours.append(dot.result())
    sixteens = _in_twos(_in_twos(concatenate(fours)))
    for size, sums in ((16, sixteens), (32, _in_twos(sixteens))):
        floats[_SCALED_SUMS[size]], words[_MINUS_SUMS[size]] = sums.astype(np.float32) * scale, -sums


class _Part:
    """The activations that meet one group of weights."""

    def __init__(self, x: Pointer, group: Index, size: int) -> None:
        self._codes = x.view(np.int32) + group * (size // 4)
        self._minus_sum = x.view(np.int32) + group + _MINUS_SUMS[size]

    def word(self, index: int) -> Value:
        return self._codes[index]

    def minus_sum_times(self, zero: int) -> Value:
        return (self._minus_sum[0] * zero).broadcast(target().lanes)


def plus_offset(total: Value, offset: Value, x: Pointer, group: Index, size: int) -> Value:
    return simd.multiply_add(offset, x.view(np.float32)[group + _SCALED_SUMS[size]], total)


def plus_count(total: Value, count: Value, unit: Value, x: Pointer) -> Value:
    return simd.multiply_add(count.astype(np.float32) * unit, x.view(np.float32)[_SCALE], total)


def prepared(group: Group) -> Group:
    """In the form that `Counts` takes: the bits of `scale` are the step."""
    assert group.step is not None
    return Group(group.words, group.step.view(np.float32), group.offset, group.unit)


class Counts:
    """One super-block's products on the vector unit, in its units. The largest is under 2**28."""

    def __init__(self, sums: Sums, tokens: Sequence[Pointer], coding: Coding) -> None:
        self._coding, self._tokens, self._sums = coding, tokens, sums
        self._counts = [[Variable(_zeros()) for _ in row] for row in sums]

    def add(
        self,
        x_block: Index,
        load_groups: Callable[[], Sequence[Sequence[Group]]],
        meanwhile: Callable[[int, int], None],
    ) -> None:
        """The prepared groups of 32 columns, as in `dot.accumulate`."""
        coding, size, groups = self._coding, self._coding.size, load_groups()
        for part, tiles in enumerate(groups):
            number = x_block * len(groups) + part
            inputs = [_Part(x, number, size) for x in self._tokens]
            dots = integer_dots(inputs, each_word(groups, part, coding, meanwhile), len(tiles), coding)
            for x, own, counts, sums in zip(self._tokens, dots, self._counts, self._sums, strict=True):
                for group, dot, count, total in zip(load_groups()[part], own, counts, sums, strict=True):
                    assert group.scale is not None
                    count.set(simd.in_turn(count.get() + dot.result() * group.scale.view(np.int32)))
                    if group.offset is not None:
                        total.set(simd.in_turn(plus_offset(total.get(), group.offset, x, number, size)))

    def finish(self, units: Sequence[Value | None]) -> None:
        """Each tile has a unit."""
        for x, counts, sums in zip(self._tokens, self._counts, self._sums, strict=True):
            for count, unit, total in zip(counts, units, sums, strict=True):
                assert unit is not None
                total.set(plus_count(total.get(), count.get(), unit, x))
