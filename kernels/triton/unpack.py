"""One function for each type, named after it. It gives a part of a row, as float32 [32, threads].

The multiplications are those of `reference/`, in the same order, so the bits are the same. Where an addition
follows, the product is exact, so fusing the two changes nothing. `part` is [1, threads].
"""

import triton
import triton.language as tl
from quantkit.kernels.triton.codes import (
    bits_as_bytes,
    choose_bytes,
    levels,
    nibbles,
    per_value,
    scaled,
    split,
    word,
)
from quantkit.kernels.triton.fields import (
    fixed,
    flat,
    half,
    half_bits,
    item,
    load,
    load_vectors,
    outer,
    run,
    upto,
)


@triton.jit
def f32(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return run(place, T, 0, part, 128).to(tl.float32, bitcast=True)


@triton.jit
def f16(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return half_bits(split(run(place, T, 0, part, 64), 16, 2))


@triton.jit
def bf16(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return (split(run(place, T, 0, part, 64), 16, 2) << 16).to(tl.float32, bitcast=True)


@triton.jit
def f8_e4m3(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """As the low end of a float16's exponent, it means 1/256 as much. Only NaN carries into the top bit."""
    codes = split(run(place, T, 0, part, 32), 8, 4)
    size = (codes & 127) << 7
    return half_bits((codes & 128) << 8 | size | size + 0x80 & 0x4000) * 256.0


# Evenly spaced levels, with one scale for the block


@triton.jit
def q1_0(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return scaled(half(place, T, T.d), 2 * bits_as_bytes(item(place, T, T.qs, part, 4), 32), 1)


@triton.jit
def q2_0(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    four = split(item(place, T, T.qs, 4 * part + upto(4), 2), 8, 2)
    four |= four << 12
    return scaled(half(place, T, T.d), (four | four << 6) & 0x03030303, 1)


@triton.jit
def q4_0(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return scaled(half(place, T, T.d), nibbles(fixed(place, T, T.qs, 16)), 8)


@triton.jit
def q4_1(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return scaled(half(place, T, T.d), nibbles(fixed(place, T, T.qs, 16)), 0) + half(place, T, T.m)


@triton.jit
def _five_bit_codes(place: tl.tuple, T: tl.constexpr) -> tl.tensor:
    return nibbles(fixed(place, T, T.qs, 16)) | bits_as_bytes(fixed(place, T, T.qh, 4), 32) << 4


@triton.jit
def q5_0(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return scaled(half(place, T, T.d), _five_bit_codes(place, T), 16)


@triton.jit
def q5_1(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return scaled(half(place, T, T.d), _five_bit_codes(place, T), 0) + half(place, T, T.m)


@triton.jit
def q8_0(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return scaled(half(place, T, T.d), fixed(place, T, T.qs, 32) ^ 0x80808080, 128)


q8_1 = q8_0


@triton.jit
def q8_k(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    d = fixed(place, T, T.d, 4).to(tl.float32, bitcast=True)
    return scaled(d, run(place, T, T.qs, part, 32) ^ 0x80808080, 128)


@triton.jit
def _two_bit_codes(place: tl.tuple, part: tl.tensor, T: tl.constexpr, AT: tl.constexpr) -> tl.tensor:
    return run(place, T, AT, part >> 2, 32) >> 2 * (part & 3) & 0x03030303


@triton.jit
def tq2_0(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return scaled(half(place, T, T.d), _two_bit_codes(place, part, T, T.qs), 1)


@triton.jit
def _next_digits(two_bytes: tl.tensor, power: tl.tensor) -> tl.tensor:
    return ((two_bytes & 0x00FF00FF) * power & 0x00FF00FF) * 3 & 0x03000300


@triton.jit
def tq1_0(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    # Runs of 16 values: ten take turns on the first 32 bytes, five share the next 16, and the last is in qh.
    sixteenth = 2 * part + (upto(8) >> 2)
    first = run(place, T, T.qs, tl.where(part < 5, 0, 2), 16)
    second = tl.where(part < 7, run(place, T, T.qs, tl.where(part < 5, 1, 2), 16), fixed(place, T, T.qh, 4))
    packed = flat(tl.where(upto(2)[:, :, None] == 0, outer(first), outer(second)))
    digit = tl.where(sixteenth < 10, part, tl.where(sixteenth < 15, sixteenth - 10, upto(8) & 3))
    power = choose_bytes(word(0x1B090301), word(81), (digit | 0x7770).to(tl.uint32))
    codes = _next_digits(packed, power) >> 8 | _next_digits(packed >> 8, power)
    return scaled(half(place, T, T.d), codes, 1)


# K-quants


@triton.jit
def q2_k(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    both = split(item(place, T, T.scales, part, 2), 8, 2)
    values = scaled(half(place, T, T.d) * (both & 15).to(tl.float32), _two_bit_codes(place, part, T, T.qs), 0)
    return values - per_value(half(place, T, T.dmin) * (both >> 4).to(tl.float32))


@triton.jit
def _bit_of_part(place: tl.tuple, part: tl.tensor, T: tl.constexpr, AT: tl.constexpr) -> tl.tensor:
    return run(place, T, AT, 0 * part, 32) >> part & 0x01010101


@triton.jit
def q3_k(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    low = item(place, T, T.scales, part & 3, 2) >> (part & 4) & 0x0F0F
    high = item(place, T, T.scales, 4 + (part & 1), 2) >> (part & 6) & 0x0303
    scales = split(low | high << 4, 8, 2).to(tl.float32) - 32
    codes = _two_bit_codes(place, part, T, T.qs) | _bit_of_part(place, part, T, T.hmask) << 2
    return scaled(half(place, T, T.d) * scales, codes, 4)


@triton.jit
def _with_six_bit_scales(
    place: tl.tuple, part: tl.tensor, T: tl.constexpr, high_bits: tl.tensor
) -> tl.tensor:
    """Parts 0-3 have six bits of a byte each. Parts 4-7 have a nibble, topped by the two spare bits."""
    shift = 8 * (part & 3)
    scale = fixed(place, T, T.scales, 4) >> shift
    minimum = fixed(place, T, T.scales + 4, 4) >> shift
    both = fixed(place, T, T.scales + 8, 4) >> shift
    scale = tl.where(part < 4, scale & 63, both & 15 | scale >> 2 & 48).to(tl.float32)
    minimum = tl.where(part < 4, minimum & 63, both >> 4 & 15 | minimum >> 2 & 48).to(tl.float32)
    codes = run(place, T, T.qs, part >> 1, 32) >> 4 * (part & 1) & 0x0F0F0F0F | high_bits
    return scaled(half(place, T, T.d) * scale, codes, 0) - half(place, T, T.dmin) * minimum


@triton.jit
def q4_k(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return _with_six_bit_scales(place, part, T, word(0))


@triton.jit
def q5_k(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return _with_six_bit_scales(place, part, T, _bit_of_part(place, part, T, T.qh) << 4)


@triton.jit
def q6_k(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    low = run(place, T, T.ql, part >> 2 << 1 | part & 1, 32) >> 2 * (part & 2) & 0x0F0F0F0F
    scales = split(item(place, T, T.scales, part, 2) ^ 0x8080, 8, 2).to(tl.float32) - 128
    return scaled(half(place, T, T.d) * scales, low | _two_bit_codes(place, part, T, T.qh) << 4, 32)


# Sixteen uneven levels


@triton.jit
def iq4_nl(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return scaled(half(place, T, T.d), levels(nibbles(fixed(place, T, T.qs, 16)), T), 128)


@triton.jit
def iq4_xs(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    low = fixed(place, T, T.scales_l, 4) >> 4 * part & 15
    high = fixed(place, T, T.scales_h, 2) >> 2 * part & 3
    scale = half(place, T, T.d) * ((low | high << 4).to(tl.float32) - 32)
    return scaled(scale, levels(nibbles(run(place, T, T.qs, part, 16)), T), 128)


@triton.jit
def _looked_up_scales(place: tl.tuple, index: tl.tensor) -> tl.tensor:
    return load(place[3] + index).to(tl.float32, bitcast=True)


@triton.jit
def mxfp4(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    scale = _looked_up_scales(place, fixed(place, T, T.e, 1))
    return scaled(scale, levels(nibbles(fixed(place, T, T.qs, 16)), T), 128)


@triton.jit
def nvfp4(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    scales = _looked_up_scales(place, split(fixed(place, T, T.d, 4) >> 16 * part, 8, 2))
    groups = tl.reshape(run(place, T, T.qs, part, 16), [2, 1, 2, part.shape[1]])
    codes = groups >> 4 * tl.arange(0, 2)[None, :, None, None] & 0x0F0F0F0F
    return scaled(scales, levels(tl.reshape(codes, [8, part.shape[1]]), T), 128)


# Grids


@triton.jit
def _odd_scales(d: tl.tensor, scales: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    return d * ((2 * scales + 1).to(tl.float32) * UNIT)


@triton.jit
def _points_of_eight(place: tl.tuple, indices: tl.tensor) -> tl.tensor:
    return load_vectors(place[3] + 2 * indices, 2)


@triton.jit
def _with_parity(seven_signs: tl.tensor) -> tl.tensor:
    """The eighth sign makes the number of minus signs even. 0x6996 holds the parity of each nibble."""
    return seven_signs | (word(0x6996) >> ((seven_signs ^ seven_signs >> 4) & 15) & 1) << 7


@triton.jit
def _signed(scales: tl.tensor, points: tl.tensor, negative: tl.tensor) -> tl.tensor:
    """No point is 0, so negating a byte carries nothing into the next."""
    return scaled(scales, ((points | 0x80808080) ^ negative * 255) + negative, 128)


@triton.jit
def _shifted(d: tl.tensor, scales: tl.tensor, points: tl.tensor, negative: tl.tensor) -> tl.tensor:
    """Points of -1, 0 or 1 are moved up or down by an eighth. Codes count eighths, from -9."""
    codes = ((points & 0x03030303) + 0x01010101 & 0x03030303) * 8 + (negative ^ 1) * 0x02020202
    return scaled(_odd_scales(d, scales, 0.125), codes, 9)


@triton.jit
def _xxs(d: tl.tensor, points: tl.tensor, signs_and_scale: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    negative = bits_as_bytes(_with_parity(split(signs_and_scale, 7, 4)), 8)
    return _signed(_odd_scales(d, signs_and_scale >> 28, UNIT), points, negative)


@triton.jit
def _indices_of_four(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return split(item(place, T, T.qs, part, 4), 8, 4)


@triton.jit
def _indices_of_eight(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return split(item(place, T, T.qs, 4 * part + upto(4), 2), 8, 2)


@triton.jit
def _iq2_scales(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return _odd_scales(half(place, T, T.d), split(item(place, T, T.scales, part, 1), 4, 2), 0.125)


@triton.jit
def iq1_s(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    high = item(place, T, T.qh, part, 2)
    points = _points_of_eight(place, _indices_of_four(place, part, T) | split(high, 3, 4) << 8)
    return _shifted(half(place, T, T.d), high >> 12 & 7, points, high >> 15)


@triton.jit
def iq1_m(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    # Each 16-bit word has four 3-bit scales, then a quarter of the float16 d.
    words = split(fixed(place, T, T.scales, 8), 16, 2)
    d = half_bits(tl.sum(words >> 12 << 4 * upto(4), 0))[None, :]
    scales = split(item(place, T, T.scales, part >> 1, 2) >> 6 * (part & 1), 3, 2)
    high = item(place, T, T.qh, part, 2)
    points = _points_of_eight(place, _indices_of_four(place, part, T) | (split(high, 4, 4) & 7) << 8)
    return _shifted(d, scales, points, high >> (2 * upto(8) | 3) & 1)


@triton.jit
def iq2_xxs(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    points = _points_of_eight(place, _indices_of_four(place, 2 * part, T))
    return _xxs(half(place, T, T.d), points, item(place, T, T.qs, 2 * part + 1, 4), 0.125)


@triton.jit
def iq2_xs(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    words = item(place, T, T.qs, 4 * part + upto(4), 2)
    negative = bits_as_bytes(_with_parity(words >> 9), 8)
    return _signed(_iq2_scales(place, part, T), _points_of_eight(place, words & 511), negative)


@triton.jit
def iq2_s(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    indices = _indices_of_four(place, part, T) | split(item(place, T, T.qh, part, 1), 2, 4) << 8
    negative = bits_as_bytes(item(place, T, T.signs, part, 4), 32)
    return _signed(_iq2_scales(place, part, T), _points_of_eight(place, indices), negative)


@triton.jit
def iq3_xxs(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    points = load(place[3] + _indices_of_eight(place, part, T))
    return _xxs(half(place, T, T.d), points, item(place, T, T.scales_and_signs, part, 4), 0.25)


@triton.jit
def iq3_s(place: tl.tuple, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    indices = _indices_of_eight(place, part, T) | split(item(place, T, T.qh, part, 1), 1, 8) << 8
    scale = _odd_scales(half(place, T, T.d), fixed(place, T, T.scales, 4) >> 4 * part & 15, 1.0)
    return _signed(scale, load(place[3] + indices), bits_as_bytes(item(place, T, T.signs, part, 4), 32))
