"""Decoders for the types that store one number per value."""

import numpy as np

from quantkit.reference.bits import Blocks, Floats, floats


def decode_number(blocks: Blocks) -> Floats:
    """Round to the nearest float32; an F64 beyond its range becomes infinite."""
    return floats(blocks)


def decode_bf16(blocks: Blocks) -> Floats:
    return floats((blocks.astype(np.uint32) << 16).view(np.float32))
