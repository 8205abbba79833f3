"""Routing, and the chosen experts."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from quantkit import graph
from quantkit.reference import formulas, operations
from quantkit.reference.router import LEAST_SUM
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.devices.reference.hadamard import rotated
from quantkit.runtime.devices.reference.heads import heads_of

if TYPE_CHECKING:
    from quantkit.runtime.devices.reference.device import Interpreter


def experts(run: "Interpreter", node: graph.Experts) -> Floats:
    x, bias = run.values[node.x], None if node.bias is None else run.values[node.bias]
    chosen, shares = route(node.router, run.values[node.logits], bias)
    inner = np.empty((*chosen.shape, node.inner_width), np.float32)
    out = np.zeros((len(x), node.width), np.float32)

    def product(inputs: Floats, name: str, expert: int) -> Floats:
        run.show((name, expert), inputs)
        return run.product(inputs, name, expert, node.router.experts)

    def own_row(table: graph.Vector, expert: int) -> Floats:
        return run.values[table][:1].reshape(node.router.experts, -1)[expert : expert + 1]

    for expert in np.unique(chosen).tolist():
        rows, slots = np.nonzero(chosen == expert)
        projected = np.hstack([product(x[rows], name, expert) for name in node.projections])
        operands = np.hsplit(projected, projected.shape[1] // node.inner_width)
        operands += [own_row(table, expert) for table in node.tables]
        inner[rows, slots] = formulas.compute(node.inner_formula, operands, node.inner_width)
        if node.down_block:
            inner[rows, slots] = rotated(run, inner[rows, slots], node.down_signs, node.down_block)
        result = product(inner[rows, slots], node.down, expert)
        if node.down_bias:
            result = result + own_row(node.down_bias, expert)
        out[rows] += shares[rows, slots, None] * result
    for name in node.projections:
        run.show(name, x)
    run.show(node.down, inner.reshape(-1, node.inner_width))
    return out if node.addend is None else out + run.values[node.addend]


def route(router: graph.Router, logits: Floats, bias: Floats | None) -> tuple[NDArray[np.intp], Floats]:
    """Each row's experts, best first, and their weights. Both are [rows, used]."""
    gating = operations.sigmoid if router.sigmoid else operations.softmax
    probabilities = logits if router.given else gating(logits)
    scores = probabilities if bias is None else probabilities + bias
    if router.groups > 1:
        grouped = heads_of(scores, router.groups).copy()
        best = np.sort(grouped)[..., -1 if router.groups_by_best else -2 :]
        ranking = np.argsort(-best.sum(axis=-1), kind="stable")
        grouped[np.arange(len(grouped))[:, None], ranking[:, router.groups_used :]] = -np.inf
        scores = grouped.reshape(scores.shape)
    chosen = np.argsort(-scores, kind="stable")[:, : router.used]
    shares = np.take_along_axis(probabilities, chosen, axis=-1)
    if router.normalise:
        shares /= np.maximum(shares.sum(axis=-1, keepdims=True), LEAST_SUM)
    return chosen, shares * router.scale
