"""Finds what a layer's matrices multiply, and gathers it as the layer runs."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from quantkit import graph
from quantkit.graph import Node
from quantkit.graph.derived import source_of
from quantkit.quantizer.algebra import Workers
from quantkit.quantizer.calibrated.hessian import Sums, per_norm, thinned
from quantkit.quantizer.calibrated.layers import Layer, Tokens, Watched
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.devices.reference.experts import route

_BATCH_TOKENS = 2048
_PRIOR = 0.5
"""The samples, for each column, that the moments of all tokens count as in an expert's."""
_ENOUGH, _ENOUGH_TO_CORRECT = 4, 16
"""The most samples, for each column, that an expert's moments are made of."""


def _per_larger_norm(hidden: Floats, goal: Floats | None) -> Floats:
    """A sink for attention is a thousand times the usual size. Missing one must not outweigh all samples."""
    return per_norm(hidden) if goal is None else np.minimum(per_norm(hidden), 2 * per_norm(goal))


class Input(ABC):
    """Of the matrices `names`. Each is a stack of `members` experts or heads, or has one member."""

    def __init__(self, names: list[str], watched: list[Watched], workers: Workers, members: int = 1) -> None:
        self.names, self.watched, self.members, self._workers = names, watched, members, workers
        self.writer: graph.Matmul | graph.Experts | None = None
        """The node, if there is one matrix and that adds to the hidden state."""

    @abstractmethod
    def add(self, rows: Sequence[Floats], goal: Floats | None) -> None:
        """Takes the rows of `watched`, and what the writer should have given."""

    @abstractmethod
    def sums(self, member: int) -> Sums: ...

    def uses(self) -> NDArray[np.float64]:
        """How much each member matters."""
        return np.ones(self.members)


class _Plain(Input):
    def __init__(self, x: Node, readers: dict[str, Node], workers: Workers) -> None:
        super().__init__(list(readers), [x], workers)
        self._sums, self._scale = Sums(x.width, workers), 1.0
        match list(readers.values()):
            case [graph.Matmul(addend=Node() as addend) as node] if not isinstance(addend, graph.Vector):
                self.writer, self._scale = node, node.scale
                self.watched.append(node)

    def add(self, rows: Sequence[Floats], goal: Floats | None) -> None:
        factors = _per_larger_norm(rows[1], goal) if self.writer else None
        gaps = None if goal is None else (goal - rows[1]) / np.float32(self._scale)
        self._sums.add(rows[0], factors, gaps)

    def sums(self, member: int) -> Sums:
        return self._sums


class _Heads(Input):
    def __init__(self, node: graph.HeadMatmul, workers: Workers) -> None:
        super().__init__([node.weight], [node.x], workers, node.heads)
        self._sums, self._columns = [Sums(node.columns) for _ in range(node.heads)], node.columns

    def add(self, rows: Sequence[Floats], goal: Floats | None) -> None:
        x = rows[0].reshape(len(rows[0]), self.members, -1)[..., : self._columns]
        self._workers.map(lambda h: self._sums[h].add(x[:, h]), range(self.members))

    def sums(self, member: int) -> Sums:
        return self._sums[member]


