"""Encoders for the types with one scale, or one scale and one offset, to a block."""

from collections.abc import Sequence

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, loop
from quantkit.kernels.cpu.compiler.values import Value, minimum, select
from quantkit.kernels.cpu.encode.feedback import FedBlocks, fitted_pairs, fitted_scales
from quantkit.kernels.cpu.encode.groups import Group, makeup_gain, stress_large_values
from quantkit.kernels.cpu.encode.lanes import (
    LARGEST_HALF,
    LEAST_IMPORTANCE,
    Blocks,
    Column,
    Encoder,
    as_half,
    magnitude,
    splat,
)
from quantkit.kernels.cpu.encode.levels import IQ4, Even, Levels, Signs
from quantkit.kernels.cpu.encode.search import Best, each, fit_scale, fit_scale_and_offset, spaced

# -128 stays unused: integer dot products negate codes.
BYTES = Even(-127, 127)
IQ4_REACHES = (-127, -138, -118, -110, -102, -94, 97, 105, 113, 123)
_ALMOST_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))  # 0.5 would carry 0.49999997 up to 1


def _scaled(blocks: Blocks, levels: Levels, reaches: Sequence[float], polish: int) -> Column:
    """Choose and write `d`, and give the codes."""
    if isinstance(blocks, FedBlocks):
        return _scaled_with_feedback(blocks, levels, reaches)[1]
    group = Group.of(blocks, levels)
    fit = fit_scale(group, reaches, polish)
    blocks.write_half("d", fit.scale * makeup_gain(blocks, fit.error))
    return group.codes(blocks, as_half(fit.scale))


def _scaled_with_feedback(
    blocks: FedBlocks, levels: Levels, reaches: Sequence[float]
) -> tuple[Value, Column]:
    tries = ((as_half(scale),) for scale in fitted_scales(Group.of(blocks, levels), reaches))
    (scale,) = blocks.settle_whole(levels, tries)
    blocks.write_half("d", scale)
    return scale, Group.of(blocks, levels).codes(blocks, scale)


def _scaled_and_shifted(blocks: Blocks, top: int) -> Column:
    """Choose and write `d` and `m`, and give the codes."""
    stress_large_values(blocks)
    group = Group.of(blocks, Even(0, top))
    margins = spaced(-0.9, 0.6, 5) if blocks.weighted else [0.0, -0.35]
    reaches = [(low, top - high) for low in margins for high in margins]
    if isinstance(blocks, FedBlocks):
        pairs = fitted_pairs(group, reaches, positive_offsets=True)
        scale, offset = blocks.settle_whole(group.levels, ((as_half(d), as_half(m)) for d, m, _ in pairs))
        gain = splat(1)
    else:
        fitted = fit_scale_and_offset(group, reaches, 2 * blocks.weighted, positive_offsets=True)
        assert fitted.offset is not None
        scale, offset, gain = fitted.scale, fitted.offset, makeup_gain(blocks, fitted.error)
    blocks.write_half("d", scale * gain)
    blocks.write_half("m", offset * gain)
    return Group.of(blocks, group.levels).codes(blocks, as_half(scale), as_half(offset))


def _both_ends(levels: Even, weighted: bool) -> list[float]:
    """A negative scale puts the peak on the longer side of the levels, which is usually the better one."""
    low, high = levels.lowest, levels.highest
    if not weighted:
        return [low, low - 0.4, low + 0.4, low + 0.8]
    return spaced(low - 1.4, low * 0.8 + 0.2, 14) + spaced(high * 0.9 - 0.2, high + 1, 6)


def _plain_codes(blocks: Blocks, exact_scale: Value, levels: Even) -> Column:
    """Round as ggml's reference encoders of Q8_0 and Q4_0 do, bit for bit."""
    inverse = 1 / exact_scale
    inverse = select(magnitude(inverse) < np.inf, inverse, 0.0)  # such a scale stores as zero anyway
    codes = blocks.column(blocks.size, np.int32)
    for index in loop(0, blocks.size):
        steps = blocks.values[index] * inverse
        if levels.zero:
            codes[index] = minimum(simd.truncated(steps + (levels.zero + 0.5)), levels.zero + levels.highest)
        else:
            codes[index] = simd.truncated(steps + select(steps < 0, splat(-_ALMOST_HALF), _ALMOST_HALF))
    return codes


def _improve(blocks: Blocks, zero: int, plain: Value, codes: Column, scale: Value, tried: Column) -> Value:
    """Switch `codes` to `scale` and `tried` in the blocks whose error that lowers."""
    gain = Variable(splat(0))
    for index in loop(0, blocks.size):
        x, weight = blocks.values[index], blocks.importance[index]
        old = x - plain * (codes[index] - zero).astype(np.float32)
        new = x - scale * (tried[index] - zero).astype(np.float32)
        # The margin is more than these sums can be off by.
        gain.set(
            gain.get() + select(weight > LEAST_IMPORTANCE, weight, 0.0) * (old * old - new * new * 1.0001)
        )
    better = gain.get() > 0
    for index in loop(0, blocks.size):
        codes[index] = select(better, tried[index], codes[index])
    return select(better, scale, plain)


def _eight_bits(blocks: Blocks) -> tuple[Value, Column]:
    reaches = spaced(127.4, 122.5, 8)
    if isinstance(blocks, FedBlocks):
        return _scaled_with_feedback(blocks, BYTES, reaches)
    exact = blocks.peak / 127
    scale, codes = as_half(exact), _plain_codes(blocks, exact, BYTES)
    if blocks.weighted:
        # The levels are so fine that float16's rounding of a scale counts, so the stored ones are tried.
        group, best = Group.of(blocks, BYTES), Best(scale)
        for (fraction,) in each([(1 / reach,) for reach in reaches]):
            tried = as_half(blocks.peak * fraction)
            best.offer(group.error(tried), tried)
        (chosen,) = best.get()
        scale = _improve(blocks, 0, scale, codes, chosen, group.codes(blocks, chosen))
    blocks.write_half("d", scale)
    return scale, codes


