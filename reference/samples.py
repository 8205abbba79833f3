"""Random but well-formed tensors of any type, for tests and benchmarks."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.reference.bits import Blocks
from quantkit.reference.codebooks import MXFP4_SCALES, NVFP4_SCALES
from quantkit.reference.decode import decode
from quantkit.reference.plain import E4M3_VALUES
from quantkit.reference.types import GGMLType

_ScaleWriter = Callable[[Blocks, NDArray[np.float64]], None]
"""Stores scales [blocks, 4] in blocks. A type with one scale per block takes the first column."""


def random_blocks(
    ggml_type: GGMLType, rows: int, columns: int, rng: np.random.Generator, *, deviation: float = 1.0
) -> NDArray[np.uint8]:
    """Give uint8 [rows, row_bytes] with any codes, and finite scales of varied size and sign.

    The root mean square of the decoded values is near `deviation`.
    """
    row_bytes = ggml_type.row_bytes(columns)
    count = rows * columns // ggml_type.block_size
    make = _quantized_blocks if ggml_type.is_quantized else _plain_values
    return make(ggml_type, count, rng, deviation).view(np.uint8).reshape(rows, row_bytes)


def _plain_values(ggml_type: GGMLType, count: int, rng: np.random.Generator, deviation: float) -> Blocks:
    values: NDArray[Any] = deviation * rng.standard_normal(count)
    if ggml_type.layout.kind == "i":
        values = np.rint(values)
    elif ggml_type.name == "F8_E4M3":
        values = _nearest(E4M3_VALUES[:0x7F], values) + 0x80 * (values < 0)
    elif ggml_type.name == "BF16":
        values = values.astype(np.float32).view(np.uint32) >> 16
    return values.astype(ggml_type.layout)


def _quantized_blocks(ggml_type: GGMLType, count: int, rng: np.random.Generator, deviation: float) -> Blocks:
    blocks = _random_bits(ggml_type, count, rng)
    writers = _scale_writers(ggml_type)
    for write, gain in zip(writers, _gains(ggml_type), strict=True):
        factors = rng.uniform(-1, 1, (count, 4))
        factors += np.copysign(0.5, factors)
        write(blocks, factors * (deviation / gain / len(writers) ** 0.5))
    _write_sums(blocks)
    return blocks


def _random_bits(ggml_type: GGMLType, count: int, rng: np.random.Generator) -> Blocks:
    size = count * ggml_type.block_bytes
    words = rng.integers(0, 1 << 64, size // 8 + 1, dtype=np.uint64)
    return words.view(np.uint8)[:size].view(ggml_type.layout)


@cache
def _gains(ggml_type: GGMLType) -> list[float]:
    """Measure the size of the values that each scale gives when it is 1 and the others are 0."""
    blocks = _random_bits(ggml_type, 256, np.random.default_rng(0))
    writers = _scale_writers(ggml_type)
    gains = []
    for measured in writers:
        for write in writers:
            write(blocks, np.full((len(blocks), 4), float(write is measured)))
        gains.append(float(np.sqrt(np.mean(decode(blocks.view(np.uint8), ggml_type) ** 2))))
    return gains


def _scale_writers(ggml_type: GGMLType) -> list[_ScaleWriter]:
    layout = ggml_type.layout
    fields = [
        name for name in ("d", "m", "dmin") if name in (layout.names or ()) and layout[name].kind == "f"
    ]
    return [partial(_write_float, name) for name in fields] or [_PACKED_SCALE_WRITERS[ggml_type.name]]


def _write_float(field: str, blocks: Blocks, scales: NDArray[np.float64]) -> None:
    blocks[field] = scales[:, 0]


def _write_iq1_m(blocks: Blocks, scales: NDArray[np.float64]) -> None:
    d = scales[:, :1].astype(np.float16).view(np.uint16)
    blocks["scales"] = blocks["scales"] & 0x0FFF | (d >> np.arange(0, 16, 4) & 15) << 12


def _write_mxfp4(blocks: Blocks, scales: NDArray[np.float64]) -> None:
    blocks["e"] = _nearest(MXFP4_SCALES, scales[:, 0])


def _write_nvfp4(blocks: Blocks, scales: NDArray[np.float64]) -> None:
    blocks["d"] = _nearest(NVFP4_SCALES[:0x7F], scales)


def _nearest(ascending: NDArray[np.float32], scales: NDArray[np.float64]) -> NDArray[np.intp]:
    return np.searchsorted(ascending[:-1] / 2 + ascending[1:] / 2, np.abs(scales))


# The types whose scale is not a float field of the layout.
_PACKED_SCALE_WRITERS: dict[str, _ScaleWriter] = {
    "IQ1_M": _write_iq1_m,
    "MXFP4": _write_mxfp4,
    "NVFP4": _write_nvfp4,
}


def _write_sums(blocks: Blocks) -> None:
    """Make the sums that Q8_1 and Q8_K store agree with their codes, as a kernel may rely on them."""
    fields = blocks.dtype.names or ()
    if "s" in fields:
        blocks["s"] = blocks["d"] * blocks["qs"].sum(axis=1)
    if "bsums" in fields:
        blocks["bsums"] = blocks["qs"].reshape(-1, 16, 16).sum(axis=2)
