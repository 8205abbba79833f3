"""Activations as int8, in one form that suits every weight type.

Each 32 values become a block of one cache line (an `x_block`), in 32-bit words:
    0-7    the codes, from -127 to 127
    8      their scale
    9-11   minus the sum of all codes, of the first 16 and of the last 16: cancels a weight type's zero point
           With AVX2 alone, words 10 and 11 hold each sum in two int16 parts: see `has_split_sums`.
    12-14  the same three sums, scaled and as floats: multiplies a weight type's offset
Nothing is kept in float16, so large activations stay finite. A NaN or infinity reaches the scale.
"""

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.memory import GROUP
from quantkit.kernels.cpu.compiler.values import Pointer, Value, constant, maximum, select, target

_SCALE, _MINUS_SUMS, _SCALED_SUMS = 8, 9, 12
_SMALLEST = 1e-36  # under this, 127 / largest would overflow


def to_codes(values: Value) -> tuple[Value, Value]:
    """A group as int32 codes from -127 to 127, and their scale."""
    # Compared as integers, magnitudes keep their order and NaN is the largest.
    largest = simd.reduce(values.view(np.int32) & 0x7FFFFFFF, maximum).view(np.float32)
    codes = simd.nearest_integers(values * select(largest > _SMALLEST, 127.0 / largest, 0.0))
    return codes, largest * (1 / 127)


def has_split_sums() -> bool:
    """AVX2 adds products in 16 bits, those of a word's first two bytes apart from those of its last two."""
    return target().has_avx2 and not target().has_vnni


def write_x_block(x_block: Pointer, values: Value) -> None:
    codes, scale = to_codes(values)
    x_block[0] = codes.astype(np.int8).view(np.int32)
    x_block[_SCALE] = scale.view(np.int32)
    (first, second), stored = _sum_split_halves(codes) if has_split_sums() else _sum_halves(codes)
    for index, (total, minus) in enumerate(
        zip((first + second, first, second), (-(first + second), *stored), strict=True)
    ):
        x_block[_MINUS_SUMS + index] = minus
        x_block[_SCALED_SUMS + index] = (total.astype(np.float32) * scale).view(np.int32)


def _sum_split_halves(codes: Value) -> tuple[list[Value], list[Value]]:
    parts = simd.byte_products(constant(1, np.int8).broadcast(GROUP), codes.astype(np.int8))
    for distance in (4, 2):
        parts += parts.shuffle([lane ^ distance for lane in range(parts.lanes)])
    sums, stored = simd.short_products(parts, 1), (-parts).view(np.int32)
    return [sums.lane(0), sums.lane(4)], [stored.lane(0), stored.lane(4)]


def _sum_halves(codes: Value) -> tuple[list[Value], list[Value]]:
    """The sums, and their negations as stored. Both sums fit in 16 bits, so they share one reduction."""
    first, second = codes.split(GROUP // 2)
    both = simd.total(first + (second << 16))
    low = both << 16 >> 16
    sums = [low, both - low >> 16]
    return sums, [-total for total in sums]


class Activations:
    """The `size` values of a block that start at value `first`."""

    def __init__(self, x_block: Pointer, first: int, size: int) -> None:
        self._x_block = x_block
        self._first_word = first // 4
        self._sum = 0 if size == GROUP else 1 + first // size
        self.ends_block = first + size == GROUP

    def word(self, index: int) -> Value:
        return self._x_block[self._first_word + index]

    def scale(self) -> Value:
        return self._x_block.view(np.float32)[_SCALE]

    def minus_sum_times(self, zero: int, *, split: bool = False) -> Value:
        """In every lane. If `split`, in its two int16 parts, which wrap around."""
        word = self._x_block[_MINUS_SUMS + self._sum]
        if not (self._sum and has_split_sums()):
            return (word * zero).broadcast(target().lanes)
        parts = word.broadcast(target().lanes).view(np.int16)
        return parts * zero if split else simd.short_products(parts, zero)

    def scaled_sum(self) -> Value:
        return self._x_block.view(np.float32)[_SCALED_SUMS + self._sum]
