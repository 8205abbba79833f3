"""Decoders for the K-quants: 256 values in groups of 16 or 32, whose scales are quantized in turn."""

import numpy as np

from quantkit.reference.bits import Blocks, Codes, Floats, bit_fields, floats, scaled, spread


def _with_minimums(blocks: Blocks, scales: Codes, minimums: Codes, codes: Codes) -> Floats:
    values = scaled(scaled(blocks["d"], scales), codes)
    return values - spread(scaled(blocks["dmin"], minimums), values)


def _six_bit_scales_and_minimums(packed: Codes) -> tuple[Codes, Codes]:
    """Groups 0-3 have six bits of a byte each. Groups 4-7 have a nibble, topped by the two spare bits."""
    scales, minimums, nibbles = np.split(packed, 3, axis=1)
    return (
        np.concatenate([scales & 63, nibbles & 15 | scales >> 6 << 4], axis=1),
        np.concatenate([minimums & 63, nibbles >> 4 | minimums >> 6 << 4], axis=1),
    )


def decode_q2_k(blocks: Blocks) -> Floats:
    codes = bit_fields(blocks["qs"], 2, run=32)
    return _with_minimums(blocks, blocks["scales"] & 15, blocks["scales"] >> 4, codes)


def decode_q3_k(blocks: Blocks) -> Floats:
    low, high = blocks["scales"][:, :8], blocks["scales"][:, 8:]
    scales = bit_fields(low, 4, run=8) | bit_fields(high, 2, run=4) << 4
    codes = bit_fields(blocks["qs"], 2, run=32) | bit_fields(blocks["hmask"], 1, run=32) << 2
    return scaled(scaled(blocks["d"], floats(scales) - 32), floats(codes) - 4)


def decode_q4_k(blocks: Blocks) -> Floats:
    codes = bit_fields(blocks["qs"], 4, run=32)
    return _with_minimums(blocks, *_six_bit_scales_and_minimums(blocks["scales"]), codes)


def decode_q5_k(blocks: Blocks) -> Floats:
    codes = bit_fields(blocks["qs"], 4, run=32) | bit_fields(blocks["qh"], 1, run=32) << 4
    return _with_minimums(blocks, *_six_bit_scales_and_minimums(blocks["scales"]), codes)


def decode_q6_k(blocks: Blocks) -> Floats:
    codes = bit_fields(blocks["ql"], 4, run=64) | bit_fields(blocks["qh"], 2, run=32) << 4
    return scaled(scaled(blocks["d"], blocks["scales"]), floats(codes) - 32)
