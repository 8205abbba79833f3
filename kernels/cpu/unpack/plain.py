"""The types that store one number per value."""

from collections.abc import Iterator

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.memory import GROUP
from quantkit.kernels.cpu.compiler.values import Value, target
from quantkit.kernels.cpu.unpack.blocks import Block
from quantkit.kernels.cpu.unpack.groups import Group
from quantkit.reference.types import GGMLType


def _from_e4m3(bits: Value) -> Value:
    """As the low end of a float16's exponent, it means 1/256 as much. Only NaN carries into the top bit."""
    half = (bits.view(np.int8).astype(np.int16) << 7).view(np.uint16) & 0xBFFF
    return simd.from_half(half | half + 0x80 & 0x4000) * 256.0


def to_floats(bits: Value, ggml_type: GGMLType) -> Value:
    if ggml_type.layout == np.float16:
        return simd.from_half(bits)
    if ggml_type.layout == np.uint16:  # BF16
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if ggml_type.layout == np.uint8:
        return _from_e4m3(bits)
    return bits.view(ggml_type.layout).astype(np.float32)


def unpack_plain(block: Block) -> Iterator[Group]:
    yield Group(to_floats(block.unit("values", index), block.ggml_type) for index in range(GROUP))


def unpack_bf16(block: Block) -> Iterator[Group]:
    if target().has_bf16:
        return iter([Group(block.read(4 * pair, 4) for pair in range(GROUP // 2))])
    return unpack_plain(block)
