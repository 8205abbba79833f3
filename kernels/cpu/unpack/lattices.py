"""IQ1, IQ2 and IQ3. Each grid point is squeezed into 32 bits, so that one gather fetches it."""

from collections.abc import Iterator

import numpy as np

from quantkit.kernels.cpu import simd
from quantkit.kernels.cpu.blocks import Block
from quantkit.kernels.cpu.unpack.groups import (
    EACH_BYTE,
    Group,
    as_float,
    bit_field,
    byte_fields,
    four_bits,
    nibbles,
)
from quantkit.kernels.cpu.values import Value, constant, select, table
from quantkit.reference.codebooks import grid

ZERO = 64
IQ3_S_ZERO = 16
IQ1_ZERO = 16


def _points(block: Block, indices: list[Value], zero: int, gain: int = 1) -> list[Value]:
    """Words of `gain * point + zero`."""
    codes = (gain * grid(block.ggml_type.name) + zero).astype(np.uint8)
    if codes.shape[1] == 4:
        return [simd.gather(table(codes.view(np.uint32)), index) for index in indices]
    levels = np.unique(codes)
    ranks = np.searchsorted(levels, codes).astype(np.uint8)
    entries = table((ranks[:, :4] | ranks[:, 4:] << 4).view(np.uint32))
    return [
        simd.look_up(levels, half) for index in indices for half in nibbles([simd.gather(entries, index)])
    ]


def _signed_points(block: Block, indices: list[Value], signs: Value, zero: int = ZERO) -> list[Value]:
    points = [word.view(np.uint8) for word in _points(block, indices, zero)]
    return [
        select(four_bits(signs, i), 2 * zero - point, point).view(np.uint32) for i, point in enumerate(points)
    ]


def _shifted_point(block: Block, index: Value, is_negative: Value) -> list[Value]:
    """IQ1 adds an eighth to each value or takes one off, so its codes count eighths."""
    shift = select(is_negative.equals(0), constant(2 * EACH_BYTE, np.uint32), 0)
    return [word + shift for word in _points(block, [index], IQ1_ZERO - 1, gain=8)]


def _with_parity(sevens: Value) -> Value:
    """Each byte has seven signs; the eighth makes the number of minus signs even."""
    return sevens | byte_fields(simd.count_ones(sevens.view(np.uint8)).view(np.uint32), 0, 1, to=7)


def _bytes(words: list[Value]) -> list[Value]:
    return [bit_field(word, shift, 8) for word in words for shift in (0, 8, 16, 24)]


def _with_high_bits(lows: list[Value], word: Value, shift: int, bits: int) -> list[Value]:
    return [low | bit_field(word, shift + bits * index, bits) << 8 for index, low in enumerate(lows)]


def _odd_scale(d: Value, word: Value, shift: int, bits: int, unit: float = 1) -> Value:
    return d * simd.multiply_add(as_float(bit_field(word, shift, bits)), 2.0 * unit, 1.0 * unit)


def _xxs_group(block: Block, indices: list[Value], word: Value, unit: float) -> Group:
    """One word serves 32 values: four sets of seven signs, then a 4-bit scale."""
    a, b, c, d = (word << byte & 127 << 8 * byte for byte in range(4))
    codes = _signed_points(block, _bytes(indices), _with_parity(a | b | c | d))
    return Group(codes, _odd_scale(block.half("d"), word, 28, 4, unit))


def unpack_iq1_s(block: Block) -> Iterator[Group]:
    for group in range(8):
        word = block.unit("qh", group // 2) >> group % 2 * 16
        indices = _with_high_bits(_bytes([block.unit("qs", group)]), word, 0, 3)
        codes = [code for index in indices for code in _shifted_point(block, index, word & 0x8000)]
        yield Group(codes, _odd_scale(block.half("d"), word, 12, 3, 1 / 8))


def unpack_iq1_m(block: Block) -> Iterator[Group]:
    scales = [word >> shift for word in block.words("scales", 0, 2) for shift in (0, 16)]
    a, b, c, e = (bit_field(word, 12, 4) << 4 * index for index, word in enumerate(scales))
    d = simd.from_half((a | b | c | e).astype(np.uint16))
    for group in range(16):
        codes = []
        for point in (2 * group, 2 * group + 1):
            nibble = block.unit("qh", point // 8) >> point % 8 * 4
            index = bit_field(block.unit("qs", point // 4), point % 4 * 8, 8) | (nibble & 7) << 8
            codes += _shifted_point(block, index, nibble & 8)
        yield Group(codes, _odd_scale(d, scales[group // 4], group % 4 * 3, 3, 1 / 8))


def unpack_iq2_xxs(block: Block) -> Iterator[Group]:
    for group in range(8):
        yield _xxs_group(block, [block.unit("qs", 2 * group)], block.unit("qs", 2 * group + 1), 1 / 8)


def unpack_iq2_xs(block: Block) -> Iterator[Group]:
    for group in range(16):
        word = block.unit("qs", group)
        signs = _with_parity(bit_field(word, 9, 7) | word >> 25 << 8)
        codes = _signed_points(block, [bit_field(word, 0, 9), bit_field(word, 16, 9)], signs)
        yield Group(
            codes, _odd_scale(block.half("d"), block.unit("scales", group // 8), group % 8 * 4, 4, 1 / 8)
        )


def unpack_iq2_s(block: Block) -> Iterator[Group]:
    for pair in range(8):
        indices = _with_high_bits(
            _bytes([block.unit("qs", pair)]), block.unit("qh", pair // 4), pair % 4 * 8, 2
        )
        codes = _signed_points(block, indices, block.unit("signs", pair))
        for half in (0, 1):
            scale = _odd_scale(
                block.half("d"), block.unit("scales", pair // 4), pair % 4 * 8 + 4 * half, 4, 1 / 8
            )
            yield Group(codes[4 * half : 4 * half + 4], scale)


def unpack_iq3_xxs(block: Block) -> Iterator[Group]:
    for group in range(8):
        yield _xxs_group(block, block.words("qs", 2 * group, 2), block.unit("scales_and_signs", group), 1 / 4)


def unpack_iq3_s(block: Block) -> Iterator[Group]:
    for group in range(8):
        lows = _bytes(block.words("qs", 2 * group, 2))
        indices = _with_high_bits(lows, block.unit("qh", group // 4), group % 4 * 8, 1)
        codes = _signed_points(block, indices, block.unit("signs", group), IQ3_S_ZERO)
        yield Group(codes, _odd_scale(block.half("d"), block.unit("scales"), 4 * group, 4))
