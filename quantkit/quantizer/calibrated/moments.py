"""Second moments of what a layer's matrices multiply."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantkit.quantizer.calibrated.algebra import ALONE, Workers
from quantkit.quantizer.calibrated.layers import Layer, Watched
from quantkit.runtime import graph
from quantkit.runtime.derived import source_of
from quantkit.runtime.device import Floats
from quantkit.runtime.graph import Node
from quantkit.runtime.reference_device import route

_K = lambda n, d: float(os.environ.get(n, d))
_LEAST_SHRINKAGE = _K("LEAST", 0.01)
_SHRINKAGE = _K("SHRINK", 0.5)
"""Times columns over samples: how far chance correlations are discounted."""
_FLOOR = _K("FLOOR", 0.01)
"""Of the median column's energy. It protects columns that the text leaves idle."""
_EMBEDDING_FLOOR = _K("TIED", 0.1)
"""A head that is also the embedding is read in every direction, however little the head needs it."""
_PRIOR = _K("PRIOR", 0.5)
"""The samples, for each column, that the moments of all tokens count as in an expert's."""


@dataclass(frozen=True)
class Sums:
    products: Floats
    """[columns, columns], summed over weighted samples."""
    samples: float
    """How many equal samples would be worth as much."""

    @property
    def size(self) -> float:
        return float(np.trace(self.products, dtype=np.float64)) / len(self.products)

    def regularised(self, is_embedding: bool = False) -> Floats:
        """Positive definite whatever the samples, and divided by `size`."""
        if not self.size > 1e-30:
            return np.eye(len(self.products), dtype=np.float32)
        moments = self.products / np.float32(self.size)
        energies = np.diagonal(moments)
        shrinkage = _LEAST_SHRINKAGE + _SHRINKAGE * len(moments) / max(self.samples, 1)
        least = (_EMBEDDING_FLOOR if is_embedding else _FLOOR) * max(float(np.median(energies)), 1e-3)
        np.fill_diagonal(moments, (energies + least) * (1 + shrinkage))
        return moments


class Total:
    """Adds up samples as they come."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._products: Floats | None = None
        self._weights = self._squares = 0.0

    def add(self, x: Floats, factors: Floats | None = None) -> None:
        """`factors` is [samples, 1], and scales each."""
        products = self._workers.gram(x if factors is None else x * factors)
        self._products = products if self._products is None else self._products + products
        weights = np.ones(len(x)) if factors is None else np.square(factors, dtype=np.float64)
        self._weights += float(weights.sum())
        self._squares += float(np.square(weights).sum())

    def sums(self) -> Sums:
        assert self._products is not None
        return Sums(self._products, self._weights**2 / (self._squares or 1.0))


def sums_of(x: Floats, factors: Floats | None = None, workers: Workers = ALONE) -> Sums:
    total = Total(workers)
    total.add(x, factors)
    return total.sums()


def output_error(misses: Floats, moments: Floats) -> float:
    """The mean square that these changes to a matrix's rows make in its output."""
    return float((misses @ moments * misses).sum(dtype=np.float64))


def per_norm(hidden: Floats) -> Floats:
    """[tokens, 1]. Whatever reads a hidden state norms it first, so an error in it counts by this factor."""
    squares: Floats = np.einsum("tc,tc->t", hidden, hidden)[:, None]
    return 1 / np.sqrt(squares + np.float32(1e-12))


@dataclass(frozen=True)
class Shared:
    """Plain matrices with one input."""

    x: Node
    names: list[str]
    writer: graph.Matmul | None
    """Its node, if there is one matrix and that adds to the hidden state."""


