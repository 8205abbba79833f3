"""IQ1, IQ2 and IQ3, whose codes pick points of a grid."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.values import Value, select
from quantkit.kernels.cpu.unpack.blocks import Block
from quantkit.kernels.cpu.unpack.grids import points, signed_points
from quantkit.kernels.cpu.unpack.groups import (
    EACH_BYTE,
    Group,
    as_float,
    bit_field,
    byte_fields,
    spread,
)
from quantkit.reference.codebooks import grid

ZERO = 64
IQ3_S_ZERO = 16
IQ1_ZERO = 16


def _signed(
    block: Block, indices: Iterable[tuple[Value, Value | None]], signs: Iterable[Value], zero: int = ZERO
) -> Iterator[tuple[int, list[Value]]]:
    return enumerate(signed_points(grid(block.ggml_type.name), zero, indices, signs))


def _eighths(block: Block, highs: Callable[[Value, int], Value]) -> Iterator[Value]:
    """IQ1 adds an eighth to each value or takes one off, so its codes count eighths. These have one off."""
    indices = ((block.unit("qs", i), highs(block.unit("qh", i // 2), i % 2 * 16)) for i in range(8))
    return points(8 * grid(block.ggml_type.name) + IQ1_ZERO - 1, indices)


def _raised(word: Value, is_negative: Value) -> Value:
    return select(is_negative.equals(0), word + 2 * EACH_BYTE, word)


def _with_parity(sevens: Value) -> Value:
    """Each byte has seven signs; the eighth makes the number of minus signs even."""
    return sevens | byte_fields(simd.count_ones(sevens.view(np.uint8)).view(np.uint32), 0, 1, to=7)


def _odd_scale(d: Value, word: Value, shift: int, bits: int, unit: float = 1) -> Value:
    return d * simd.multiply_add(as_float(bit_field(word, shift, bits)), 2.0 * unit, 1.0 * unit)


def _xxs_groups(
    block: Block, indices: Iterable[Value], rest: Callable[[int], Value], unit: float
) -> Iterator[Group]:
    """The `rest` of 32 values is one word: four sets of seven signs, then a 4-bit scale."""
    rest = cache(rest)
    d, signs = block.half("d"), (_with_parity(spread(rest(i), 0, 7)) for i in range(8))
    for group, codes in _signed(block, ((lows, None) for lows in indices), signs):
        yield Group(codes, _odd_scale(d, rest(group), 28, 4, unit))


def _halves(d: Value, codes: list[Value], scales: Value, pair: int) -> Iterator[Group]:
    for half in (0, 1):
        yield Group(codes[4 * half : 4 * half + 4], _odd_scale(d, scales, pair % 4 * 8 + 4 * half, 4, 1 / 8))


def unpack_iq1_s(block: Block) -> Iterator[Group]:
    d, words = block.half("d"), _eighths(block, lambda word, shift: spread(word, shift, 3))
    for group in range(8):
        word, shift = block.unit("qh", group // 2), group % 2 * 16
        codes = [_raised(code, word & 0x8000 << shift) for code in islice(words, 8)]
        yield Group(codes, _odd_scale(d, word, shift + 12, 3, 1 / 8))


def unpack_iq1_m(block: Block) -> Iterator[Group]:
    scales = [word >> shift for word in block.words("scales", 0, 2) for shift in (0, 16)]
    a, b, c, e = (bit_field(word, 12, 4) << 4 * index for index, word in enumerate(scales))
    d = simd.from_half((a | b | c | e).astype(np.uint16))
    words = _eighths(block, lambda word, shift: byte_fields(spread(word, shift, 4), 0, 3))
    for group in range(16):
        word, shift = block.unit("qh", group // 4), group % 4 * 8
        codes = [_raised(code, word & 8 << shift + i // 2 * 4) for i, code in enumerate(islice(words, 4))]
        yield Group(codes, _odd_scale(d, scales[group // 4], group % 4 * 3, 3, 1 / 8))


def unpack_iq2_xxs(block: Block) -> Iterator[Group]:
    indices = (block.unit("qs", 2 * i) for i in range(8))
    return _xxs_groups(block, indices, lambda group: block.unit("qs", 2 * group + 1), 1 / 8)


def unpack_iq2_xs(block: Block) -> Iterator[Group]:
    def octets(pair: int, which: int) -> Value:
        """The first or the second byte of four codes, each an index of nine bits and seven signs."""
        first, second = (word.view(np.uint8) for word in block.words("qs", 2 * pair, 2))
        places = [at - at % 4 + at % 2 * 2 + at % 4 // 2 * first.lanes + which for at in range(first.lanes)]
        return first.shuffle(places, second).view(np.uint32)

    indices = ((octets(i, 0), octets(i, 1) & EACH_BYTE) for i in range(8))
    d, signs = block.half("d"), (_with_parity(byte_fields(octets(i, 1), 1, 7)) for i in range(8))
    for pair, codes in _signed(block, indices, signs):
        yield from _halves(d, codes, block.unit("scales", pair // 4), pair)


def unpack_iq2_s(block: Block) -> Iterator[Group]:
    indices = ((block.unit("qs", i), spread(block.unit("qh", i // 4), i % 4 * 8, 2)) for i in range(8))
    d, signs = block.half("d"), (block.unit("signs", i) for i in range(8))
    for pair, codes in _signed(block, indices, signs):
        yield from _halves(d, codes, block.unit("scales", pair // 4), pair)


def unpack_iq3_xxs(block: Block) -> Iterator[Group]:
    indices = (block.unit("qs", i) for i in range(16))
    return _xxs_groups(block, indices, lambda group: block.unit("scales_and_signs", group), 1 / 4)


def unpack_iq3_s(block: Block) -> Iterator[Group]:
    indices = ((block.unit("qs", i), spread(block.unit("qh", i // 8), i % 8 * 4, 1)) for i in range(16))
    d, signs = block.half("d"), (block.unit("signs", i) for i in range(8))
    for group, codes in _signed(block, indices, signs, IQ3_S_ZERO):
        yield Group(codes, _odd_scale(d, block.unit("scales"), 4 * group, 4))
