"""Encoders for the K-quants and IQ4_XS, where a group's scale is a small integer times the block's `d`.

Each group is first fitted as if its scale were free. The same search, run on those scales, then gives `d`.
Last, each group tries the integers next to its fit, by the error that they really give. With error feedback,
a group's values are known only at its turn, so `d` comes from a quick fit and the search follows it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, loop
from quantkit.kernels.cpu.compiler.values import Value, select
from quantkit.kernels.cpu.encode.feedback import FedBlocks, Try, fitted_pairs, fitted_scales, integers_of
from quantkit.kernels.cpu.encode.groups import Group, Weighted, makeup_gain, stress_large_values
from quantkit.kernels.cpu.encode.lanes import (
    LARGEST_HALF,
    Blocks,
    Column,
    Encoder,
    as_half,
    packed,
    ratio,
    splat,
)
from quantkit.kernels.cpu.encode.levels import IQ4, Even, Levels
from quantkit.kernels.cpu.encode.search import Best, each, fit_scale, fit_scale_and_offset, spaced
from quantkit.kernels.cpu.encode.single import IQ4_REACHES


@dataclass(frozen=True)
class Scales:
    """Group g decodes as d * scales[g] * level - dmin * minimums[g]. The columns hold int32."""

    levels: Levels
    size: int
    gain: Value
    d: Value
    scales: Column
    dmin: Value | None = None
    minimums: Column | None = None

    def round(self, blocks: Blocks) -> Column:
        """Write `d` and `dmin`, and give the codes."""
        blocks.write_half("d", self.d * self.gain)
        if self.dmin is not None:
            blocks.write_half("dmin", self.dmin * self.gain)
        codes = blocks.column(blocks.size, np.int32)
        for index in loop(0, blocks.size // self.size):
            offset = None
            if self.dmin is not None and self.minimums is not None:
                offset = -self.dmin * self.minimums[index].astype(np.float32)
            group = Group.of(blocks, self.levels, self.size, index)
            group.round(codes + index * self.size, self.d * self.scales[index].astype(np.float32), offset)
        return codes


def _common_unit(wanted: Column, stiffness: Column, count: int, integers: Even) -> Value:
    """The float16 whose multiples come nearest to what the groups want, each by what a miss would cost it."""
    end = integers.lowest or integers.highest
    exact = fit_scale(Group(wanted, stiffness, count, integers), spaced(end * 1.005, end * 0.8, 20), 0).scale
    return _half_unit(exact)


def _half_unit(exact: Value) -> Value:
    """Subnormal ones are so coarse that they round away from zero, lest the largest group be clipped."""
    return as_half(exact + select(exact < 0, splat(-(2.0**-25)), select(exact > 0, splat(2.0**-25), 0.0)))


def choose_signed(blocks: Blocks, levels: Levels, size: int, limit: int, reaches: Sequence[float]) -> Scales:
    """Integers from -limit to limit - 1."""
    count, integers = blocks.size // size, Even(-limit, limit - 1)
    if isinstance(blocks, FedBlocks):
        return _feed_signed(blocks, levels, size, integers, reaches)
    free, stiffness, scales = blocks.column(count), blocks.column(count), blocks.column(count, np.int32)
    for index in loop(0, count):
        group = Group.of(blocks, levels, size, index)
        free[index] = fit_scale(group, reaches, 0).scale
        stiffness[index] = group.moments(free[index])[0]
    d, error = _common_unit(free, stiffness, count, integers), Variable(splat(0))
    for index in loop(0, count):
        group, units, best = Group.of(blocks, levels, size, index), ratio(free[index], d), Best(splat(0))
        for (step,) in each([(-0.5,), (0.5,)]):
            integer = integers.nearest(units + step)
            best.offer(group.error(d * integer), integer)
        scales[index] = simd.nearest_integers(*best.get())
        error.set(error.get() + best.error())
    return Scales(levels, size, makeup_gain(blocks, error.get()), d, scales)


def choose_with_minimums(blocks: Blocks, top: int, size: int, limit: int, margins: Sequence[float]) -> Scales:
    """Integers from 0 to `limit`. The least and the greatest value each try every margin from their end."""
    count, levels, integers = blocks.size // size, Even(0, top), Even(0, limit)
    reaches = [(low, top - high) for low in margins for high in margins]
    if isinstance(blocks, FedBlocks):
        return _feed_with_minimums(blocks, levels, size, integers, reaches)
    free_scales, free_minimums, totals, means = (blocks.column(count) for _ in range(4))
    for index in loop(0, count):
        group = Group.of(blocks, levels, size, index)
        totals[index], means[index] = group.total_and_mean()
        _, scale, offset = fit_scale_and_offset(group, reaches, 1, positive_offsets=False)
        assert offset is not None
        free_scales[index], free_minimums[index] = scale, -offset
    d, dmin = (_common_unit(free, totals, count, integers) for free in (free_scales, free_minimums))
    per_d, per_dmin, error = ratio(1, d), ratio(1, dmin), Variable(splat(0))
    scales, minimums = blocks.column(count, np.int32), blocks.column(count, np.int32)
    for index in loop(0, count):
        group, best = Group.of(blocks, levels, size, index), Best(splat(0), splat(0))
        mean_level = ratio(means[index] + free_minimums[index], free_scales[index])
        for scale_step, minimum_step in each([(a, b) for a in (-1, 0, 1) for b in (-0.5, 0.5)]):
            scale = integers.nearest(free_scales[index] * per_d + scale_step)
            # The minimum follows the scale, so that the group's mean stays where it was.
            wanted = free_minimums[index] + (d * scale - free_scales[index]) * mean_level
            least = integers.nearest(wanted * per_dmin + minimum_step)
            best.offer(group.error(d * scale, -dmin * least), scale, least)
        scales[index], minimums[index] = map(simd.nearest_integers, best.get())
        error.set(error.get() + best.error())
    return Scales(levels, size, makeup_gain(blocks, error.get()), d, scales, dmin, minimums)


def _unit_reaching(wanted: Column, count: int, end: int) -> Value:
    """The float16 that puts the largest of the wanted multiples at the integer `end`."""
    return _half_unit(Weighted(wanted, wanted, count).signed_peak() / end)


def _feed_signed(
    blocks: FedBlocks, levels: Levels, size: int, integers: Even, reaches: Sequence[float]
) -> Scales:
    count = blocks.size // size
    free, scales = blocks.column(count), blocks.column(count, np.int32)
    for index in loop(0, count):
        free[index] = fit_scale(Group.of(blocks, levels, size, index), reaches[:1], 0).scale
    d = _unit_reaching(free, count, integers.lowest)
    for index in loop(0, count):
        fits = fitted_scales(Group.of(blocks, levels, size, index), reaches)
        tries = ((d * integers.nearest(ratio(scale, d)),) for scale in fits)
        (scale,) = blocks.settle(levels, index * size, size, tries)
        scales[blocks.place(index * size) // size] = integers_of(scale, d)
    blocks.restore_order()
    return Scales(levels, size, splat(1), d, scales)


def _feed_with_minimums(
    blocks: FedBlocks, levels: Even, size: int, integers: Even, reaches: Sequence[tuple[float, float]]
) -> Scales:
    count = blocks.size // size
    free_scales, free_minimums = blocks.column(count), blocks.column(count)
    for index in loop(0, count):
        group = Group.of(blocks, levels, size, index)
        for scale, offset, _ in fitted_pairs(group, [(0, levels.highest)], positive_offsets=False):
            free_scales[index], free_minimums[index] = scale, -offset
    d, dmin = (_unit_reaching(free, count, integers.highest) for free in (free_scales, free_minimums))

    def tries(group: Group) -> Iterator[Try]:
        for free, offset, mean in fitted_pairs(group, reaches, positive_offsets=False):
            scale = d * integers.nearest(ratio(free, d))
            wanted = (scale - free) * ratio(mean - offset, free) - offset  # keeps the mean where it was
            yield scale, -dmin * integers.nearest(ratio(wanted, dmin))

    scales, minimums = blocks.column(count, np.int32), blocks.column(count, np.int32)
    for index in loop(0, count):
        scale, offset = blocks.settle(
            levels, index * size, size, tries(Group.of(blocks, levels, size, index))
        )
        own = blocks.place(index * size) // size
        scales[own], minimums[own] = integers_of(scale, d), integers_of(-offset, dmin)
    blocks.restore_order()
    return Scales(levels, size, splat(1), d, scales, dmin, minimums)


def _biased(blocks: Blocks, scales: Column, count: int) -> Column:
    stored = blocks.column(count, np.int32)
    for index in loop(0, count):
        stored[index] = scales[index] + 32
    return stored


def encode_q2_k(blocks: Blocks) -> None:
    stress_large_values(blocks)
    chosen = choose_with_minimums(blocks, 3, 16, 15, spaced(-0.7, 0.1, 3))
    assert chosen.minimums
    (low, high) = packed(chosen.scales, 16, 8), packed(chosen.minimums, 16, 8)
    blocks.write("scales", [scales | minimums << 4 for scales, minimums in zip(low, high, strict=True)])
    blocks.write_bits("qs", chosen.round(blocks), 2, run=32)


def encode_q3_k(blocks: Blocks) -> None:
    stress_large_values(blocks)
    reaches = [-4, *spaced(-6, -2.4, 13), *spaced(2, 4.4, 8)] if blocks.weighted else [-4, -4.5, -3.4, 3.1]
    chosen = choose_signed(blocks, Even(-4, 3, zero=4), 16, 32, reaches)
    stored, codes = _biased(blocks, chosen.scales, 16), chosen.round(blocks)
    blocks.write("scales", packed(stored, 8, 4, run=8) + packed(stored, 4, 2, run=4, shift=4))
    blocks.write_bits("qs", codes, 2, run=32)
    blocks.write_bits("hmask", codes, 1, run=32, shift=2)


def _with_six_bit_minimums(blocks: Blocks, top: int) -> Column:
    """Groups 0-3 have six bits of a byte each. Groups 4-7 have a nibble, topped by the two spare bits."""
    stress_large_values(blocks)
    chosen = choose_with_minimums(blocks, top, 32, 63, spaced(-0.7, 0.5, 4))
    assert chosen.minimums
    (scales, late_scales), (minimums, late_minimums) = (
        packed(chosen.scales, 8, 8),
        packed(chosen.minimums, 8, 8),
    )
    words = [
        scales | (late_scales & 0x30303030) << 2,
        minimums | (late_minimums & 0x30303030) << 2,
        late_scales & 0x0F0F0F0F | (late_minimums & 0x0F0F0F0F) << 4,
    ]
    blocks.write("scales", words)
    codes = chosen.round(blocks)
    blocks.write_bits("qs", codes, 4, run=32)
    return codes


def encode_q4_k(blocks: Blocks) -> None:
    _with_six_bit_minimums(blocks, 15)


def encode_q5_k(blocks: Blocks) -> None:
    blocks.write_bits("qh", _with_six_bit_minimums(blocks, 31), 1, run=32, shift=4)


def encode_q6_k(blocks: Blocks) -> None:
    chosen = choose_signed(blocks, Even(-32, 31, zero=32), 16, 128, spaced(-32.7, -26.4, 10))
    codes = chosen.round(blocks)
    blocks.write_bits("scales", chosen.scales, 8)
    blocks.write_bits("ql", codes, 4, run=64)
    blocks.write_bits("qh", codes, 2, run=32, shift=4)


def encode_iq4_xs(blocks: Blocks) -> None:
    stress_large_values(blocks)
    chosen = choose_signed(blocks, IQ4(), 32, 32, IQ4_REACHES)
    stored = _biased(blocks, chosen.scales, 8)
    blocks.write_bits("scales_l", stored, 4)
    blocks.write_bits("scales_h", stored, 2, shift=4)
    blocks.write_bits("qs", chosen.round(blocks), 4, run=16)


ENCODERS = {
    "Q2_K": Encoder(encode_q2_k, 15 * LARGEST_HALF, 16),
    "Q3_K": Encoder(encode_q3_k, 4 * 32 * LARGEST_HALF, 16),
    "Q4_K": Encoder(encode_q4_k, 63 * LARGEST_HALF, 32),
    "Q5_K": Encoder(encode_q5_k, 63 * LARGEST_HALF, 32),
    "Q6_K": Encoder(encode_q6_k, 32 * 128 * LARGEST_HALF, 16),
    "IQ4_XS": Encoder(encode_iq4_xs, 127 * 32 * LARGEST_HALF, 32),
}
