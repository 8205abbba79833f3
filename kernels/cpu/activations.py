"""Activations as int8, in one form that suits every weight type.

Each 32 values become a block of one cache line (an `x_block`), in 32-bit words:
    0-7    the codes, from -127 to 127
    8      their scale
    9      the sum of all codes, scaled and as a float: multiplies a weight type's offset
    10-11  minus the sums of the first 16 codes and of the last 16: cancels a weight type's zero point
    12     minus the sum of all
    13-14  the sums of the halves, scaled and as floats
With AVX2 alone, sums that cancel are in two int16 parts (see `has_split_sums`), and a bounded block has:
    12-15  -128 times the sum of each 8 codes (see `bounds.py`)
Nothing is kept in float16, so large activations stay finite. A NaN or infinity reaches the scale.
"""

import numpy as np

from quantkit.kernels.cpu.bounds import BOUNDED, FOUR_MAGNITUDES, PAIR_SUM
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.memory import GROUP
from quantkit.kernels.cpu.compiler.values import Pointer, Value, constant, maximum, select, target

_SCALE, _SCALED_SUM, _MINUS_HALVES, _MINUS_SUM, _SCALED_HALVES, _QUARTERS = 8, 9, 10, 12, 13, 12
_SMALLEST = 1e-36  # under this, 127 / largest would overflow


def has_split_sums() -> bool:
    """AVX2 adds products in 16 bits, those of a word's first two bytes apart from those of its last two."""
    return target().has_avx2 and not target().has_vnni


def is_bounded(x_block: Pointer) -> bool:
    return has_split_sums() and x_block.dtype == BOUNDED


def _magnitudes(values: Value) -> Value:
    """As integers, which keep their order and make NaN the largest."""
    return values.view(np.int32) & 0x7FFFFFFF


def _bounding_magnitudes(values: Value) -> Value:
    """What may become 127 at most, so that the bounds hold though rounding adds a half to each code."""
    places = [at % 2 * 2 + at // 2 % 2 * 8 + at // 4 % 2 * 4 + at // 8 * 16 for at in range(GROUP // 2)]
    even, odd = (values.shuffle([place + side for place in places]) for side in (0, 1))  # as x86 does at once
    sizes = [_magnitudes(each) for each in (even, odd)]
    twos = (sizes[0].view(np.float32) + sizes[1].view(np.float32)).split(4)
    fours = (twos[0].shuffle(range(8), twos[2]) + twos[1].shuffle(range(8), twos[3])) * (
        127 / (FOUR_MAGNITUDES - 2)
    )
    most = maximum(maximum(*sizes), _magnitudes((even + odd) * (127 / (PAIR_SUM - 1))))
    return maximum(maximum(*most.split(8)), _magnitudes(fours))


def to_codes(values: Value, *, bounded: bool = False) -> tuple[Value, Value]:
    """A group as int32 codes from -127 to 127, and their scale."""
    largest = simd.reduce((_bounding_magnitudes if bounded else _magnitudes)(values), maximum).view(
        np.float32
    )
    codes = simd.nearest_integers(values * select(largest > _SMALLEST, 127.0 / largest, 0.0))
    return codes, largest * (1 / 127)


def write_x_block(x_block: Pointer, values: Value) -> None:
    bounded, words = is_bounded(x_block), x_block.view(np.int32)
    codes, scale = to_codes(values, bounded=bounded)
    words[0] = codes.astype(np.int8).view(np.int32)
    halves = _write_split_sums(words, codes, bounded) if has_split_sums() else _write_sums(words, codes)
    floats = x_block.view(np.float32)
    floats[_SCALE], floats[_SCALED_SUM] = scale, (halves[0] + halves[1]).astype(np.float32) * scale
    for index, half in enumerate([] if bounded else halves):
        floats[_SCALED_HALVES + index] = half.astype(np.float32) * scale


def _write_split_sums(words: Pointer, codes: Value, bounded: bool) -> list[Value]:
    """Gives the sums of the halves, as does `_write_sums`."""

    def folded(parts: Value, distance: int) -> Value:
        return parts + parts.shuffle([lane ^ distance for lane in range(parts.lanes)])

    quarters = folded(simd.byte_products(constant(1, np.int8).broadcast(GROUP), codes.astype(np.int8)), 2)
    halves = folded(quarters, 4)
    minus = (-halves).view(np.int32)
    words[_MINUS_HALVES] = minus.shuffle([0, 4])
    if bounded:
        words[_QUARTERS] = (quarters * -128).view(np.int32).shuffle([0, 2, 4, 6])
    else:
        words[_MINUS_SUM] = folded(-halves, 8).view(np.int32).lane(0)
    sums = simd.short_products(halves, 1)
    return [sums.lane(0), sums.lane(4)]


def _write_sums(words: Pointer, codes: Value) -> list[Value]:
    """Both halves' sums fit in 16 bits, so they share one reduction."""
    first, second = codes.split(GROUP // 2)
    both = simd.total(first + (second << 16))
    low = both << 16 >> 16
    high = both - low >> 16
    words[_MINUS_HALVES], words[_MINUS_HALVES + 1], words[_MINUS_SUM] = -low, -high, -(low + high)
    return [low, high]


class Activations:
    """The `size` values of a block that start at value `first`."""

    def __init__(self, x_block: Pointer, first: int, size: int) -> None:
        self._x_block, self._is_bounded = x_block.view(np.int32), is_bounded(x_block)
        self._first, self._size = first, size
        self.ends_block = first + size == GROUP

    def word(self, index: int) -> Value:
        return self._x_block[self._first // 4 + index]

    def scale(self) -> Value:
        return self._x_block.view(np.float32)[_SCALE]

    def minus_sum_times(self, zero: int) -> Value:
        """In every lane. With split sums, in its two int16 parts, which wrap around."""
        place = _MINUS_SUM if self._size == GROUP else _MINUS_HALVES + self._first // 16
        if not has_split_sums():
            return (self._x_block[place] * zero).broadcast(target().lanes)
        if self._size == GROUP // 4:
            assert self._is_bounded
            assert zero == 128
            return self._parts(_QUARTERS + self._first // 8)
        if self._size == GROUP and self._is_bounded:
            return (self._parts(_MINUS_HALVES) + self._parts(_MINUS_HALVES + 1)) * zero
        return self._parts(place) * zero

    def _parts(self, place: int) -> Value:
        return self._x_block[place].broadcast(target().lanes).view(np.int16)

    def scaled_sum(self) -> Value:
        if self._size == GROUP:
            return self._x_block.view(np.float32)[_SCALED_SUM]
        if self._is_bounded:
            return simd.short_products(self.minus_sum_times(1), -1).astype(np.float32) * self.scale()
        return self._x_block.view(np.float32)[_SCALED_HALVES + self._first // 16]
