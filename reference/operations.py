"""The reference backend: decode, then multiply in float32."""

import numpy as np
from numpy.typing import NDArray

from quantkit.reference.decode import decode
from quantkit.reference.types import GGMLType, type_named

HALF_MAX = 65504
_VALUES_PER_PASS = 1 << 22  # no more of a matrix than this is ever expanded


def dequantize(data: NDArray[np.uint8], ggml_type: GGMLType) -> NDArray[np.float32]:
    return decode(data, ggml_type)


def matmul(x: NDArray[np.float32], data: NDArray[np.uint8], ggml_type: GGMLType) -> NDArray[np.float32]:
    out = np.empty((len(x), len(data)), np.float32)
    step = _VALUES_PER_PASS // x.shape[1] + 1
    with np.errstate(all="ignore"):
        for first in range(0, len(data), step):
            out[:, first : first + step] = x @ decode(data[first : first + step], ggml_type).T
    return out


def nearest_q8_0(values: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Round [..., columns] to Q8_0 rows, as a KV cache does: nothing is refused, and scales saturate."""
    blocks = values.reshape(*values.shape[:-1], -1, 32)
    out = np.empty(blocks.shape[:-1], type_named("Q8_0").layout)
    with np.errstate(all="ignore"):
        scales = np.abs(blocks).max(axis=-1) / np.float32(127)
        out["d"] = np.minimum(scales, HALF_MAX)
        out["qs"] = np.rint(blocks / np.maximum(scales, np.float32(1e-30))[..., None])
    return out.view(np.uint8)


def sigmoid(x: NDArray[np.float32]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-x)), np.float32)


def softmax(x: NDArray[np.float32]) -> NDArray[np.float32]:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True), np.float32)


def hadamard(x: NDArray[np.float32], block: int) -> NDArray[np.float32]:
    """The normalized Walsh-Hadamard transform, in Sylvester's order, of each `block` values of the rows."""
    values = x * np.float32(block**-0.5)
    for step in range(block.bit_length() - 1):
        low, high = values.reshape(-1, 2, 1 << step).swapaxes(0, 1)
        values = np.stack([low + high, low - high], axis=1)
    return values.reshape(x.shape)
