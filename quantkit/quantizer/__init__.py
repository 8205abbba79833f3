"""Turning float weights into tensor types."""

import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quantkit.errors import ArgumentError
from quantkit.kernels.cpu.parallel.machine import usable_cores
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
    if isinstance(given, getattr(sys.modules.get("torch"), "Tensor", ())):
        given = _from_torch(given, name)
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:  # the last from a list of torch parameters
        raise ArgumentError(f"{name} is not a rectangular array of numbers. Pass a float32 array.") from error
    # uint8 is what encoded rows look like, and encoding those again is always a slip.
    if array.dtype.kind not in "fi" or array.ndim == 0:
        raise ArgumentError(
            f"{name} is {array.dtype} of shape {array.shape}. Pass a float32 array with at least one axis."
        )
    with np.errstate(over="ignore"):  # what overflows is refused as infinite
        return array.astype(np.float32, copy=False)


def _from_torch(tensor: Any, name: str) -> NDArray[Any]:
    """NumPy has neither bfloat16 nor the 8-bit floats, all of which float32 holds exactly."""
    try:
        on_host = tensor.detach().cpu()
        array: NDArray[Any] = (on_host.float() if on_host.is_floating_point() else on_host).numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise ArgumentError(
            f"{name} is a {tensor.dtype} tensor ({tensor.layout}, on {tensor.device}) whose values cannot be "
            "read. Pass a dense tensor of floats, with its weights loaded."
        ) from error
    return array