@dataclass(frozen=True)
class Inputs:
    shared: list[Shared]
    """In the order in which they run."""
    stacks: list[graph.Experts | graph.HeadMatmul]

    @classmethod
    def of(cls, layer: Layer, wanted: Collection[str]) -> "Inputs":
        readers: dict[Node, dict[str, Node]] = {}
        stacks: list[graph.Experts | graph.HeadMatmul] = []
        for node in layer.recording.nodes:
            if not any(source_of(name) in wanted for name in node.weights):
                continue
            match node:
                case graph.Matmul():
                    readers.setdefault(node.x, {})[node.weight] = node
                case graph.Experts():
                    stacks.append(node)
                case graph.HeadMatmul() if source_of(node.weight) == node.weight:
                    stacks.append(node)
                case graph.HeadMatmul(x=graph.Attention(k=graph.Join(front=latent))):
                    # The file's one matrix for keys and values multiplies the latent.
                    readers[latent] = {source_of(node.weight): node}
        return cls(
            [Shared(x, list(nodes), _writer(list(nodes.values()))) for x, nodes in readers.items()], stacks
        )


def _writer(nodes: Sequence[Node]) -> graph.Matmul | None:
    match nodes:
        case [graph.Matmul(addend=Node() as addend) as node] if not isinstance(addend, graph.Vector):
            return node
    return None


class Stack:
    """The inputs of experts or heads. Their moments are made one at a time, since all would take more room."""

    def __init__(self, node: graph.Experts | graph.HeadMatmul, layer: Layer, tokens: int) -> None:
        self._node, self._filled = node, 0
        self._x = np.empty((tokens, node.x.width), np.float32)
        self.watched: list[Watched] = [node.x]
        if isinstance(node, graph.HeadMatmul):
            self.count, self.sharers = node.heads, [[node.weight]]
            return
        self.count, self.sharers = node.router.experts, [[node.gate, node.up], [node.down]]
        self.watched += [node.logits, node.down, node]
        self._bias = layer.vector(node.bias.weight) if node.bias else None
        self._inner = np.empty((tokens, node.router.used, node.inner_width), np.float32)
        self._chosen: NDArray[np.intp] = np.empty((tokens, node.router.used), np.intp)
        self._factors = np.empty((tokens, node.router.used, 1), np.float32)

    def add(self, x: Floats, *routed: Floats) -> None:
        """Takes the rows of `watched`."""
        rows = slice(self._filled, self._filled + len(x))
        self._x[rows], self._filled = x, rows.stop
        if isinstance(self._node, graph.Experts):
            logits, inner, output = routed
            self._chosen[rows], shares = route(self._node.router, logits, self._bias)
            self._inner[rows] = inner.reshape(self._inner[rows].shape)
            self._factors[rows, :, 0] = shares ** _K("POWER", 1) * per_norm(output)

    def finish(self, workers: Workers) -> None:
        if isinstance(self._node, graph.Experts):
            self._pooled = sums_of(self._x, workers=workers)

    def busy_members(self, count: int) -> list[int]:
        """Typical of those that most of the tokens meet."""
        uses = np.ones(self.count)
        if isinstance(self._node, graph.Experts):
            uses = np.bincount(self._chosen.ravel(), np.square(self._factors).ravel(), self.count)
        ranking = np.argsort(uses, kind="stable")
        places = np.searchsorted(np.cumsum(uses[ranking]), (np.arange(count) + 0.5) / count * uses.sum())
        return sorted(set(ranking[places].tolist()))

    def sums(self, index: int, which: int) -> Sums:
        """For that expert or head, of the input of `sharers[which]`."""
        if isinstance(self._node, graph.HeadMatmul):
            return sums_of(self._x.reshape(len(self._x), self.count, -1)[:, index, : self._node.columns])
        tokens, ranks = np.nonzero(self._chosen == index)
        if which:  # an expert's inner values are its own, so the others' tell nothing about them
            return sums_of(self._inner[tokens, ranks], self._factors[tokens, ranks])
        own, pooled = sums_of(self._x[tokens], self._factors[tokens, ranks]), self._pooled
        if not own.size or not pooled.size:
            return pooled
        prior = _PRIOR * len(own.products)
        products = own.products + pooled.products * np.float32(own.size / pooled.size * prior / own.samples)
        return Sums(products, min(own.samples + 2 * prior, pooled.samples))
