"""The nodes that carry state from row to row."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from quantkit import graph
from quantkit.graph import Node
from quantkit.reference import formulas, recurrent
from quantkit.runtime.cache.step import NO_SLOT
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.devices.reference.heads import heads_of

if TYPE_CHECKING:
    from quantkit.runtime.devices.reference.device import Interpreter


def scan(
    run: "Interpreter", node: Node, shape: tuple[int, ...], advance: Callable[[Floats, int], Floats]
) -> Floats:
    """`advance(state, row)` updates a state of that shape, and gives the row's result."""
    assert node.state
    slots, out = (
        run.device.states(node.state),
        np.empty((len(run.step.tokens), node.width), np.float32),
    )
    assert run.step.state_runs[:, 1].sum() == len(out)
    for first, count, source, target in run.step.state_runs.tolist():
        state = np.zeros(shape, np.float32) if source == NO_SLOT else slots[source].reshape(shape).copy()
        for row in range(first, first + count):
            out[row] = advance(state, row).ravel()
        slots[target] = state.ravel()
    return out


def causal_conv(run: "Interpreter", node: graph.CausalConv) -> Floats:
    x, kernel = run.rows(node.x), np.zeros((node.width, node.taps), np.float32)
    kernel[:, :: node.dilation] = run.values[node.kernel].reshape(node.width, -1)
    shape = node.taps - 1, node.width
    out = scan(run, node, shape, lambda state, row: recurrent.causal_conv(state, x[row], kernel))
    if node.bias:
        out += run.values[node.bias]
    return formulas.compute(formulas.silu(formulas.COPY), [out], node.width) if node.silu else out


def delta_rule(run: "Interpreter", node: graph.DeltaRule) -> Floats:
    heads = np.arange(node.heads)
    shared = heads % node.key_heads if node.tiled else heads // (node.heads // node.key_heads)
    q, k = (heads_of(run.rows(each), node.key_heads)[:, shared] for each in (node.q, node.k))
    inputs = (
        q,
        k,
        heads_of(run.rows(node.v), node.heads),
        run.rows(node.log_decay),
        run.rows(node.beta),
    )

    def advance(state: Floats, row: int) -> Floats:
        q, k, v, log_decay, beta = (each[row] for each in inputs)
        return recurrent.delta_rule(state, q, k, v, log_decay, beta, node.epsilon)

    return scan(run, node, (node.heads, node.key_size, node.value_size), advance)


def mamba2(run: "Interpreter", node: graph.Mamba2) -> Floats:
    shared = np.arange(node.heads) // (node.heads // node.groups)
    b, c = (heads_of(run.rows(each), node.groups)[:, shared] for each in (node.b, node.c))
    x, dt = heads_of(run.rows(node.x), node.heads), run.rows(node.dt)
    a, d = run.values[node.a][0], run.values[node.d][0]

    def advance(state: Floats, row: int) -> Floats:
        return recurrent.mamba2(state, x[row], b[row], c[row], dt[row], a, d)

    return scan(run, node, (node.heads, node.state_size, node.head_size), advance)
