"""Several residual streams side by side in a row, from which a branch reads and to which it writes back."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

from quantkit.graph.nodes import Elementwise, Node, Vector
from quantkit.reference.formulas import Formula, Read, sigmoid

MAX_STREAMS = 8  # real models have 4, and kernels hold a square of them in registers


@dataclass(frozen=True, eq=False, repr=False)
class StreamWeights(Node):
    """How a branch mixes n streams: n weights to read with, n to write with, and [source, target] to carry.

    The logits are `matrix` times x, normed without a gain; times the part's `scale`, plus `base`. Reading is
    their sigmoid plus `floor`, writing is twice the sigmoid, and carrying is balanced by Sinkhorn's method.
    It is no Matmul, since a matrix of so few and long rows has to be cut the other way to be shared out.
    """

    x: Node
    matrix: Vector
    scale: Vector
    base: Vector
    streams: int
    iterations: int
    floor: float
    epsilon: float


def _sum(terms: Iterable[Formula]) -> Formula:
    return reduce(operator.add, terms)


def _stream(operand: int, index: int, size: int) -> Formula:
    return Read(operand, 0, 1, index * size)


def repeated(x: Node, streams: int) -> Node:
    return Elementwise(streams * x.width, (x,), _stream(0, 0, x.width), streams)


def averaged(x: Node, streams: int, gates: Node | None = None) -> Node:
    """Each value may first be multiplied by the sigmoid of its gate."""
    size = x.width // streams
    terms = (
        _stream(0, index, size) * sigmoid(_stream(1, index, size)) if gates else _stream(0, index, size)
        for index in range(streams)
    )
    return Elementwise(size, (x, gates) if gates else (x,), _sum(terms) * (1 / streams))


def weighted(x: Node, weights: Node) -> Node:
    """The sum of the streams, each times its weight."""
    size = x.width // weights.width
    terms = (_stream(0, index, size) * Read(1, 0, 0, index) for index in range(weights.width))
    return Elementwise(size, (x, weights), _sum(terms))


def written(x: Node, branch: Node, weights: Node, carry: Node | None = None) -> Node:
    """Each stream gains its weight times the branch. With `carry`, it first becomes a mix of them all."""
    streams, size = weights.width, branch.width
    gain = _stream(1, 0, size) * Read(2, 1, 0)
    if carry is None:
        return Elementwise(x.width, (x, branch, weights), Read(0) + gain, streams)
    mix = _sum(_stream(0, index, size) * Read(3, 1, 0, index * streams) for index in range(streams))
    return Elementwise(x.width, (x, branch, weights, carry), mix + gain, streams)
