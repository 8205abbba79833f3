"""Decoders for the 4-bit types whose codes pick one of 16 unevenly spaced levels."""

from quantkit.reference.bits import Blocks, Floats, bit_fields, floats, scaled
from quantkit.reference.codebooks import FP4_LEVELS, IQ4_LEVELS, MXFP4_SCALES, NVFP4_SCALES


def decode_iq4_nl(blocks: Blocks) -> Floats:
    return scaled(blocks["d"], IQ4_LEVELS[bit_fields(blocks["qs"], 4, run=16)])


def decode_iq4_xs(blocks: Blocks) -> Floats:
    scales = bit_fields(blocks["scales_l"], 4) | bit_fields(blocks["scales_h"], 2) << 4
    return scaled(scaled(blocks["d"], floats(scales) - 32), IQ4_LEVELS[bit_fields(blocks["qs"], 4, run=16)])


def decode_mxfp4(blocks: Blocks) -> Floats:
    return scaled(MXFP4_SCALES[blocks["e"]], FP4_LEVELS[bit_fields(blocks["qs"], 4, run=16)])


def decode_nvfp4(blocks: Blocks) -> Floats:
    return scaled(NVFP4_SCALES[blocks["d"]], FP4_LEVELS[bit_fields(blocks["qs"], 4, run=8)])
