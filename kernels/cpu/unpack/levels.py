"""The 4-bit types whose codes pick one of 16 levels, which a byte shuffle looks up in a register."""

from collections.abc import Iterator

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.values import Value, constant, select
from quantkit.kernels.cpu.unpack.blocks import Block
from quantkit.kernels.cpu.unpack.groups import Group, as_float, bit_field, nibbles, stepped
from quantkit.reference.codebooks import FP4_LEVELS, IQ4_LEVELS

IQ4_ZERO = 128
FP4_ZERO = 16

_IQ4_CODES = [int(level) + IQ4_ZERO for level in IQ4_LEVELS]
_FP4_CODES = [int(level) + FP4_ZERO for level in FP4_LEVELS]


def _codes(levels: list[int], words: list[Value]) -> list[Value]:
    return [simd.look_up(levels, indices) for indices in nibbles(words)]


def unpack_iq4_nl(block: Block) -> Iterator[Group]:
    yield Group(_codes(_IQ4_CODES, block.words("qs", 0, 4)), block.half("d"))


def unpack_iq4_xs(block: Block) -> Iterator[Group]:
    d, low, high = block.half("d"), block.unit("scales_l"), block.unit("scales_h").astype(np.uint32)
    for group in range(8):
        step = bit_field(low, 4 * group, 4) | bit_field(high, 2 * group, 2) << 4
        yield stepped(_codes(_IQ4_CODES, block.words("qs", 4 * group, 4)), d, step - 32)


def unpack_mxfp4(block: Block) -> Iterator[Group]:
    exponent = block.unit("e").astype(np.uint32)
    subnormal = constant(1 << 21, np.uint32) << (exponent & 1)
    scale = select(exponent < 2, subnormal, exponent - 1 << 23).view(np.float32)  # 2 ** (e - 128)
    yield Group(_codes(_FP4_CODES, block.words("qs", 0, 4)), scale)


def unpack_nvfp4(block: Block) -> Iterator[Group]:
    for group in range(4):
        byte = bit_field(block.unit("d"), 8 * group, 8)
        e4m3 = byte & 0x7F
        normal = ((e4m3 << 20) + (119 << 23)).view(
            np.float32
        )  # rebiased, and halved as the levels are doubled
        scale = select(byte.equals(0x7F), 0.0, select(e4m3 < 8, as_float(e4m3) * 2.0**-10, normal))
        yield Group(_codes(_FP4_CODES, block.words("qs", 2 * group, 2)), scale)
