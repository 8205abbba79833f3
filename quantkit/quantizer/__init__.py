"""Turning float weights into tensor types."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quantkit.errors import ArgumentError
from quantkit.kernels.cpu.machine import usable_cores
from quantkit.quantizer.encoders import encode
from quantkit.reference.types import type_named

__all__ = ["quantize"]


def quantize(values: ArrayLike, type_name: str, importance: ArrayLike | None = None) -> NDArray[np.uint8]:
    """Encode float32 [..., columns] as uint8 [..., row_bytes]: the inverse of `dequantize`.

    `importance`, non-negative [columns], says how much each column's squared error counts. With it, the
    weighted error of Q8_0 and Q4_0 is never above the plain encoder's.
    """
    ggml_type = type_named(type_name)
    floats = _as_floats(values, "values")
    if importance is None:
        return encode(floats, ggml_type, threads=usable_cores())
    weights = _as_floats(importance, "importance")
    if weights.shape != floats.shape[-1:]:
        raise ArgumentError(
            f"importance has shape {weights.shape}, but the rows have {floats.shape[-1]} columns. "
            "Give one weight for each column."
        )
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ArgumentError("importance has a negative, NaN or infinite entry. Give weights of 0 or more.")
    return encode(floats, ggml_type, weights, threads=usable_cores())


def _as_floats(given: ArrayLike, name: str) -> NDArray[np.float32]:
    try:
        array = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} is not a rectangular array of numbers. Pass a float32 array.") from error
    # uint8 is what encoded rows look like, and encoding those again is always a slip.
    if array.dtype.kind not in "fi" or array.ndim == 0:
        raise ArgumentError(
            f"{name} is {array.dtype} of shape {array.shape}. Pass a float32 array with at least one axis."
        )
    with np.errstate(over="ignore"):  # what overflows is refused as infinite
        return array.astype(np.float32, copy=False)
