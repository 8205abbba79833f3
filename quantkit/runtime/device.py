"""What a place that runs layers must offer: it owns their weights and KV cache, and compiles their nodes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError
from quantkit.format import GGUFFile
from quantkit.reference.decode import decode
from quantkit.reference.types import GGMLType
from quantkit.runtime.graph import Node
from quantkit.runtime.step import Step

Floats: TypeAlias = NDArray[np.float32]
Taps: TypeAlias = Mapping[str, Callable[[Floats], None]]
"""By weight name, functions that are shown that matmul's input. They must copy what they keep."""


@dataclass(frozen=True)
class Weight:
    data: NDArray[np.uint8]
    """[rows, row_bytes]"""
    ggml_type: GGMLType
    release: Callable[[int], None] | None = None
    """Lets that many leading bytes leave memory; they can still be read."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), self.ggml_type.columns(self.data.shape[1])

    def decoded(self) -> Floats:
        return decode(self.data, self.ggml_type)


class Segment(Protocol):
    def run(self, step: Step, hidden: Floats | None) -> Floats:
        """Give the last node's rows, in an array that the caller owns."""


class Device(ABC):
    def __init__(self, file: GGUFFile, page_count: int) -> None:
        self.page_count = page_count
        self.revision = 0
        """Rises when a weight is replaced, which outdates the segments compiled before."""
        self._file = file
        self._replaced: dict[str, Weight] = {}

    @abstractmethod
    def compile(self, nodes: list[Node], taps: Taps) -> Segment:
        """Load the weights that `nodes` name, unless they are loaded already, and record how to run them."""

    def weight(self, name: str) -> Weight:
        if name in self._replaced:
            return self._replaced[name]
        tensor = self._file.tensors[name]
        data = tensor.data
        return Weight(
            data.reshape(-1, data.shape[-1]), tensor.ggml_type, lambda stop: tensor.release(0, stop)
        )

    def replace_weight(self, name: str, weight: Weight) -> None:
        """Use other values, of any type, from the next step on. The file does not change."""
        if name not in self._file.tensors or weight.shape != self.weight(name).shape:
            raise ArgumentError(
                f"The model has no tensor {name} of shape {weight.shape}. Check name and shape."
            )
        self._replaced[name] = weight
        self.revision += 1
