"""Weights that no file holds as nodes need them. The name is the recipe, and the data is made at load.

`SOURCE[HEADS,FIRST:STOP]` is those rows of each head of a matrix, and `.T` after it transposes each head.
`prism.hadamard.signs.WIDTH` is that row of the signs in a rotated file's metadata.
"""

import math
import re

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import FormatError
from quantkit.format import GGUFFile
from quantkit.format.tensor import MadeTensor, Tensor
from quantkit.reference.decode import decode
from quantkit.reference.operations import nearest_q8_0
from quantkit.reference.types import GGMLType, type_named

SIGNS = "prism.hadamard.signs."
_RECIPE = re.compile(r"(.+)\[(\d+),(\d+):(\d+)\](\.T)?")


def head_rows(source: str, heads: int, rows: range, *, transposed: bool = False) -> str:
    return f"{source}[{heads},{rows.start}:{rows.stop}]{'.T' * transposed}"


def source_of(name: str) -> str:
    """The file's tensor that a weight is, or is made from."""
    return recipe[1] if (recipe := _RECIPE.fullmatch(name)) else name


def tensor_of(file: GGUFFile, name: str) -> "Tensor | DerivedTensor":
    """Any weight that a node names. Only its `data` reads the file's."""
    if name.startswith(SIGNS):
        width = int(name.removeprefix(SIGNS))
        return MadeTensor(name, (width,), lambda: sign_rows(file)[width])
    source = file.tensors[source_of(name)]
    return source if source.name == name else DerivedTensor(name, source)


def sign_rows(file: GGUFFile) -> dict[int, NDArray[np.float32]]:
    """By their widths."""
    widths, signs = (file.get(f"prism.hadamard.sign_{key}", list) for key in ("widths", "values"))
    are_counts = all(type(width) is int and width > 0 for width in widths) and len(set(widths)) == len(widths)
    if not (widths and are_counts and sum(widths) == len(signs) == signs.count(1) + signs.count(-1)):
        raise FormatError(
            f"{file.path} is damaged: prism.hadamard.sign_values should have one row of 1 and -1 for each of "
            "the sign_widths. Download or convert it again."
        )
    return dict(zip(widths, np.split(np.array(signs, np.float32), np.cumsum(widths)[:-1]), strict=True))


class DerivedTensor:
    """Offers what a Tensor does. Its data is anonymous memory, made anew at each use of `data`."""

    def __init__(self, name: str, source: Tensor) -> None:
        recipe = _RECIPE.fullmatch(name)
        assert recipe
        self.name, self._source = name, source
        heads, first, stop = map(int, recipe.group(2, 3, 4))
        self._rows, self._transposed = slice(first, stop), bool(recipe[5])
        sizes = (stop - first, source.shape[-1])
        self.shape = (heads, *(sizes[::-1] if self._transposed else sizes))
        self.size = math.prod(self.shape)
        self.ggml_type = self._type_from(source.ggml_type)
        self.type = self.ggml_type.name
        self.nbytes = self.ggml_type.row_bytes(self.size)

    def _type_from(self, stored: GGMLType) -> GGMLType:
        """Blocks run along a row, so a transposed matrix needs new ones."""
        if not (self._transposed and stored.is_quantized):
            return stored
        return type_named("F32" if self.shape[-1] % 32 else "Q8_0")

    @property
    def data(self) -> NDArray[np.uint8]:
        data, _ = self.made_from(self._source.data, self._source.ggml_type)
        self._source.release()
        return data

    def made_from(self, data: NDArray[np.uint8], stored: GGMLType) -> tuple[NDArray[np.uint8], GGMLType]:
        """The data [heads, rows, row_bytes] and its type, were the source to hold `data`."""
        heads, ggml_type = (
            data.reshape(self.shape[0], -1, data.shape[-1])[:, self._rows],
            self._type_from(stored),
        )
        if not self._transposed:
            return heads.copy(), ggml_type
        out = np.empty((*self.shape[:2], ggml_type.row_bytes(self.shape[2])), np.uint8)
        for turned, head in zip(out, heads, strict=True):
            values = (decode(head, stored) if stored.is_quantized else head.view(stored.layout)).T.copy()
            turned[:] = nearest_q8_0(values) if ggml_type.is_quantized else values.view(np.uint8)
        return out, ggml_type

    def release(self, start_byte: int = 0, stop_byte: int | None = None) -> None:
        """Nothing of it is mapped."""