class _Experts(Input):
    """Keeps the samples and makes one expert's moments at a time, since all would take more room."""

    def __init__(self, node: graph.Experts, layer: Layer, workers: Workers, is_down: bool) -> None:
        names, x = ([node.down], node.down) if is_down else (list(node.projections), node.x)
        super().__init__(names, [x, node.logits, node if is_down else node.addend or node.x], workers)
        self.members, self.writer = node.router.experts, node if is_down and node.addend else None
        self._router, self._bias = node.router, None
        if isinstance(node.bias, graph.Vector):
            self._bias = layer.vector(node.bias.weight)
        elif node.bias:
            self.watched.append(node.bias)
        self._columns = node.inner_width if is_down else node.x.width
        # An expert's inner values are its own, so only its input has something to learn from the others'.
        self._pooled = None if is_down else Sums(node.x.width, workers)
        self._batches: list[tuple[NDArray[np.intp], Floats, Floats, Floats | None]] = []

    def add(self, rows: Sequence[Floats], goal: Floats | None) -> None:
        x, logits, hidden, *biases = rows
        chosen, shares = route(self._router, logits, biases[0] if biases else self._bias)
        factors, x = shares * _per_larger_norm(hidden, goal), x.reshape(len(logits), -1, self._columns)
        if self._pooled:
            self._pooled.add(x[:, 0])
        else:  # a few large samples must not rule the moments
            factors *= np.sqrt(per_norm(x.reshape(-1, self._columns))).reshape(factors.shape)
        # If each of a token's experts closes this, their weighted sum closes the whole gap.
        gaps = None if goal is None else (goal - hidden) / np.maximum(shares.sum(axis=1, keepdims=True), 1e-6)
        self._batches.append((chosen, x, factors.astype(np.float32), gaps))

    def sums(self, member: int) -> Sums:
        sums, parts = Sums(self._columns), []
        own = [factors[chosen == member] for chosen, _, factors, _ in self._batches]
        most = (_ENOUGH_TO_CORRECT if self.writer else _ENOUGH) * self._columns
        own = np.split(thinned(np.concatenate(own), most), np.cumsum(list(map(len, own[:-1])), dtype=int))
        for number, ((chosen, x, _, gaps), factors) in enumerate(zip(self._batches, own, strict=True), 1):
            tokens, ranks = np.argwhere(chosen == member)[factors != 0].T
            part = [x[tokens, ranks % x.shape[1]], factors[factors != 0, None]]
            parts.append(part if gaps is None else [*part, gaps[tokens]])
            # Enough at a time for quick products, but not all: each thread has its own copy.
            if sum(len(part[0]) for part in parts) >= (_BATCH_TOKENS if number < len(self._batches) else 1):
                sums.add(*map(np.concatenate, zip(*parts, strict=True)))
                parts = []
        if self._pooled:
            sums.lean_on(self._pooled, _PRIOR * self._columns)
        return sums

    def uses(self) -> NDArray[np.float64]:
        uses = np.zeros(self.members)
        for chosen, _, factors, *_ in self._batches:
            uses += np.bincount(chosen.ravel(), np.square(factors).ravel(), self.members)
        return uses


def inputs_of(layer: Layer, wanted: Collection[str], workers: Workers) -> list[Input]:
    """In the order in which they run."""
    readers: dict[Node, dict[str, Node]] = {}
    found: list[Node | Input] = []

    def note(x: Node, node: Node, name: str) -> None:
        if x not in readers:
            found.append(x)
        readers.setdefault(x, {})[name] = node

    for node in layer.recording.nodes:
        if not any(source_of(name) in wanted for name in node.weights):
            continue
        match node:
            case graph.Matmul():
                note(node.x, node, node.weight)
            case graph.Experts():
                found += [_Experts(node, layer, workers, is_down) for is_down in (False, True)]
            case graph.HeadMatmul() if source_of(node.weight) == node.weight:
                found.append(_Heads(node, workers))
            case graph.HeadMatmul(x=graph.Attention(k=graph.Join(front=latent))):
                note(latent, node, source_of(node.weight))  # the file's one matrix for keys and values
    inputs = [_Plain(one, readers[one], workers) if isinstance(one, Node) else one for one in found]
    for one in inputs:
        one.names = [name for name in one.names if name in wanted]
    return [one for one in inputs if one.names]


def gather(
    layer: Layer,
    hidden: Floats,
    inputs: Sequence[Input],
    goal: Floats | None = None,
    advance: bool = False,
    tokens: Tokens | None = None,
) -> None:
    """Run as much of the layer as the inputs need. To `advance` is to replace `hidden` with its output."""
    count, length = hidden.shape[:2]
    seen = layer.watch(
        hidden, [key for one in inputs for key in one.watched] + [layer.output] * advance, tokens
    )
    for first in range(0, count, step := -(-_BATCH_TOKENS // length)):
        batch, own = list(islice(seen, step)), slice(first, first + step)
        rows = map(np.concatenate, zip(*batch, strict=True))
        wanted = None if goal is None else np.concatenate(goal[own])
        for one in inputs:
            one.add(list(islice(rows, len(one.watched))), wanted)
        if advance:
            hidden[own] = next(rows).reshape(hidden[own].shape)
