"""Types with evenly spaced levels and one scale for the whole block."""

from collections.abc import Iterator

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.values import Value, constant, select
from quantkit.kernels.cpu.unpack.blocks import Block
from quantkit.kernels.cpu.unpack.groups import EACH_BYTE, Group, byte_fields, four_bits, nibbles, spread


def _groups(words: list[Value], scale: Value) -> Iterator[Group]:
    return (Group(words[first : first + 8], scale) for first in range(0, len(words), 8))


def _five_bit_codes(block: Block) -> list[Value]:
    high = block.unit("qh")
    lows = [word.view(np.uint8) for word in nibbles(block.words("qs", 0, 4))]
    return [select(four_bits(high, index), low + 16, low).view(np.uint32) for index, low in enumerate(lows)]


def _made_unsigned(words: list[Value]) -> list[Value]:
    return [word ^ 128 * EACH_BYTE for word in words]


def _base_three_digits(words: list[Value], count: int) -> Iterator[Value]:
    """Each byte is a fraction of 256. Which third it lies in is its first digit; tripling it drops that."""
    fractions = [word.view(np.uint8) for word in words]
    for _ in range(count):
        for fraction in fractions:
            yield select(fraction > 170, 2, select(fraction > 85, constant(1, np.uint8), 0)).view(np.uint32)
        fractions = [
            simd.in_turn(fraction + fraction) + fraction  # or LLVM would multiply bytes, which is slow
            for fraction in fractions
        ]


def unpack_q1_0(block: Block) -> Iterator[Group]:
    scale, two = block.half("d"), constant(2, np.uint8)
    for word in block.words("qs", 0, 4):
        yield Group([select(four_bits(word, index), two, 0).view(np.uint32) for index in range(8)], scale)


def unpack_q2_0(block: Block) -> Iterator[Group]:
    codes = [spread(word, shift, 2) for word in block.words("qs", 0, 4) for shift in (0, 8, 16, 24)]
    return _groups(codes, block.half("d"))


def unpack_q4_0(block: Block) -> Iterator[Group]:
    yield Group(nibbles(block.words("qs", 0, 4)), block.half("d"))


def unpack_q4_1(block: Block) -> Iterator[Group]:
    yield Group(nibbles(block.words("qs", 0, 4)), block.half("d"), block.half("m"))


def unpack_q5_0(block: Block) -> Iterator[Group]:
    yield Group(_five_bit_codes(block), block.half("d"))


def unpack_q5_1(block: Block) -> Iterator[Group]:
    yield Group(_five_bit_codes(block), block.half("d"), block.half("m"))


def unpack_q8(block: Block) -> Iterator[Group]:
    yield Group(_made_unsigned(block.words("qs", 0, 8)), block.half("d"))


def unpack_q8_k(block: Block) -> Iterator[Group]:
    scale = block.unit("d").view(np.float32)
    for group in range(8):
        yield Group(_made_unsigned(block.words("qs", 8 * group, 8)), scale)


def unpack_tq1_0(block: Block) -> Iterator[Group]:
    scale = block.half("d")
    runs = [(block.words("qs", 0, 8), 5), (block.words("qs", 8, 4), 5), (block.words("qh", 0, 1), 4)]
    digits = (digit for words, count in runs for digit in _base_three_digits(words, count))
    for _ in range(8):
        yield Group([next(digits) for _ in range(8)], scale)


def unpack_tq2_0(block: Block) -> Iterator[Group]:
    scale = block.half("d")
    for first in (0, 8):
        words = block.words("qs", first, 8)
        for shift in (0, 2, 4, 6):
            yield Group([byte_fields(word, shift, 2) for word in words], scale)
