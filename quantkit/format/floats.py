"""Rounds float32 to the types that a model can be exported in. NaN and infinity stay what they are."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def _to_f16(values: Floats) -> NDArray[np.float16]:
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype("<f2")


def _to_bf16(values: Floats) -> NDArray[np.uint16]:
    bits = values.view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16  # ties go to even
    rounded[np.isnan(values)] = 0x7FC0  # rounding can carry a NaN's payload into its exponent or sign
    return rounded.astype("<u2")


ROUNDERS: dict[str, Callable[[Floats], NDArray[Any]]] = {"F32": np.asarray, "F16": _to_f16, "BF16": _to_bf16}

# The smallest magnitudes that round to infinity: halfway from the largest value to the next power of two.
OVERFLOW = {"F32": 2.0**128 - 2.0**103, "F16": 2.0**16 - 2.0**4, "BF16": 2.0**128 - 2.0**119}


def finite_peak(values: NDArray[Any]) -> float:
    """The largest magnitude, leaving out NaN and infinity."""
    with np.errstate(invalid="ignore"):
        peak = max(float(values.max()), -float(values.min()))
    return peak if np.isfinite(peak) else float(np.abs(values[np.isfinite(values)]).max(initial=0))
