"""Runs nodes in plain NumPy, with float32 activations. The fast devices are tested against this."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit import graph
from quantkit.graph import Node
from quantkit.graph.recording import Segment
from quantkit.graph.rope import Rope
from quantkit.graph.weights import Weights
from quantkit.reference import formulas, operations, recurrent
from quantkit.reference.decode import decode
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import NO_SLOT, PAGE, Step
from quantkit.runtime.devices.device import Capacity, Device, Floats, Program, Taps


class _Cache:
    """A layer's keys or values, [cells, KV heads, size], in the bytes of their type."""

    def __init__(self, cells: int, kv_heads: int, size: int, type_name: str) -> None:
        self._type = type_named(type_name)
        self._data = np.zeros((cells, kv_heads, self._type.row_bytes(size)), np.uint8)

    def store(self, cells: NDArray[np.int64], new: Floats) -> None:
        if self._type.is_quantized:
            self._data[cells] = operations.nearest_q8_0(new)
        else:
            saturated = np.clip(new, -operations.HALF_MAX, operations.HALF_MAX)
            self._data.view(self._type.layout)[cells] = saturated

    def copy_page(self, source: int, target: int) -> None:
        self._data[target * PAGE :][:PAGE] = self._data[source * PAGE :][:PAGE]

    def read(self, cells: NDArray[np.int64], head: int) -> Floats:
        return decode(self._data[cells, head], self._type)


class ReferenceDevice(Device):
    def __init__(self, weights: Weights, capacity: Capacity) -> None:
        super().__init__(weights, capacity)
        self._caches: dict[int, tuple[_Cache, _Cache]] = {}
        self._states: dict[graph.StateShape, Floats] = {}

    def load(self, segments: Sequence[Segment], taps: Taps) -> Program:
        return _Interpreter(self, segments, taps)

    def copy_page(self, source: int, target: int) -> None:
        for keys, values in self._caches.values():
            keys.copy_page(source, target)
            values.copy_page(source, target)

    def caches(self, shape: graph.CacheShape) -> tuple[_Cache, _Cache]:
        """Of the keys, and of the values, which may be the same."""
        if shape.layer not in self._caches:
            places = (self.capacity.page_count * PAGE, shape.kv_heads)
            keys = _Cache(*places, shape.key_size, self.capacity.key_type)
            values = _Cache(*places, shape.value_size, self.capacity.value_type) if shape.value_size else keys
            self._caches[shape.layer] = keys, values
        return self._caches[shape.layer]

    def states(self, shape: graph.StateShape) -> Floats:
        """[slots, values]"""
        if shape not in self._states:
            self._states[shape] = np.zeros((self.capacity.state_slots, shape.values), np.float32)
        return self._states[shape]


