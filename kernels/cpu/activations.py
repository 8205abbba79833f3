"""Activations as int8, in one form that suits every weight type.

Each 32 values become a block of one cache line (an `x_block`), in 32-bit words:
    0-7    the codes, from -127 to 127
    8      their scale
    9      the sum of all codes, scaled and as a float: multiplies a weight type's offset
    10-11  minus the sums of the first 16 codes and of the last 16: cancels a weight type's zero point
    12     minus the sum of all
    13-14  the sums of the halves, scaled and as floats
With AVX2 alone, words 10-12 are each in two int16 parts (see `has_split_sums`), and in a bounded block (see
`bounds.py`) words 10-11 are already multiplied by a zero point.
Nothing is kept in float16, so large activations stay finite. A NaN or infinity reaches the scale.
"""

import numpy as np

from quantkit.kernels.cpu.bounds import BY_MARK, UNBOUNDED, Bounds
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.memory import GROUP
from quantkit.kernels.cpu.compiler.values import Pointer, Value, constant, maximum, select, target

_SCALE, _SCALED_SUM, _MINUS_HALVES, _MINUS_SUM, _SCALED_HALVES = 8, 9, 10, 12, 13
_SMALLEST = 1e-36  # under this, 127 / largest would overflow


def has_split_sums() -> bool:
    """AVX2 adds products in 16 bits, those of a word's first two bytes apart from those of its last two."""
    return target().has_avx2 and not target().has_vnni


def bounds_of(x_block: Pointer) -> Bounds:
    return BY_MARK[x_block.dtype] if has_split_sums() else UNBOUNDED


def _magnitudes(values: Value) -> Value:
    """As integers, which keep their order and make NaN the largest."""
    return values.view(np.int32) & 0x7FFFFFFF


def _folded(parts: Value, distance: int) -> Value:
    return parts + parts.shuffle([lane ^ distance for lane in range(parts.lanes)])


def _bounding_magnitudes(values: Value, bounds: Bounds) -> Value:
    """What may become 127 at most, so that the bounds hold though rounding adds a half to each code."""
    places = [at % 2 * 2 + at // 2 % 2 * 8 + at // 4 % 2 * 4 + at // 8 * 16 for at in range(GROUP // 2)]
    even, odd = (values.shuffle([place + side for place in places]) for side in (0, 1))  # as x86 does at once
    sizes = [_magnitudes(each) for each in (even, odd)]
    twos = (sizes[0].view(np.float32) + sizes[1].view(np.float32)).split(4)
    fours = twos[0].shuffle(range(8), twos[2]) + twos[1].shuffle(range(8), twos[3])
    eights = _folded(fours, 2) * (127 / (bounds.eight - 4))
    most = maximum(*sizes)
    if bounds.pair < UNBOUNDED.pair:
        most = maximum(most, _magnitudes((even + odd) * (127 / (bounds.pair - 1))))
    return maximum(maximum(*most.split(8)), _magnitudes(eights))


def to_codes(values: Value, bounds: Bounds = UNBOUNDED) -> tuple[Value, Value]:
    """A group as int32 codes from -127 to 127, and their scale."""
    sizes = _magnitudes(values) if bounds is UNBOUNDED else _bounding_magnitudes(values, bounds)
    largest = simd.reduce(sizes, maximum).view(np.float32)
    codes = simd.nearest_integers(values * select(largest > _SMALLEST, 127.0 / largest, 0.0))
    return codes, largest * (1 / 127)


def write_x_block(x_block: Pointer, values: Value) -> None:
    bounds, words, floats = bounds_of(x_block), x_block.view(np.int32), x_block.view(np.float32)
    codes, scale = to_codes(values, bounds)
    words[0] = codes.astype(np.int8).view(np.int32)
    halves = _write_split_sums(words, codes, bounds.zero) if has_split_sums() else _write_sums(words, codes)
    floats[_SCALE], floats[_SCALED_SUM] = scale, (halves[0] + halves[1]).astype(np.float32) * scale
    for index, half in enumerate(halves):
        floats[_SCALED_HALVES + index] = half.astype(np.float32) * scale


def _write_split_sums(words: Pointer, codes: Value, zero: int) -> list[Value]:
    """Gives the sums of the halves, as does `_write_sums`."""
    pairs = simd.byte_products(constant(1, np.int8).broadcast(GROUP), codes.astype(np.int8))
    halves = _folded(_folded(pairs, 2), 4)
    words[_MINUS_HALVES] = (halves * -zero).view(np.int32).shuffle([0, 4])
    words[_MINUS_SUM] = (-_folded(halves, 8)).view(np.int32).lane(0)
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
        self._x_block, self._bounds = x_block.view(np.int32), bounds_of(x_block)
        self._first, self._size = first, size
        self.ends_block = first + size == GROUP

    def word(self, index: int) -> Value:
        return self._x_block[self._first // 4 + index]

    def scale(self) -> Value:
        return self._x_block.view(np.float32)[_SCALE]

    def minus_sum_times(self, zero: int) -> Value:
        """In every lane. With split sums, in its two int16 parts, which wrap around."""
        is_whole, lanes = self._size == GROUP, target().lanes
        word = self._x_block[_MINUS_SUM if is_whole else _MINUS_HALVES + self._first // 16]
        if not has_split_sums():
            return (word * zero).broadcast(lanes)
        parts, stored = word.broadcast(lanes).view(np.int16), 1 if is_whole else self._bounds.zero
        assert max(zero, stored) % min(zero, stored) == 0
        return parts * (zero // stored) if zero >= stored else parts >> (stored // zero).bit_length() - 1

    def scaled_sum(self) -> Value:
        place = _SCALED_SUM if self._size == GROUP else _SCALED_HALVES + self._first // 16
        return self._x_block.view(np.float32)[place]
