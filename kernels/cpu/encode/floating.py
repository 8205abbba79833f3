"""Encoders for the types whose scales are floats of another width than 16 bits."""

from collections.abc import Iterable, Iterator

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import loop
from quantkit.kernels.cpu.compiler.values import Index, Value, maximum, select
from quantkit.kernels.cpu.encode.feedback import FedBlocks
from quantkit.kernels.cpu.encode.groups import Group
from quantkit.kernels.cpu.encode.lanes import Blocks, Encoder, magnitude, packed, splat
from quantkit.kernels.cpu.encode.levels import FP4, Levels, clipped
from quantkit.kernels.cpu.encode.search import Best, each, fit_scale, spaced
from quantkit.kernels.cpu.encode.single import BYTES, sum_of

_LARGEST_E4M3 = 0x7E


def _power_of_two(biased_exponent: Value) -> Value:
    return (biased_exponent << 23).view(np.float32)


def _normalize(blocks: Blocks) -> Value:
    """Bring the peak to between 2 and 4, since these types span float32 and squares would overflow.

    Gives the biased exponent that the peak had.
    """
    exponent = maximum(blocks.peak.view(np.int32) >> 23, 3)
    for index in loop(0, blocks.size):
        blocks.values[index] *= _power_of_two(255 - exponent)
    blocks.unit = _power_of_two(exponent - 1)
    return exponent


def _best_scale(blocks: Blocks, levels: Levels, size: int, index: Index, scales: Iterable[Value]) -> Value:
    if isinstance(blocks, FedBlocks):
        return blocks.settle(levels, index * size, size, ((scale,) for scale in scales))[0]
    group, best = Group.of(blocks, levels, size, index), Best(splat(0))
    for scale in scales:
        best.offer(group.error(scale), scale)
    return best.get()[0]


def encode_q8_k(blocks: Blocks) -> None:
    _normalize(blocks)
    scale = fit_scale(Group.of(blocks, BYTES), spaced(127, 125, 4) if blocks.weighted else [127], 0).scale
    if isinstance(blocks, FedBlocks):
        (scale,) = blocks.settle_whole(BYTES, [(scale,)])
    codes = Group.of(blocks, BYTES).codes(blocks, scale)
    blocks.write("d", [scale * blocks.unit])
    blocks.write_bits("qs", codes, 8)
    for word in loop(0, blocks.size // 32):
        first, second = (sum_of(codes + word * 32 + half, 16) for half in (0, 16))
        blocks.write("bsums", [first & 0xFFFF | second << 16], word)


def encode_mxfp4(blocks: Blocks) -> None:
    exponent = _normalize(blocks)
    tries = each([(0.25,), (0.5,), (0.125,)])  # the peak lands on 8 to 16, 4 to 8, or 16 to 32
    scale = _best_scale(blocks, FP4(), blocks.size, 0, (splat(1) * scale for (scale,) in tries))
    blocks.restore_order()
    blocks.write("e", [exponent + (scale.view(np.int32) >> 23) - 127])
    blocks.write_bits("qs", Group.of(blocks, FP4()).codes(blocks, scale), 4, run=16)


def _half_of_e4m3(byte: Value) -> Value:
    return select(byte < 8, byte.astype(np.float32) * 2.0**-10, (byte + (119 << 3) << 20).view(np.float32))


def _nearest_e4m3(half: Value) -> Value:
    normal = (half.view(np.int32) + (1 << 19) >> 20) - (119 << 3)
    return select(half < 2.0**-7, simd.nearest_integers(half * 2.0**10), normal)


def _e4m3_near(peak: Value) -> Iterator[Value]:
    """Eight bytes span a factor of two. Far up, the peak lands on 8, where the levels are closer."""
    nominal = _nearest_e4m3(peak / 12)
    for step in loop(-2, 7):
        yield _half_of_e4m3(clipped(nominal + step.astype(np.int32), 0, _LARGEST_E4M3))


def encode_nvfp4(blocks: Blocks) -> None:
    stored, codes = blocks.column(4, np.int32), blocks.column(blocks.size, np.int32)
    for index in loop(0, 4):
        tries = _e4m3_near(magnitude(Group.of(blocks, FP4(), 16, index).signed_peak()))
        stored[blocks.place(index * 16) // 16] = _nearest_e4m3(_best_scale(blocks, FP4(), 16, index, tries))
    blocks.restore_order()
    for index in loop(0, 4):
        Group.of(blocks, FP4(), 16, index).round(codes + index * 16, _half_of_e4m3(stored[index]))
    blocks.write("d", packed(stored, 4, 8))
    blocks.write_bits("qs", codes, 4, run=8)


ENCODERS = {
    "Q8_K": Encoder(encode_q8_k, 3.3e38),
    "MXFP4": Encoder(encode_mxfp4, 12 * 2.0**124),
    "NVFP4": Encoder(encode_nvfp4, 12 * 224, 16),
}
