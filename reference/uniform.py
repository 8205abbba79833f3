"""Decoders for types with evenly spaced levels and one scale for the whole block."""

import numpy as np

from quantkit.reference.bits import Blocks, Codes, Floats, bit_fields, floats, scaled


def _five_bit_codes(blocks: Blocks) -> Codes:
    codes: Codes = bit_fields(blocks["qs"], 4, run=16) | bit_fields(blocks["qh"], 1) << 4
    return codes


def _base_three_digits(packed: Codes, count: int) -> Codes:
    """Read each byte as a fraction of 256 and give its first base-3 digits, all first digits first."""
    powers = 3 ** np.arange(count, dtype=np.uint16)
    fractions = packed[:, None, :] * powers[:, None] % 256
    digits: Codes = fractions * 3 >> 8
    return digits.reshape(len(packed), -1)


def decode_q1_0(blocks: Blocks) -> Floats:
    scale = floats(blocks["d"])
    return np.where(bit_fields(blocks["qs"], 1), scale, -scale)


def decode_q2_0(blocks: Blocks) -> Floats:
    return scaled(blocks["d"], floats(bit_fields(blocks["qs"], 2)) - 1)


def decode_q4_0(blocks: Blocks) -> Floats:
    return scaled(blocks["d"], floats(bit_fields(blocks["qs"], 4, run=16)) - 8)


def decode_q4_1(blocks: Blocks) -> Floats:
    return scaled(blocks["d"], bit_fields(blocks["qs"], 4, run=16)) + floats(blocks["m"])


def decode_q5_0(blocks: Blocks) -> Floats:
    return scaled(blocks["d"], floats(_five_bit_codes(blocks)) - 16)


def decode_q5_1(blocks: Blocks) -> Floats:
    return scaled(blocks["d"], _five_bit_codes(blocks)) + floats(blocks["m"])


def decode_q8(blocks: Blocks) -> Floats:
    """Q8_0, Q8_1 and Q8_K. The sums that the last two store only serve dot products."""
    return scaled(blocks["d"], blocks["qs"])


def decode_tq1_0(blocks: Blocks) -> Floats:
    runs = [(blocks["qs"][:, :32], 5), (blocks["qs"][:, 32:], 5), (blocks["qh"], 4)]
    digits = np.concatenate([_base_three_digits(run, count) for run, count in runs], axis=1)
    return scaled(blocks["d"], floats(digits) - 1)


def decode_tq2_0(blocks: Blocks) -> Floats:
    return scaled(blocks["d"], floats(bit_fields(blocks["qs"], 2, run=32)) - 1)
