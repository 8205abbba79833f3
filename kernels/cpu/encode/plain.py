"""float32 to F32, F16, BF16 or F8_E4M3, rounding to even."""

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.values import Value, minimum, select
from quantkit.reference.plain import E4M3_LARGEST
from quantkit.reference.types import GGMLType


def from_floats(values: Value, ggml_type: GGMLType) -> Value:
    """The stored bits. They mean nothing for values that the type cannot hold."""
    if ggml_type.name == "F16":
        return simd.to_half(values)
    bits = values.view(np.uint32)
    if ggml_type.name == "BF16":
        return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16)
    return _to_e4m3(bits) if ggml_type.name == "F8_E4M3" else bits


def _to_e4m3(bits: Value) -> Value:
    size = minimum((bits & 0x7FFFFFFF).view(np.float32), E4M3_LARGEST)
    wide = size.view(np.uint32)
    normal = wide - (120 << 23) + 0x7FFFF + (wide >> 20 & 1) >> 20
    subnormal = (size + 2.0**14).view(np.uint32) & 15  # beside 2^14, the lowest bit is worth 2^-9
    return (select(size < 2.0**-6, subnormal, normal) | bits >> 24 & 0x80).astype(np.uint8)
