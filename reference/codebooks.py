"""The tables that codes index. Every array here is shared, and so read-only."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def _frozen(values: ArrayLike, dtype: type[np.generic]) -> NDArray[Any]:
    table = np.array(values, dtype=dtype)
    table.flags.writeable = False
    return table


IQ4_LEVELS: NDArray[np.int8] = _frozen(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8
)
FP4_LEVELS: NDArray[np.int8] = _frozen([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)
"""The E2M1 floats, doubled to make them integers. The two scale tables are halved to match."""

MXFP4_SCALES: NDArray[np.float32] = _frozen([2.0 ** (byte - 128) for byte in range(256)], np.float32)
"""Half of each E8M0 byte. As in ggml, 255 is a number and not NaN."""


def _unsigned_e4m3(byte: int) -> float:
    if byte == 0x7F:  # the format's NaN, which ggml reads as zero; it ignores the sign bit otherwise
        return 0.0
    exponent, mantissa = byte >> 3 & 15, byte & 7
    return (8 + mantissa) * 2.0 ** (exponent - 10) if exponent else mantissa * 2.0**-9


NVFP4_SCALES: NDArray[np.float32] = _frozen([_unsigned_e4m3(byte) / 2 for byte in range(256)], np.float32)
"""Half of each unsigned E4M3 byte."""


@cache
def grid(type_name: str) -> NDArray[np.int8]:
    """The points of an IQ1, IQ2 or IQ3 type's codebook, as int8 [entries, 4 or 8]."""
    from gguf import quants  # slow to import, and only these types need it

    codec = getattr(quants, type_name)
    codec.init_grid()
    return _frozen(codec.grid.reshape(codec.grid_shape), np.int8)
