"""Arrays laid out for the kernels."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

GROUP = 32
"""Kernels work on this many values of a row at a time, so rows have room for a whole number of groups."""

_ALIGNMENT = 128


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Start on a cache line. Pages cost nothing until they are touched."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def float_rows(rows: int, width: int) -> NDArray[np.float32]:
    """A spare cache line per row keeps rows of a power-of-two width out of each other's cache sets."""
    return aligned_zeros((rows, round_up(width, GROUP) + 16), np.float32)
