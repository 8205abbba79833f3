"""What a rule works with. A rule computes its node, and gives with the result the way back from it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from quantkit.graph import Node
from quantkit.quantizer.encoders import Floats
from quantkit.quantizer.gradients.matrices import Indices, Matrices
from quantkit.runtime.cache.step import Step

Values: TypeAlias = Mapping[Node, Floats]
Gradients: TypeAlias = Iterable[tuple[Node | None, Floats]]
"""Of a node's inputs, of which an absent one is None. Nobody may write to these arrays."""
Derived: TypeAlias = tuple[Floats, Callable[[Floats], Gradients]]


@dataclass(frozen=True)
class Product:
    """`y = x @ weight.T` for some rows of a chunk, and the loss's gradient with respect to y."""

    weight: str
    member: int
    """The expert or head."""
    chunk: int
    rows: Indices
    x: Floats | None
    """None for the lookup of an embedding."""
    y: Floats
    gradient: Floats


@dataclass(frozen=True)
class Observer:
    """It is called on the caller's thread, and must not change the arrays."""

    product: Callable[[Product], None] = lambda product: None
    vector: Callable[[str, Floats], None] = lambda name, gradient: None


@dataclass(frozen=True)
class Pass:
    """Of one sequence from its start. The head may take just some of its rows."""

    matrices: Matrices
    observer: Observer
    chunk: int
    step: Step

    def show(
        self, weight: str, member: int, rows: Indices | slice, x: Floats | None, y: Floats, gradient: Floats
    ) -> None:
        self.observer.product(Product(weight, member, self.chunk, self.step.positions[rows], x, y, gradient))

    def heads(self, values: Floats, count: int) -> Floats:
        """[rows, count, size], with a Vector's row repeated."""
        rows = len(self.step.tokens)
        return np.broadcast_to(values, (rows, values.shape[1])).reshape(rows, count, -1)


def summed_to(gradient: Floats, shape: tuple[int, ...]) -> Floats:
    """The way back from broadcasting."""
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1 < gradient.shape[axis])
    return gradient.sum(axes, keepdims=True) if axes else gradient
