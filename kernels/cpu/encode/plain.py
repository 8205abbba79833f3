"""float32 to F32, F16 or BF16, rounding to even."""

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.values import Value
from quantkit.reference.types import GGMLType


def from_floats(values: Value, ggml_type: GGMLType) -> Value:
    """The stored bits. They mean nothing for values that the type cannot hold."""
    if ggml_type.name == "F16":
        return simd.to_half(values)
    bits = values.view(np.uint32)
    if ggml_type.name == "BF16":
        return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16)
    return bits
