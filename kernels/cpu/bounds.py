"""Which activations are rounded with a step that bounds their sums. This imports no compiler, for planning.

AVX2 adds products in 16 bits, and a widening costs as much as a product. Wide codes would overflow after one
word or two if all activations could be 127 at once, which they rarely are. So for those types a block's step
grows, where it must, until the two limits below hold. That is still finer than one step for 256 values.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu.compiler.memory import quantized_rows
from quantkit.reference.types import GGMLType

PAIR_SUM = 135
"""Of two neighbouring codes, in magnitude."""
FOUR_MAGNITUDES = 254
"""Of the codes 0, 1, 4 and 5 of each eight, or of the others: those that meet in a 16-bit lane."""
BOUNDED = np.uint32
"""The dtype that marks such rows for the kernels that write and read them. Only plain AVX2 heeds it."""

# IQ4_NL and Q8_0 would gain too, but llama.cpp gives them a step for each 32.
_TYPES = {"IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ4_XS"}


def wants_bounds(ggml_type: GGMLType) -> bool:
    return ggml_type.name.split()[0] in _TYPES  # recoded or not


def _bounded_rows(rows: int, width: int) -> NDArray[Any]:
    return quantized_rows(rows, width).view(BOUNDED)


def rows_for(types: Iterable[GGMLType]) -> Callable[[int, int], NDArray[Any]]:
    """What makes the quantized rows that matrices of these types share."""
    return _bounded_rows if any(map(wants_bounds, types)) else quantized_rows
