"""Inputs that leave a decoder nowhere to hide, and the comparison that its output must pass."""

import numpy as np

from quantkit.reference.samples import random_blocks

# Little-endian halves: both zeros, the smallest and largest subnormal, one, the extremes, infinities, NaN.
_EDGE_HALVES = np.array([0, 0x8000, 1, 0x03FF, 0x3C00, 0x7BFF, 0xFBFF, 0x7C00, 0xFC00, 0x7E00], "<u2")
_BLOCKS = 1024


def sane(ggml_type):
    return random_blocks(ggml_type, _BLOCKS // 4, 4 * ggml_type.block_size, np.random.default_rng(0))


def any_bits(ggml_type):
    """Enough blocks to reach every codebook entry and every scale byte."""
    return np.random.default_rng(1).integers(0, 256, (4 * _BLOCKS, ggml_type.block_bytes), dtype=np.uint8)


def edge_halves(ggml_type):
    """Every pair of bytes is an edge case as a float16, so the scales are, wherever they lie."""
    halves = np.random.default_rng(2).choice(_EDGE_HALVES, _BLOCKS * ggml_type.block_bytes // 2)
    return halves.view(np.uint8).reshape(_BLOCKS, -1)


def repeated_bytes(ggml_type):
    return np.repeat(np.arange(256, dtype=np.uint8)[:, None], ggml_type.block_bytes, axis=1)


INPUTS = (sane, any_bits, edge_halves, repeated_bytes)


def assert_same_bits(got, want):
    """The sign of zero counts. The payload of a NaN does not: compilers and processors differ on it."""
    assert (got.dtype, got.shape) == (np.float32, want.shape)
    got_bits, want_bits = (np.where(np.isnan(x), np.float32("nan"), x).view(np.uint32) for x in (got, want))
    np.testing.assert_array_equal(got_bits, want_bits)
