"""Arrays laid out for the kernels. Like `shapes.py`, this imports no compiler, so that planning is quick."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from quantkit.reference.types import GGMLType

GROUP = 32
"""Kernels work on this many values of a row at a time, so rows have room for a whole number of groups."""
X_BLOCK_WORDS = 16
"""Of a group of activations as int8: see `activations.py`."""
SUPER_BLOCK = 256
SUPER_BLOCK_MARK = np.dtype("V4")
"""The dtype of the rows of `super_blocks.py`, which tells the kernels that write and read them."""

_ALIGNMENT = 128


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Start on a cache line, with room to read a group past the end. Pages cost nothing until touched."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 2 * _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def float_rows(rows: int, width: int) -> NDArray[np.float32]:
    """A spare cache line per row keeps rows of a power-of-two width out of each other's cache sets."""
    return aligned_zeros((rows, round_up(width, GROUP) + 16), np.float32)


@cache
def _zeros(width: int) -> NDArray[np.float32]:
    return aligned_zeros((width,), np.float32)


def zero_rows(like: NDArray[np.float32]) -> NDArray[np.float32]:
    """To be read only. All rows of all callers are the same one, which stays in cache."""
    return np.broadcast_to(_zeros(like.shape[1]), like.shape)


def quantized_rows(rows: int, width: int) -> NDArray[np.int32]:
    """An odd number of blocks to a row keeps the rows out of each other's cache sets."""
    return aligned_zeros((rows, (round_up(width, GROUP) // GROUP | 1) * X_BLOCK_WORDS), np.int32)


def super_block_rows(rows: int, width: int) -> NDArray[Any]:
    return quantized_rows(rows, width).view(SUPER_BLOCK_MARK)


def integer_rows(rows: int, width: int) -> NDArray[np.int64]:
    return aligned_zeros((rows, width), np.int64)


def tiled_bytes(ggml_type: GGMLType, rows: int, columns: int) -> int:
    return round_up(rows, GROUP) * ggml_type.row_bytes(round_up(columns, GROUP))
