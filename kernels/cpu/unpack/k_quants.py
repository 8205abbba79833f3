"""The K-quants. Their small scales are decoded four at a time, one to each byte of a word."""

from collections.abc import Iterator

import numpy as np

from quantkit.kernels.cpu.compiler.values import Value
from quantkit.kernels.cpu.unpack.blocks import Block
from quantkit.kernels.cpu.unpack.groups import Group, as_float, bit_field, byte_fields, stepped


def _two_bit_codes(block: Block, group: int) -> list[Value]:
    """Of a group of 16: each half of the block has 32 bytes, read four times at rising shifts."""
    words = block.words("qs", group // 8 * 8 + group % 2 * 4, 4)
    return [byte_fields(word, group // 2 % 4 * 2, 2) for word in words]


def _four_bit_codes(block: Block, group: int) -> list[Value]:
    return [byte_fields(word, group % 2 * 4, 4) for word in block.words("qs", group // 2 * 8, 8)]


def _topped(codes: list[Value], highs: list[Value], shift: int, bits: int, to: int) -> list[Value]:
    return [code | byte_fields(high, shift, bits, to) for code, high in zip(codes, highs, strict=True)]


def _factors(block: Block) -> Iterator[tuple[Value, Value, Value]]:
    """Groups 0-3 have six bits of a byte each. Groups 4-7 have a nibble, topped by the two spare bits."""
    d, minus_dmin = block.half("d"), -block.half("dmin")
    scales, minimums, lows = block.words("scales", 0, 3)
    early = byte_fields(scales, 0, 6), byte_fields(minimums, 0, 6)
    late = _topped([byte_fields(lows, 0, 4), byte_fields(lows, 4, 4)], [scales, minimums], 6, 2, to=4)
    for scale_word, minimum_word in (early, late):
        for shift in (0, 8, 16, 24):
            yield d, bit_field(scale_word, shift, 8), minus_dmin * as_float(bit_field(minimum_word, shift, 8))


def unpack_q2_k(block: Block) -> Iterator[Group]:
    d, minus_dmin = block.half("d"), -block.half("dmin")
    for group in range(16):
        word = block.unit("scales", group // 4)
        step, minimum = (bit_field(word, group % 4 * 8 + shift, 4) for shift in (0, 4))
        yield stepped(_two_bit_codes(block, group), d, step, minus_dmin * as_float(minimum))


def unpack_q3_k(block: Block) -> Iterator[Group]:
    d, (*lows, high) = block.half("d"), block.words("scales", 0, 3)
    for quarter in range(4):
        scales = byte_fields(lows[quarter % 2], quarter // 2 * 4, 4) | byte_fields(high, 2 * quarter, 2, to=4)
        for group in range(4 * quarter, 4 * quarter + 4):
            codes = _topped(
                _two_bit_codes(block, group), block.words("hmask", group % 2 * 4, 4), group // 2, 1, 2
            )
            yield stepped(codes, d, bit_field(scales, group % 4 * 8, 8) - 32)


def unpack_q4_k(block: Block) -> Iterator[Group]:
    for group, factors in enumerate(_factors(block)):
        yield stepped(_four_bit_codes(block, group), *factors)


def unpack_q5_k(block: Block) -> Iterator[Group]:
    for group, factors in enumerate(_factors(block)):
        yield stepped(_topped(_four_bit_codes(block, group), block.words("qh", 0, 8), group, 1, 4), *factors)


def unpack_q6_k(block: Block) -> Iterator[Group]:
    d = block.half("d")
    for group in range(16):
        half, within = divmod(group, 8)
        lows = [byte_fields(w, within // 4 * 4, 4) for w in block.words("ql", 16 * half + within % 4 * 4, 4)]
        codes = _topped(lows, block.words("qh", 8 * half + within % 2 * 4, 4), within // 2 * 2, 2, to=4)
        step = block.unit("scales", group // 4).view(np.int32) << 24 - group % 4 * 8 >> 24
        yield stepped(codes, d, step)
