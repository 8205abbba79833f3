"""The table from node to rule, the simple rules, and the tape that chains them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from quantkit import graph
from quantkit.graph import Node
from quantkit.graph.recording import Recording
from quantkit.quantizer.encoders import Floats
from quantkit.quantizer.gradients.attention import attention
from quantkit.quantizer.gradients.experts import experts
from quantkit.quantizer.gradients.formulas import Expression
from quantkit.quantizer.gradients.matrices import runs_of
from quantkit.quantizer.gradients.passes import Derived, Gradients, Pass, Values, summed_to
from quantkit.quantizer.gradients.recurrent import causal_conv, delta_rule, mamba2
from quantkit.reference import operations

_ALL = slice(None)


def _embedding(run: Pass, node: graph.Embedding, values: Values) -> Derived:
    rows = run.matrices.rows(node.weight, run.step.tokens)

    def back(gradient: Floats) -> Gradients:
        run.show(node.weight, 0, _ALL, None, rows, gradient)
        return ()

    return rows, back


def _vector(run: Pass, node: graph.Vector, values: Values) -> Derived:
    def back(gradient: Floats) -> Gradients:
        run.observer.vector(node.weight, gradient[0])
        return ()

    return run.matrices.rows(node.weight, _ALL).reshape(1, -1), back


def _columns(run: Pass, node: graph.Columns, values: Values) -> Derived:
    margins = (0, 0), (node.first, node.x.width - node.first - node.width)
    return values[node.x][:, node.first :][:, : node.width], lambda g: [(node.x, np.pad(g, margins))]


def _logit_rows(run: Pass, node: graph.LogitRows, values: Values) -> Derived:
    """All rows need logits."""
    return values[node.x], lambda gradient: [(node.x, gradient)]


def _rowwise(run: Pass, node: graph.Rowwise, values: Values) -> Derived:
    operands = [values[each] if isinstance(each, Node) else each for each in node.operands]
    expression = Expression(node.formula, operands, node.width, node.heads)

    def back(gradient: Floats) -> Gradients:
        for index, found in expression.gradients(gradient).items():
            if isinstance(source := node.operands[index], Node):
                yield source, found

    return expression.value(), back


def _join(run: Pass, node: graph.Join, values: Values) -> Derived:
    front, rear = (run.heads(values[each], node.heads) for each in (node.front, node.back))
    rows, size = len(front), front.shape[2]
    skipped = rear.shape[2] + size - node.width // node.heads

    def back(gradient: Floats) -> Gradients:
        heads = run.heads(gradient, node.heads)
        yield node.front, heads[..., :size].reshape(rows, -1)
        yield node.back, np.pad(heads[..., size:], ((0, 0), (0, 0), (skipped, 0))).reshape(rows, -1)

    return np.concatenate([front, rear[..., skipped:]], axis=-1).reshape(rows, -1), back


def _matmul(run: Pass, node: graph.Matmul, values: Values) -> Derived:
    x = values[node.x]
    y = run.matrices.forward(node.weight, x, [len(x)])

    def back(gradient: Floats) -> Gradients:
        own = gradient if node.scale == 1 else gradient * node.scale
        run.show(node.weight, 0, _ALL, x, y, own)
        return [(node.x, run.matrices.backward(node.weight, own, [len(x)])), (node.addend, gradient)]

    out = y if node.scale == 1 else y * node.scale
    return out + values[node.addend] if node.addend else out, back


def _head_matmul(run: Pass, node: graph.HeadMatmul, values: Values) -> Derived:
    heads = run.heads(values[node.x], node.heads)
    rows, counts = len(heads), [len(heads)] * node.heads
    x = heads[..., : node.columns].swapaxes(0, 1).reshape(-1, node.columns)
    y = run.matrices.forward(node.weight, x, counts)

    def by_row(stacked: Floats) -> Floats:
        return stacked.reshape(node.heads, rows, -1).swapaxes(0, 1).reshape(rows, -1)

    def back(gradient: Floats) -> Gradients:
        own = run.heads(gradient, node.heads).swapaxes(0, 1).reshape(y.shape)
        for head, part in runs_of(counts):
            run.show(node.weight, head, _ALL, x[part], y[part], own[part])
        found = run.matrices.backward(node.weight, own, counts)
        yield node.x, by_row(np.pad(found, ((0, 0), (0, heads.shape[2] - node.columns))))

    return by_row(y), back


def _hadamard(run: Pass, node: graph.Hadamard, values: Values) -> Derived:
    x, signs = values[node.x], values[node.signs] if node.signs else np.float32(1)

    def swapped(rows: Floats, heads: tuple[int, int]) -> Floats:
        return rows.reshape(len(x), *heads, -1).swapaxes(1, 2).reshape(x.shape)

    def back(gradient: Floats) -> Gradients:
        yield node.x, swapped(operations.hadamard(gradient, node.block) * signs, node.heads[::-1])

    return operations.hadamard(swapped(x, node.heads) * signs, node.block), back


RULES: dict[type[Node], Callable[[Pass, Any, Values], Derived]] = {
    graph.Embedding: _embedding,
    graph.Vector: _vector,
    graph.Columns: _columns,
    graph.LogitRows: _logit_rows,
    graph.Elementwise: _rowwise,
    graph.RmsNorm: _rowwise,
    graph.Join: _join,
    graph.Matmul: _matmul,
    graph.HeadMatmul: _head_matmul,
    graph.Hadamard: _hadamard,
    graph.Experts: experts,
    graph.Attention: attention,
    graph.CausalConv: causal_conv,
    graph.DeltaRule: delta_rule,
    graph.Mamba2: mamba2,
}


class Tape:
    """Runs a recording, and holds what is needed to go back through it once."""

    def __init__(self, run: Pass, recording: Recording, hidden: Floats | None) -> None:
        self._recording = recording
        self._ways: list[tuple[Node, Callable[[Floats], Gradients]]] = []
        values: dict[Node, Floats] = {x: x.make(run.step, run.matrices.weights) for x in recording.inputs}
        if recording.hidden and hidden is not None:
            values[recording.hidden] = hidden
        for node in recording.nodes:
            values[node], back = RULES[type(node)](run, node, values)
            self._ways.append((node, back))
        self._shapes = {node: value.shape for node, value in values.items()}
        self.output = values[recording.output]

    def back(self, gradient: Floats) -> Floats | None:
        """From the output's gradient to that of the hidden states, if it took any."""
        pending: dict[Node | None, Floats] = {self._recording.output: gradient}
        while self._ways:
            node, back = self._ways.pop()
            for source, found in back(pending.pop(node)) if node in pending else ():
                if source:
                    term = summed_to(found, self._shapes[source])
                    pending[source] = pending[source] + term if source in pending else term
        return pending.get(self._recording.hidden)
