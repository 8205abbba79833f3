"""A model's weights by name: the file's tensors, and matrices that an architecture derives from them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError
from quantkit.format import GGUFFile
from quantkit.graph.derived import DerivedTensor, source_of, tensor_of
from quantkit.reference.decode import decode
from quantkit.reference.types import GGMLType


@dataclass(frozen=True)
class Weight:
    data: NDArray[np.uint8]
    """[rows, row_bytes]. Experts and heads lie one under another."""
    ggml_type: GGMLType
    release: Callable[[int], None] | None = None
    """Lets that many leading bytes leave memory; they can still be read."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), self.ggml_type.columns(self.data.shape[1])

    def decoded(self) -> NDArray[np.float32]:
        return decode(self.data, self.ggml_type)


@dataclass(frozen=True)
class Form:
    """What the headers say of a weight."""

    ggml_type: GGMLType
    rows: int
    columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def nbytes(self) -> int:
        return self.rows * self.ggml_type.row_bytes(self.columns)


class Weights:
    """The file's weights and those derived from them, but for any that were replaced.

    Only `read` touches the file's data.
    """

    def __init__(self, file: GGUFFile) -> None:
        self.file = file
        self._replaced: dict[str, Weight] = {}
        self._forms: dict[str, Form] = {}  # planning asks for each many times

    def form(self, name: str) -> Form:
        if name not in self._forms:
            self._forms[name] = self._form(name)
        return self._forms[name]

    def _form(self, name: str) -> Form:
        tensor = tensor_of(self.file, name)
        *rows, columns = tensor.shape or (1,)
        ggml_type = self.read(name).ggml_type if source_of(name) in self._replaced else tensor.ggml_type
        return Form(ggml_type, math.prod(rows), columns)

    def read(self, name: str) -> Weight:
        """A derived weight is made anew at each call."""
        tensor, other = tensor_of(self.file, name), self._replaced.get(source_of(name))
        if other and isinstance(tensor, DerivedTensor):
            data, ggml_type = tensor.made_from(other.data, other.ggml_type)
            return Weight(_flat(data), ggml_type)
        return other or Weight(_flat(tensor.data), tensor.ggml_type, lambda stop: tensor.release(0, stop))

    def replace(self, name: str, weight: Weight) -> None:
        if name not in self.file.tensors or weight.shape != self.form(name).shape:
            raise ArgumentError(
                f"The model has no tensor {name} of shape {weight.shape}. Check name and shape."
            )
        self._replaced[name] = weight
        self._forms.clear()


def _flat(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return data.reshape(-1, data.shape[-1])
