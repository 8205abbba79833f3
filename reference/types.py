"""The one table of GGML tensor types. A block's dtype is its byte layout; sizes follow from it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantkit.errors import ArgumentError, UnsupportedError


@dataclass(frozen=True)
class GGMLType:
    name: str
    id: int
    block_size: int
    """Values in one block."""
    layout: np.dtype[Any] = field(repr=False, compare=False)

    @property
    def block_bytes(self) -> int:
        return self.layout.itemsize

    @property
    def is_quantized(self) -> bool:
        return self.block_size > 1

    def row_bytes(self, columns: int) -> int:
        if columns % self.block_size:
            raise ArgumentError(
                f"{self.name} stores blocks of {self.block_size} values, which do not divide a row of "
                f"{columns}. Choose a type with smaller blocks, such as F16."
            )
        return columns // self.block_size * self.block_bytes

    def columns(self, row_bytes: int) -> int:
        if row_bytes % self.block_bytes:
            raise ArgumentError(
                f"A {self.name} row is a whole number of {self.block_bytes}-byte blocks, but the last axis "
                f"has {row_bytes} bytes. Check the type and the shape."
            )
        return row_bytes // self.block_bytes * self.block_size


def _plain(name: str, type_id: int, dtype: str) -> GGMLType:
    return GGMLType(name, type_id, 1, np.dtype(dtype))


def _block(name: str, type_id: int, block_size: int, **fields: str | tuple[str, int]) -> GGMLType:
    return GGMLType(name, type_id, block_size, np.dtype(list(fields.items())))


def _bytes(count: int) -> tuple[str, int]:
    return ("u1", count)


_HALF = "<f2"

PLAIN_TYPES = (
    _plain("F32", 0, "<f4"),
    _plain("F16", 1, _HALF),
    _plain("BF16", 30, "<u2"),  # the upper half of a float32; NumPy has no such dtype
    _plain("F8_E4M3", 43, "u1"),  # nor one for this
    _plain("F64", 28, "<f8"),
    _plain("I8", 24, "i1"),
    _plain("I16", 25, "<i2"),
    _plain("I32", 26, "<i4"),
    _plain("I64", 27, "<i8"),
)

# Fields keep ggml's names where it has one: d is a scale, qs the low bits of the codes, qh their high bits.
QUANTIZED_TYPES = (
    _block("Q4_0", 2, 32, d=_HALF, qs=_bytes(16)),
    _block("Q4_1", 3, 32, d=_HALF, m=_HALF, qs=_bytes(16)),
    _block("Q5_0", 6, 32, d=_HALF, qh=_bytes(4), qs=_bytes(16)),
    _block("Q5_1", 7, 32, d=_HALF, m=_HALF, qh=_bytes(4), qs=_bytes(16)),
    _block("Q8_0", 8, 32, d=_HALF, qs=("i1", 32)),
    _block("Q8_1", 9, 32, d=_HALF, s=_HALF, qs=("i1", 32)),
    _block("Q2_K", 10, 256, scales=_bytes(16), qs=_bytes(64), d=_HALF, dmin=_HALF),
    _block("Q3_K", 11, 256, hmask=_bytes(32), qs=_bytes(64), scales=_bytes(12), d=_HALF),
    _block("Q4_K", 12, 256, d=_HALF, dmin=_HALF, scales=_bytes(12), qs=_bytes(128)),
    _block("Q5_K", 13, 256, d=_HALF, dmin=_HALF, scales=_bytes(12), qh=_bytes(32), qs=_bytes(128)),
    _block("Q6_K", 14, 256, ql=_bytes(128), qh=_bytes(64), scales=("i1", 16), d=_HALF),
    _block("Q8_K", 15, 256, d="<f4", qs=("i1", 256), bsums=("<i2", 16)),
    _block("IQ1_S", 19, 256, d=_HALF, qs=_bytes(32), qh=("<u2", 8)),
    _block("IQ1_M", 29, 256, qs=_bytes(32), qh=_bytes(16), scales=("<u2", 4)),
    _block("IQ2_XXS", 16, 256, d=_HALF, qs=("<u4", 16)),
    _block("IQ2_XS", 17, 256, d=_HALF, qs=("<u2", 32), scales=_bytes(8)),
    _block("IQ2_S", 22, 256, d=_HALF, qs=_bytes(32), signs=_bytes(32), qh=_bytes(8), scales=_bytes(8)),
    _block("IQ3_XXS", 18, 256, d=_HALF, qs=_bytes(64), scales_and_signs=("<u4", 8)),
    _block("IQ3_S", 21, 256, d=_HALF, qs=_bytes(64), qh=_bytes(8), signs=_bytes(32), scales=_bytes(4)),
    _block("IQ4_NL", 20, 32, d=_HALF, qs=_bytes(16)),
    _block("IQ4_XS", 23, 256, d=_HALF, scales_h="<u2", scales_l=_bytes(4), qs=_bytes(128)),
    _block("TQ1_0", 34, 256, qs=_bytes(48), qh=_bytes(4), d=_HALF),
    _block("TQ2_0", 35, 256, qs=_bytes(64), d=_HALF),
    _block("MXFP4", 39, 32, e="u1", qs=_bytes(16)),
    _block("NVFP4", 40, 64, d=_bytes(4), qs=_bytes(32)),
    _block("Q1_0", 41, 128, d=_HALF, qs=_bytes(16)),
    _block("Q2_0", 42, 64, d=_HALF, qs=_bytes(16)),
)

ALL_TYPES = PLAIN_TYPES + QUANTIZED_TYPES
TYPES_BY_ID = {ggml_type.id: ggml_type for ggml_type in ALL_TYPES}
TYPES_BY_NAME = {ggml_type.name: ggml_type for ggml_type in ALL_TYPES}


def type_named(name: str) -> GGMLType:
    """Look a type up in any letter case."""
    try:
        return TYPES_BY_NAME[str(name).upper()]
    except KeyError:
        raise UnsupportedError(
            f"{name!r} is not a tensor type that quantkit knows (recipes such as Q4_K_M are mixes of "
            f"types). Use one of: {', '.join(TYPES_BY_NAME)}."
        ) from None
