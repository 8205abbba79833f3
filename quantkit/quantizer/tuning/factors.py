"""Multiplies stored values by factors, and changes no code: only the floats of each block."""

import numpy as np
from numpy.typing import NDArray

from quantkit.quantizer.encoders import Floats
from quantkit.reference.types import GGMLType

_QUARTERS = np.arange(0, 16, 4, dtype=np.uint16)


def _float_fields(ggml_type: GGMLType) -> list[str]:
    return [name for name in ggml_type.layout.names or () if ggml_type.layout[name].kind == "f"]


def has_floats(ggml_type: GGMLType) -> bool:
    """The scales of MXFP4 and NVFP4 are too coarse to tune."""
    return bool(_float_fields(ggml_type)) or ggml_type.name in ("F32", "F16", "IQ1_M")


def scale(data: NDArray[np.uint8], ggml_type: GGMLType, factors: Floats, out: NDArray[np.uint8]) -> None:
    """`out` is a copy of `data` [rows, row_bytes]. `factors` is [rows, 1], or one for each plain value."""
    blocks, scaled = data.view(ggml_type.layout), out.view(ggml_type.layout)
    if not ggml_type.is_quantized:
        scaled[:] = _times(blocks, factors)
    elif ggml_type.name == "IQ1_M":  # a quarter of its float16 tops each word
        words = blocks["scales"]
        d = _times((words >> 12 << _QUARTERS).sum(axis=-1, dtype=np.uint16).view(np.float16), factors)
        scaled["scales"] = words & 0xFFF | d.view(np.uint16)[..., None] >> _QUARTERS << 12
    for name in _float_fields(ggml_type):
        scaled[name] = _times(blocks[name], factors)


def _times(values: NDArray[np.floating], factors: Floats) -> NDArray[np.floating]:
    largest = np.finfo(values.dtype).max
    product: NDArray[np.floating] = np.clip(values * factors, -largest, largest).astype(values.dtype)
    return product
