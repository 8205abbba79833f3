"""Importance-weighted choice of a block's scale, for types that decode as scale * code."""

import numpy as np
from numpy.typing import NDArray

# Each try maps a block's largest value to this fraction of the code range. Above 1 it is clipped, which
# pays when its column matters little; below 1 the grid is coarser but may land on the columns that matter.
_RANGE_FRACTIONS = (*np.linspace(0.88, 1.12, 17), 1.2, 1.35, 1.6, 2.0)
_LARGEST_HALF = float(np.finfo(np.float16).max)


def search_scales(
    blocks: NDArray[np.float32],
    importance: NDArray[np.float32],
    scales: NDArray[np.float16],
    codes: NDArray[np.int8],
    lowest: int,
    highest: int,
) -> None:
    """Replace `scales` [rows, n] and `codes` [rows, n, size] wherever a try has less weighted error.

    `blocks` is [rows, n, size] and `importance` [n, size]. Errors are measured with the scale as it is
    stored, in float16, so the result is never worse than what was passed in.
    """
    values = blocks.astype(np.float64)
    weights = importance.astype(np.float64)

    def weighted_sums(left: NDArray[np.float64], right: NDArray[np.float64]) -> NDArray[np.float64]:
        sums: NDArray[np.float64] = np.einsum("rns,rns,ns->rn", left, right, weights)
        return sums

    def nearest_codes(tried: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.rint(values * _ratio(np.ones_like(tried), tried)[..., None]).clip(lowest, highest)

    residuals = values - scales.astype(np.float64)[..., None] * codes
    best_errors = weighted_sums(residuals, residuals)
    peaks = np.take_along_axis(values, np.abs(values).argmax(axis=-1)[..., None], axis=-1)[..., 0]
    if lowest == -highest:
        peaks = -np.abs(peaks)  # a symmetric range gains nothing from negative scales
    for fraction in _RANGE_FRACTIONS:
        tried_codes = nearest_codes(peaks / (lowest * fraction))
        fitted = _ratio(weighted_sums(values, tried_codes), weighted_sums(tried_codes, tried_codes))
        stored = fitted.clip(-_LARGEST_HALF, _LARGEST_HALF).astype(np.float16).astype(np.float64)
        tried_codes = nearest_codes(stored)
        residuals = values - stored[..., None] * tried_codes
        errors = weighted_sums(residuals, residuals)
        better = errors < best_errors
        best_errors[better] = errors[better]
        scales[better] = stored[better]
        codes[better] = tried_codes[better]


def _ratio(top: NDArray[np.float64], bottom: NDArray[np.float64]) -> NDArray[np.float64]:
    quotient = np.zeros_like(top)
    np.divide(top, bottom, out=quotient, where=bottom != 0)
    return quotient
