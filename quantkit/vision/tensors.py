"""A projector's tensors under the names and in the shapes that its graph reads. The file does not change."""

import copy
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantkit.format import GGUFFile, Tensor
from quantkit.format.tensor import MadeTensor
from quantkit.reference.decode import decode

Floats: TypeAlias = NDArray[np.float32]


def values_of(tensor: Tensor) -> Floats:
    return decode(tensor.data, tensor.ggml_type)


def reordered(tensor: Tensor, order: NDArray[np.int64]) -> Tensor:
    """A matrix's rows, which keep their type, or a vector's values."""
    if len(tensor.shape) == 1:
        return MadeTensor(tensor.name, tensor.shape, lambda: values_of(tensor)[order])
    return MadeTensor(tensor.name, tensor.shape, lambda: tensor.data[order], tensor.type)


def view_of(file: GGUFFile, rename: Callable[[str], str | None]) -> GGUFFile:
    """With a table of tensors of its own, which lacks those that get no name."""
    view = copy.copy(file)
    view.tensors = {}
    for old, tensor in file.tensors.items():
        if name := rename(old):
            view.tensors[name] = copy.copy(tensor)
            view.tensors[name].name = name
    return view
