"""How a KV cache rounds its keys and values, on every backend."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.reference.operations import HALF_MAX
from quantkit.reference.types import type_named

_BITS = {"f16": 16, "q8_0": 8, "q4_0": 4}
_LARGEST_VALUE_BLOCK = 64


class CacheFormat(NamedTuple):
    bits: int = 16
    """Below 16, each 32 values have a float16 scale."""
    block: int = 1
    """So many values go through a Hadamard transform, which spreads an outlier over them all. Queries go
    through that of the keys, which keeps their products, and results through that of the values, which
    undoes it."""
    peaks: range = range(0)
    """See `nearest_q4_0`."""

    @property
    def is_quantized(self) -> bool:
        return self.bits < 16

    def row_bytes(self, size: int) -> int:
        return size * self.bits // 8 + size // 16 * self.is_quantized


F16 = CacheFormat()
PEAKS = range(56, 69, 3)


def cache_formats(
    key_type: str, value_type: str, key_size: int, value_size: int, latent: bool
) -> tuple[CacheFormat, CacheFormat]:
    """Of the keys and of the values. A latent value is the start of its key, and so whole blocks of it."""
    value_block = math.gcd(value_size, _LARGEST_VALUE_BLOCK)
    if latent:
        return (_format(key_type, math.gcd(key_size, value_block)),) * 2
    return _format(key_type, key_size & -key_size), _format(value_type, value_block)


def _format(type_name: str, block: int) -> CacheFormat:
    bits = _BITS.get(type_name, 32)
    return CacheFormat(bits, block if bits < 16 else 1, PEAKS if bits == 4 else range(0))


def nearest_q4_0(values: NDArray[np.float32], peaks: range = PEAKS) -> NDArray[np.uint8]:
    """Round [..., columns] to Q4_0 rows. Nothing is refused, and scales saturate.

    A block's largest value is tried at each of `peaks` eighths of a step below zero, and the codes that leave
    the least error are kept, with their least-squares scale. With no peaks it lies at -8, as in ggml.
    The search is in integers, so that the order of a sum cannot change its choice.
    """
    blocks = np.clip(values.reshape(*values.shape[:-1], -1, 32), -HALF_MAX, HALF_MAX)
    bits = blocks.view(np.uint32)
    peak = np.take_along_axis(blocks, (bits << 1 | bits >> 31).argmax(-1, keepdims=True), -1)  # NaN wins
    with np.errstate(all="ignore"):
        fine = np.rint(blocks * np.where(abs(peak) > 1e-30, -2048 / peak, 0)).astype(np.int32)

    def codes_at(eighths: int | NDArray[np.int32]) -> NDArray[np.int32]:
        return np.asarray(np.clip((fine * eighths + (1 << 13)) >> 14, -8, 7), np.int32)

    best = np.full(peak.shape, 64, np.int32)
    best_products, best_squares = np.full_like(peak, 256), np.ones_like(peak)
    for eighths in peaks:
        codes = codes_at(eighths)
        products, squares = ((codes * x).sum(-1, keepdims=True).astype(np.float32) for x in (fine, codes))
        wins = products * products * best_squares > best_products * best_products * squares
        best[wins], best_products[wins], best_squares[wins] = eighths, products[wins], squares[wins]
    out, nibbles = np.empty(blocks.shape[:-1], type_named("Q4_0").layout), codes_at(best) + 8
    out["d"] = (peak * np.float32(-1 / 2048) * (best_products / best_squares))[..., 0]
    out["qs"] = nibbles[..., :16] | nibbles[..., 16:] << 4
    return out.view(np.uint8)
