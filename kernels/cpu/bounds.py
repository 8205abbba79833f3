"""Which activations are rounded with a step that bounds their sums. This imports no compiler, for planning.

AVX2 adds products in 16 bits, and a widening costs as much as a product. Wide codes would overflow after one
word or two if all activations could be 127 at once, which they rarely are. So for those types a block's step
grows, where it must, until its bounds hold. Real activations have outliers, so this is still finer than
llama.cpp's one step for 256 values. Other paths need no bounds, and ignore them.

AMX does take one step for 256 values, if llama.cpp does so for every matrix that reads them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu.compiler.memory import quantized_rows, super_block_rows
from quantkit.reference.types import GGMLType


@dataclass(frozen=True)
class Bounds:
    pair: int
    """On the magnitude of the sum of two neighbouring codes."""
    eight: int
    """On the summed magnitudes of every other pair of 16 codes: those that meet in a 16-bit lane."""
    zero: int
    """The zero point of the types that want these bounds. Sums of codes are stored times it."""
    mark: np.dtype[Any]
    """The dtype that such rows are given, which tells the kernels that write and read them."""

    def rows(self, rows: int, width: int) -> NDArray[Any]:
        return quantized_rows(rows, width).view(self.mark)


UNBOUNDED = Bounds(2 * 127, 8 * 127, 1, np.dtype(np.int32))
LOOSE = Bounds(2 * 127, 508, 64, np.dtype(np.float32))
TIGHT = Bounds(135, 252, 128, np.dtype(np.uint32))
BY_MARK = {bounds.mark: bounds for bounds in (UNBOUNDED, LOOSE, TIGHT)}

# IQ4_NL and Q8_0 would gain too, but llama.cpp gives them a step for each 32.
_WANTED = {**dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS"), LOOSE), "IQ4_XS": TIGHT}


def has_steps(ggml_type: GGMLType) -> bool:
    """Whether a super-block's groups are scaled by small integers: `Coding.is_stepped`."""
    name = ggml_type.name
    return name.startswith(("IQ1", "IQ2", "IQ3", "IQ4_XS")) or (name.endswith("_K") and name != "Q8_K")


def rows_for(types: Sequence[GGMLType], *, for_amx: bool = False) -> Callable[[int, int], NDArray[Any]]:
    """What makes the quantized rows that matrices of these types share, recoded or not."""
    if for_amx and all(has_steps(ggml_type) for ggml_type in types if ggml_type.is_quantized):
        return super_block_rows
    wanted = (_WANTED.get(ggml_type.name.split()[0], UNBOUNDED) for ggml_type in types)
    return min(wanted, key=lambda bounds: bounds.eight).rows
