"""Decoders for IQ1, IQ2 and IQ3, whose codes each pick 4 or 8 values from a grid.

Every group's scale is d times an odd number, times a power of two that depends on the type.
"""

import numpy as np

from quantkit.reference.bits import Blocks, Codes, Floats, bit_fields, floats, scaled, spread
from quantkit.reference.codebooks import grid

_IQ1_SHIFT = 0.125


def _odd_scales(d: Codes, scales: Codes, unit: float = 1) -> Floats:
    return scaled(d, (2 * floats(scales) + 1) * unit)


def _indices(low_bytes: Codes, high_bits: Codes) -> Codes:
    indices: Codes = low_bytes | high_bits.astype(np.uint16) << 8
    return indices


def _with_parity(seven_signs: Codes) -> Codes:
    """The eighth sign is not stored: it makes the number of minus signs even."""
    signs: Codes = seven_signs | (np.bitwise_count(seven_signs) & 1) << 7
    return signs.astype(np.uint8)


def _signed_points(type_name: str, indices: Codes, sign_bytes: Codes) -> Floats:
    points = floats(grid(type_name)[indices])
    return np.where(bit_fields(sign_bytes, 1), -points, points)


def _shifted_points(type_name: str, indices: Codes, shift_is_negative: Codes) -> Floats:
    points = floats(grid(type_name)[indices])
    return points + spread(floats(np.where(shift_is_negative, -_IQ1_SHIFT, _IQ1_SHIFT)), points)


def _decode_xxs(type_name: str, d: Codes, indices: Codes, words: Codes, unit: float) -> Floats:
    """One word serves 32 values: four sets of seven signs, then a 4-bit scale."""
    signs = _with_parity(bit_fields(words, 7))
    return scaled(_odd_scales(d, words >> 28, unit), _signed_points(type_name, indices, signs))


def decode_iq1_s(blocks: Blocks) -> Floats:
    # One word serves 32 values: the top three bits of four indices, a 3-bit scale and the shift's sign.
    words = blocks["qh"]
    indices = _indices(blocks["qs"], bit_fields(words, 3, count=4))
    return scaled(_odd_scales(blocks["d"], words >> 12 & 7), _shifted_points("IQ1_S", indices, words >> 15))


def decode_iq1_m(blocks: Blocks) -> Floats:
    # Each word has four 3-bit scales, then a quarter of the float16 d.
    words = blocks["scales"]
    d = (words >> 12 << np.arange(0, 16, 4)).sum(axis=1).astype(np.uint16).view(np.float16)
    nibbles = bit_fields(blocks["qh"], 4)
    points = _shifted_points("IQ1_M", _indices(blocks["qs"], nibbles & 7), nibbles >> 3)
    return scaled(_odd_scales(d, bit_fields(words, 3, count=4)), points)


def decode_iq2_xxs(blocks: Blocks) -> Floats:
    indices, words = bit_fields(blocks["qs"][:, 0::2], 8), blocks["qs"][:, 1::2]
    return _decode_xxs("IQ2_XXS", blocks["d"], indices, words, 1 / 8)


def decode_iq2_xs(blocks: Blocks) -> Floats:
    points = _signed_points("IQ2_XS", blocks["qs"] & 511, _with_parity(blocks["qs"] >> 9))
    return scaled(_odd_scales(blocks["d"], bit_fields(blocks["scales"], 4), 1 / 8), points)


def decode_iq2_s(blocks: Blocks) -> Floats:
    points = _signed_points("IQ2_S", _indices(blocks["qs"], bit_fields(blocks["qh"], 2)), blocks["signs"])
    return scaled(_odd_scales(blocks["d"], bit_fields(blocks["scales"], 4), 1 / 8), points)


def decode_iq3_xxs(blocks: Blocks) -> Floats:
    return _decode_xxs("IQ3_XXS", blocks["d"], blocks["qs"], blocks["scales_and_signs"], 1 / 4)


def decode_iq3_s(blocks: Blocks) -> Floats:
    points = _signed_points("IQ3_S", _indices(blocks["qs"], bit_fields(blocks["qh"], 1)), blocks["signs"])
    return scaled(_odd_scales(blocks["d"], bit_fields(blocks["scales"], 4)), points)