class _Interpreter:
    def __init__(self, device: ReferenceDevice, segments: Sequence[Segment], taps: Taps) -> None:
        self._device, self._segments, self._taps = device, segments, taps
        nodes = [node for segment in segments for node in segment.nodes]
        self._weights = {name: device.weight(name) for node in nodes for name in node.weights}
        self._all_uses = Counter(source for node in nodes for source in node.inputs)
        self._all_uses.update(node for segment in segments for node in segment.outputs)

    def begin(self, step: Step) -> None:
        self._step, self._uses = step, self._all_uses.copy()
        self._values: dict[Node, Floats] = {}

    def run(self, index: int, inputs: Sequence[Floats]) -> None:
        segment = self._segments[index]
        self._values.update((node, rows.copy()) for node, rows in zip(segment.inputs, inputs, strict=True))
        with np.errstate(all="ignore"):  # logits that are not finite get one clear error later
            for node in segment.nodes:
                self._values[node] = _OPERATIONS[type(node)](self, node).astype(np.float32, copy=False)
                self._have_read(node.inputs)

    def fetch(self, index: int) -> list[Floats]:
        outputs = [self._values[node].copy() for node in self._segments[index].outputs]
        self._have_read(self._segments[index].outputs)
        return outputs

    def _have_read(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._uses[node] -= 1
            if not self._uses[node]:
                del self._values[node]

    def _rows(self, node: Node) -> Floats:
        """With a Vector's row repeated."""
        values = self._values[node]
        return np.broadcast_to(values, (len(self._step.tokens), node.width))

    def embedding(self, node: graph.Embedding) -> Floats:
        weight = self._weights[node.weight]
        return decode(weight.data[self._step.tokens], weight.ggml_type)

    def vector(self, node: graph.Vector) -> Floats:
        return self._weights[node.weight].decoded().reshape(1, -1)

    def columns(self, node: graph.Columns) -> Floats:
        return self._values[node.x][:, node.first : node.first + node.width]

    def logit_rows(self, node: graph.LogitRows) -> Floats:
        return self._rows(node.x)[self._step.logit_rows]

    def rowwise(self, node: graph.Rowwise) -> Floats:
        operands = [self._values[each] if isinstance(each, Node) else each for each in node.operands]
        return formulas.compute(node.formula, operands, node.width, node.heads)

    def matmul(self, node: graph.Matmul) -> Floats:
        self._show(node.weight, self._values[node.x])
        product = node.scale * self._product(self._values[node.x], node.weight)
        return product if node.addend is None else product + self._values[node.addend]

    def head_matmul(self, node: graph.HeadMatmul) -> Floats:
        self._show(node.weight, self._values[node.x])
        x = _heads(self._values[node.x], node.heads)[..., : node.columns]
        return np.hstack([self._product(x[:, h], node.weight, h, node.heads) for h in range(node.heads)])

    def join(self, node: graph.Join) -> Floats:
        front, back = (_heads(self._values[each], node.heads) for each in (node.front, node.back))
        count = (node.width - node.front.width) // node.heads
        return np.concatenate([front, back[..., -count:]], axis=-1).reshape(-1, node.width)

    def _show(self, key: str | tuple[str, int], x: Floats) -> None:
        if key in self._taps:
            self._taps[key](x)

    def _product(self, x: Floats, name: str, part: int = 0, parts: int = 1) -> Floats:
        """With one of the equal matrices that a weight stacks."""
        weight = self._weights[name]
        rows = len(weight.data) // parts
        return operations.matmul(x, weight.data[part * rows : (part + 1) * rows], weight.ggml_type)

    def experts(self, node: graph.Experts) -> Floats:
        x, bias = self._values[node.x], None if node.bias is None else self._values[node.bias]
        chosen, shares = route(node.router, self._values[node.logits], bias)
        inner = np.empty((*chosen.shape, node.inner_width), np.float32)
        out = np.zeros((len(x), node.width), np.float32)

        def product(inputs: Floats, name: str, expert: int) -> Floats:
            self._show((name, expert), inputs)
            return self._product(inputs, name, expert, node.router.experts)

        for expert in np.unique(chosen).tolist():
            rows, slots = np.nonzero(chosen == expert)
            projected = np.hstack([product(x[rows], name, expert) for name in node.projections])
            operands = np.hsplit(projected, projected.shape[1] // node.inner_width)
            operands += [self._values[scale][:, expert, None] for scale in node.scales]
            inner[rows, slots] = formulas.compute(node.inner_formula, operands, node.inner_width)
            out[rows] += shares[rows, slots, None] * product(inner[rows, slots], node.down, expert)
        for name in node.projections:
            self._show(name, x)
        self._show(node.down, inner.reshape(-1, node.inner_width))
        return out if node.addend is None else out + self._values[node.addend]

    def attention(self, node: graph.Attention) -> Floats:
        step, (keys, values) = self._step, self._device.caches(node.cache)
        queries = _rotated(_heads(self._rows(node.q), node.kv_heads * node.group), node.rope, step)
        keys.store(step.cells, _rotated(_heads(self._rows(node.k), node.kv_heads), node.rope, step))
        if node.v is not None:
            values.store(step.cells, _heads(self._rows(node.v), node.kv_heads))
        out = np.empty((*queries.shape[:2], node.value_size), np.float32)
        for sequence, pages in enumerate(step.pages):
            rows = np.flatnonzero(step.sequences == sequence)
            past = np.arange(step.positions[rows].max() + 1)
            ages = step.positions[rows, None] - past
            is_seen = (ages >= 0) & (ages < (node.window or len(past)))
            cells = pages[past // PAGE] * PAGE + past % PAGE
            for kv_head in range(node.kv_heads):
                k, v = keys.read(cells, kv_head), values.read(cells, kv_head)[:, : node.value_size]
                for head in range(kv_head * node.group, (kv_head + 1) * node.group):
                    scores = np.where(is_seen, node.scale * queries[rows, head] @ k.T, -np.inf)
                    out[rows, head] = operations.softmax(scores) @ v
        return out.reshape(-1, node.width)

    def _scan(self, node: Node, shape: tuple[int, ...], advance: Callable[[Floats, int], Floats]) -> Floats:
        """`advance(state, row)` updates a state of that shape, and gives the row's result."""
        assert node.state
        slots, out = (
            self._device.states(node.state),
            np.empty((len(self._step.tokens), node.width), np.float32),
        )
        assert self._step.state_runs[:, 1].sum() == len(out)
        for first, count, source, target in self._step.state_runs.tolist():
            state = np.zeros(shape, np.float32) if source == NO_SLOT else slots[source].reshape(shape).copy()
            for row in range(first, first + count):
                out[row] = advance(state, row).ravel()
            slots[target] = state.ravel()
        return out

    def causal_conv(self, node: graph.CausalConv) -> Floats:
        x, kernel = self._rows(node.x), self._values[node.kernel].reshape(node.width, node.taps)
        shape = node.taps - 1, node.width
        out = self._scan(node, shape, lambda state, row: recurrent.causal_conv(state, x[row], kernel))
        if node.bias:
            out += self._values[node.bias]
        return formulas.compute(formulas.silu(formulas.COPY), [out], node.width) if node.silu else out

    def delta_rule(self, node: graph.DeltaRule) -> Floats:
        heads = np.arange(node.heads)
        shared = heads % node.key_heads if node.tiled else heads // (node.heads // node.key_heads)
        q, k = (_heads(self._rows(each), node.key_heads)[:, shared] for each in (node.q, node.k))
        inputs = (
            q,
            k,
            _heads(self._rows(node.v), node.heads),
            self._rows(node.log_decay),
            self._rows(node.beta),
        )

        def advance(state: Floats, row: int) -> Floats:
            q, k, v, log_decay, beta = (each[row] for each in inputs)
            return recurrent.delta_rule(state, q, k, v, log_decay, beta, node.epsilon)

        return self._scan(node, (node.heads, node.key_size, node.value_size), advance)

    def mamba2(self, node: graph.Mamba2) -> Floats:
        shared = np.arange(node.heads) // (node.heads // node.groups)
        b, c = (_heads(self._rows(each), node.groups)[:, shared] for each in (node.b, node.c))
        x, dt = _heads(self._rows(node.x), node.heads), self._rows(node.dt)
        a, d = self._values[node.a][0], self._values[node.d][0]

        def advance(state: Floats, row: int) -> Floats:
            return recurrent.mamba2(state, x[row], b[row], c[row], dt[row], a, d)

        return self._scan(node, (node.heads, node.state_size, node.head_size), advance)


_OPERATIONS: dict[type[Node], Callable[[_Interpreter, Any], Floats]] = {
    graph.Embedding: _Interpreter.embedding,
    graph.Vector: _Interpreter.vector,
    graph.Columns: _Interpreter.columns,
    graph.LogitRows: _Interpreter.logit_rows,
    graph.Elementwise: _Interpreter.rowwise,
    graph.RmsNorm: _Interpreter.rowwise,
    graph.Join: _Interpreter.join,
    graph.Matmul: _Interpreter.matmul,
    graph.HeadMatmul: _Interpreter.head_matmul,
    graph.Experts: _Interpreter.experts,
    graph.Attention: _Interpreter.attention,
    graph.CausalConv: _Interpreter.causal_conv,
    graph.DeltaRule: _Interpreter.delta_rule,
    graph.Mamba2: _Interpreter.mamba2,
}


def route(router: graph.Router, logits: Floats, bias: Floats | None) -> tuple[NDArray[np.intp], Floats]:
    """Each row's experts, best first, and their weights. Both are [rows, used]."""
    probabilities = operations.sigmoid(logits) if router.sigmoid else operations.softmax(logits)
    scores = probabilities if bias is None else probabilities + bias
    if router.groups > 1:
        grouped = _heads(scores, router.groups).copy()
        best = np.sort(grouped)[..., -1 if router.groups_by_best else -2 :]
        ranking = np.argsort(-best.sum(axis=-1), kind="stable")
        grouped[np.arange(len(grouped))[:, None], ranking[:, router.groups_used :]] = -np.inf
        scores = grouped.reshape(scores.shape)
    chosen = np.argsort(-scores, kind="stable")[:, : router.used]
    shares = np.take_along_axis(probabilities, chosen, axis=-1)
    if router.normalise:
        shares /= np.maximum(shares.sum(axis=-1, keepdims=True), 2.0**-14)
    return chosen, shares * router.scale


def _heads(x: Floats, count: int) -> Floats:
    return x.reshape(len(x), count, x.shape[1] // count)


def _rotated(heads: Floats, rope: Rope, step: Step) -> Floats:
    out, (first, second) = heads.copy(), rope.pairs(heads.shape[-1])
    pairs = (heads[..., first] + 1j * heads[..., second]) * rope.cos_sin(step.positions)[:, None]
    out[..., first], out[..., second] = pairs.real, pairs.imag
    return out