def sum_of(codes: Column, count: int) -> Value:
    total = Variable(splat(0, np.int32))
    for index in loop(0, count):
        total.set(total.get() + codes[index])
    return total.get()


def encode_q8_0(blocks: Blocks) -> None:
    blocks.write_bits("qs", _eight_bits(blocks)[1], 8)


def encode_q8_1(blocks: Blocks) -> None:
    scale, codes = _eight_bits(blocks)
    blocks.write_bits("qs", codes, 8)
    blocks.write_half("s", scale * sum_of(codes, blocks.size).astype(np.float32))


def encode_q4_0(blocks: Blocks) -> None:
    levels = Even(-8, 7, zero=8)
    if isinstance(blocks, FedBlocks):
        blocks.write_bits("qs", _scaled(blocks, levels, _both_ends(levels, True), 1), 4, run=16)
        return
    group = Group.of(blocks, levels)
    exact = group.signed_peak() / -8
    scale, codes = as_half(exact), _plain_codes(blocks, exact, levels)
    if blocks.weighted:
        fit = fit_scale(group, _both_ends(levels, True), 1)
        tried, stored = (
            group.codes(blocks, as_half(fit.scale)),
            as_half(fit.scale * makeup_gain(blocks, fit.error)),
        )
        scale = _improve(blocks, levels.zero, scale, codes, stored, tried)
    blocks.write_half("d", scale)
    blocks.write_bits("qs", codes, 4, run=16)


def encode_q4_1(blocks: Blocks) -> None:
    blocks.write_bits("qs", _scaled_and_shifted(blocks, 15), 4, run=16)


def _write_five_bits(blocks: Blocks, codes: Column) -> None:
    blocks.write_bits("qs", codes, 4, run=16)
    blocks.write_bits("qh", codes, 1, shift=4)


def encode_q5_0(blocks: Blocks) -> None:
    stress_large_values(blocks)
    levels = Even(-16, 15, zero=16)
    _write_five_bits(blocks, _scaled(blocks, levels, _both_ends(levels, blocks.weighted), blocks.weighted))


def encode_q5_1(blocks: Blocks) -> None:
    _write_five_bits(blocks, _scaled_and_shifted(blocks, 31))


def encode_iq4_nl(blocks: Blocks) -> None:
    stress_large_values(blocks)
    blocks.write_bits("qs", _scaled(blocks, IQ4(), IQ4_REACHES, 1), 4, run=16)


def encode_q1_0(blocks: Blocks) -> None:
    if isinstance(blocks, FedBlocks):
        blocks.write_bits("qs", _scaled(blocks, Signs(), [1], 0), 1)
        return
    group = Group.of(blocks, Signs())
    _, scale = group.refit(blocks.peak)  # the signs do not depend on the scale, so one fit is exact
    blocks.write_half("d", scale)
    blocks.write_bits("qs", group.codes(blocks, splat(1)), 1)


def encode_q2_0(blocks: Blocks) -> None:
    blocks.write_bits("qs", _scaled(blocks, Even(-1, 2, zero=1), [-1, 2, 2.7, -2.2], 1), 2)


def _ternary(blocks: Blocks) -> Column:
    """A reach of 1 keeps weights that are ternary already, and 2.4 is about right for bell-shaped ones."""
    return _scaled(blocks, Even(-1, 1, zero=1), [1, 2.4], 1)


def encode_tq2_0(blocks: Blocks) -> None:
    blocks.write_bits("qs", _ternary(blocks), 2, run=32)


def _base_three_word(codes: Column, stride: int, digits: int) -> Value:
    """Each byte is the least fraction of 256 that starts with its digits, which are `stride` apart."""
    word = splat(0, np.int32)
    for byte in range(4):
        number = splat(0, np.int32)
        for digit in range(digits):
            number += codes[byte + digit * stride] * 3 ** (4 - digit)
        word |= (number * 256 + 242) // 243 << 8 * byte
    return word


def encode_tq1_0(blocks: Blocks) -> None:
    codes = _ternary(blocks)
    for first_word, run in ((0, 32), (8, 16)):
        for word in loop(0, run // 4, 4):
            start = codes + first_word * 20 + word * 4
            blocks.write("qs", [_base_three_word(start + 4 * n, run, 5) for n in range(4)], word + first_word)
    blocks.write("qh", [_base_three_word(codes + 240, 4, 4)])


_BEYOND_HALF = 65520.0  # the least number that rounds to infinity

ENCODERS = {
    "Q1_0": Encoder(encode_q1_0, LARGEST_HALF),
    "Q2_0": Encoder(encode_q2_0, 2 * LARGEST_HALF),
    "Q4_0": Encoder(encode_q4_0, 8 * _BEYOND_HALF),
    "Q4_1": Encoder(encode_q4_1, LARGEST_HALF),
    "Q5_0": Encoder(encode_q5_0, 16 * LARGEST_HALF),
    "Q5_1": Encoder(encode_q5_1, LARGEST_HALF),
    "Q8_0": Encoder(encode_q8_0, 127 * _BEYOND_HALF),
    "Q8_1": Encoder(encode_q8_1, 127 * LARGEST_HALF),
    "TQ1_0": Encoder(encode_tq1_0, LARGEST_HALF),
    "TQ2_0": Encoder(encode_tq2_0, LARGEST_HALF),
    "IQ4_NL": Encoder(encode_iq4_nl, 127 * LARGEST_HALF),
}
