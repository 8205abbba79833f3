"""Estimates a tensor's error from evenly spaced rows, at a cost that does not grow with its size."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantkit.reference.decode import decode
from quantkit.reference.types import GGMLType

SAMPLE_VALUES = 1 << 16

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Sample:
    values: Floats
    encoded: NDArray[np.uint8]
    importance: Floats | None


@dataclass(frozen=True)
class RelativeError:
    """Squared error over squared values."""

    plain: float
    weighted: float | None
    """By importance, if the tensor has any."""


def sampled_rows(rows: range, tensor_values: int) -> slice:
    """Which of a piece's rows belong to its tensor's sample."""
    stride = tensor_values // SAMPLE_VALUES | 1  # odd, so as to reach every place within a head
    return slice(-rows.start % stride, None, stride)


def relative_error(samples: list[Sample], ggml_type: GGMLType) -> RelativeError:
    if not samples:
        return RelativeError(0.0, None)
    values = np.concatenate([sample.values for sample in samples], dtype=np.float64)
    errors = np.square(decode(np.concatenate([sample.encoded for sample in samples]), ggml_type) - values)
    squares = np.square(values, out=values)

    def ratio(weights: Floats | float) -> float:
        return float((errors * weights).sum() / ((squares * weights).sum() or 1.0))

    weights = [np.broadcast_to(s.importance, s.values.shape) for s in samples if s.importance is not None]
    return RelativeError(ratio(1.0), ratio(np.concatenate(weights)) if weights else None)
