"""Feeds rounding errors from row to row, as `rounding.py` does from column to column.

With G the second moments of the loss's gradient at a matrix's output, errors E cost trace(G @ E @ H @ E.T),
as in YAQA. How later rows best answer the misses of earlier ones then depends on G alone.
"""

import numpy as np
from numpy.typing import NDArray

from quantkit.quantizer.algebra import ALONE
from quantkit.quantizer.encoders import Floats, floats_of
from quantkit.quantizer.rounding import Rounder
from quantkit.reference.types import GGMLType

_ROWS = 16
"""Rounded at once, so they cannot make up for each other."""
_DAMPING = (0.2, 0.3)
"""As a share of the mean row's energy: a constant, and a part that grows with rows over samples."""


def encode_rows_in_turn(
    rounder: Rounder, values: Floats, ggml_type: GGMLType, gradients: Floats
) -> NDArray[np.uint8]:
    """`gradients` is [samples, rows]."""
    sizes = np.abs(values).mean(axis=1)  # a row's errors are in proportion to it
    sizes = np.maximum(sizes / (sizes.max() or 1), np.float32(1e-6))
    moments = ALONE.gram(gradients * sizes)
    if not (energy := np.diagonal(moments).mean()) > 1e-30:
        return rounder.encode(values, ggml_type)
    order = np.argsort(-np.diagonal(moments), kind="stable")
    spread = moments.take(order, axis=0).take(order, axis=1) / energy
    spread[np.diag_indices_from(spread)] += _DAMPING[0] + _DAMPING[1] * len(values) / len(gradients)
    ALONE.invert_root(spread)
    values, sizes = values[order], sizes[order, None]
    misses = np.empty_like(values)  # of each turn, with the inverse of its own part of `spread` applied
    out = np.empty((len(values), ggml_type.row_bytes(values.shape[1])), np.uint8)
    for first in range(0, len(values), _ROWS):
        own = slice(first, first + _ROWS)
        wanted = values[own] - spread[:first, own].T @ misses[:first] * sizes[own]
        out[order[own]] = data = rounder.encode(wanted, ggml_type)
        missed = (wanted - floats_of(np.ascontiguousarray(data), ggml_type)) / sizes[own]
        misses[own] = np.linalg.inv(spread[own, own]).T @ missed
    return out
