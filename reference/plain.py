"""Decoders for the types that store one number per value."""

import numpy as np

from quantkit.reference.bits import Blocks, Floats, floats


def _e4m3_values() -> Floats:
    """A sign, 4 bits of exponent with a bias of 7, and 3 of mantissa. All ones is NaN; none is infinite."""
    exponent, mantissa = np.divmod(np.arange(127), 8)
    positive = np.append(np.ldexp(mantissa / 8 + (exponent > 0), np.maximum(exponent, 1) - 7), np.nan)
    return np.concatenate([positive, -positive]).astype(np.float32)


E4M3_VALUES = _e4m3_values()
E4M3_LARGEST = 448.0


def decode_number(blocks: Blocks) -> Floats:
    """Round to the nearest float32; an F64 beyond its range becomes infinite."""
    return floats(blocks)


def decode_bf16(blocks: Blocks) -> Floats:
    return floats((blocks.astype(np.uint32) << 16).view(np.float32))


def decode_f8_e4m3(blocks: Blocks) -> Floats:
    return floats(E4M3_VALUES[blocks])
