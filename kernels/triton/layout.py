"""What the kernels are told of a type. It all comes from `reference/`, so their source states none of it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.gpu.matrix import chunk_values
from quantkit.reference.codebooks import FP4_LEVELS, IQ4_LEVELS, MXFP4_SCALES, NVFP4_SCALES, grid
from quantkit.reference.types import GGMLType

PART_VALUES = 32
"""A thread unpacks this many values of one row at a time."""

_SCALE_TABLES = {"MXFP4": MXFP4_SCALES, "NVFP4": NVFP4_SCALES}


class BlockLayout:
    """The kernels' constant `T`. Each field of the block is an attribute, whose value is its byte offset."""

    def __init__(self, ggml_type: GGMLType) -> None:
        self.name = ggml_type.name
        self.chunk_bytes = ggml_type.row_bytes(chunk_values(ggml_type))
        self.parts = chunk_values(ggml_type) // PART_VALUES
        # Where a part is a whole block, the chunk's second block starts at this byte. Otherwise 0.
        self.second_block = ggml_type.block_bytes if ggml_type.block_size == PART_VALUES else 0
        levels = FP4_LEVELS if ggml_type.name in _SCALE_TABLES else IQ4_LEVELS
        words = (levels.view(np.uint8) ^ 128).view(np.uint32).tolist()
        self.levels_0, self.levels_4, self.levels_8, self.levels_12 = words
        vars(self).update({name: field[1] for name, field in (ggml_type.layout.fields or {}).items()})

    def __repr__(self) -> str:
        return self.name  # Triton puts it in the names of functions


def lookup_table(ggml_type: GGMLType) -> NDArray[Any] | None:
    """What the type's unpack function reads from device memory."""
    if ggml_type.name.startswith(("IQ1", "IQ2", "IQ3")):
        return grid(ggml_type.name)
    return _SCALE_TABLES.get(ggml_type.name)
