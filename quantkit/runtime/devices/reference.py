"""Runs nodes in plain NumPy, with float32 activations. The fast devices are tested against this."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit import graph
from quantkit.graph import Node
from quantkit.graph.recording import Segment
from quantkit.graph.rope import Rope
from quantkit.graph.weights import Weights
from quantkit.reference import operations
from quantkit.reference.decode import decode
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import PAGE, Step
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
                self._values[node] = self._compute(node).astype(np.float32, copy=False)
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

    def _compute(self, node: Node) -> NDArray[np.floating[Any]]:
        values = self._values
        match node:
            case graph.Embedding():
                weight = self._weights[node.weight]
                return decode(weight.data[self._step.tokens], weight.ggml_type)
            case graph.Vector():
                return self._weights[node.weight].decoded()
            case graph.Columns():
                return values[node.x][:, node.first : node.first + node.width]
            case graph.Add():
                return values[node.left] + values[node.right]
            case graph.Scale():
                scaled = node.factor * values[node.x]
                return node.cap * np.tanh(scaled / node.cap) if node.cap else scaled
            case graph.RmsNorm():
                heads = _heads(values[node.x], node.heads)
                mean = np.mean(np.square(heads, dtype=np.float64), axis=-1, keepdims=True)
                normed: Floats = heads / np.sqrt(mean + node.epsilon) * values[node.gain]
                return normed.reshape(-1, node.width)
            case graph.Matmul():
                self._show(node.weight, values[node.x])
                product = node.scale * self._product(values[node.x], node.weight)
                return product if node.addend is None else product + values[node.addend]
            case graph.HeadMatmul():
                self._show(node.weight, values[node.x])
                x = _heads(values[node.x], node.heads)[..., : node.columns]
                return np.hstack(
                    [self._product(x[:, h], node.weight, h, node.heads) for h in range(node.heads)]
                )
            case graph.Join():
                front, back = _heads(values[node.front], node.heads), _heads(values[node.back], node.heads)
                count = (node.width - node.front.width) // node.heads
                return np.concatenate([front, back[..., -count:]], axis=-1).reshape(-1, node.width)
            case graph.Gated():
                return (operations.gelu if node.gelu else operations.silu)(values[node.gate]) * values[
                    node.up
                ]
            case graph.Experts():
                return (
                    self._experts(node) if node.addend is None else self._experts(node) + values[node.addend]
                )
            case graph.Attention():
                return self._attend(node)
            case graph.LogitRows():
                return values[node.x][self._step.logit_rows]
        raise AssertionError(node)

    def _show(self, key: str | tuple[str, int], x: Floats) -> None:
        if key in self._taps:
            self._taps[key](x)

    def _product(self, x: Floats, name: str, part: int = 0, parts: int = 1) -> Floats:
        """With one of the equal matrices that a weight stacks."""
        weight = self._weights[name]
        rows = len(weight.data) // parts
        return operations.matmul(x, weight.data[part * rows : (part + 1) * rows], weight.ggml_type)

    def _experts(self, node: graph.Experts) -> Floats:
        x, bias = self._values[node.x], None if node.bias is None else self._values[node.bias]
        chosen, shares = route(node.router, self._values[node.logits], bias)
        inner = np.empty((*chosen.shape, node.inner_width), np.float32)
        out = np.zeros((len(x), node.width), np.float32)

        def product(inputs: Floats, name: str, expert: int) -> Floats:
            self._show((name, expert), inputs)
            return self._product(inputs, name, expert, node.router.experts)

        for expert in np.unique(chosen).tolist():
            rows, slots = np.nonzero(chosen == expert)
            gate, up = product(x[rows], node.gate, expert), product(x[rows], node.up, expert)
            inner[rows, slots] = operations.silu(gate) * up
            out[rows] += shares[rows, slots, None] * product(inner[rows, slots], node.down, expert)
        for name, inputs in ((node.gate, x), (node.up, x), (node.down, inner.reshape(-1, node.inner_width))):
            self._show(name, inputs)
        return out

    def _attend(self, node: graph.Attention) -> Floats:
        step, (keys, values) = self._step, self._device.caches(node.cache)
        queries = _rotated(_heads(self._values[node.q], node.kv_heads * node.group), node.rope, step)
        keys.store(step.cells, _rotated(_heads(self._values[node.k], node.kv_heads), node.rope, step))
        if node.v is not None:
            values.store(step.cells, _heads(self._values[node.v], node.kv_heads))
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


def route(router: graph.Router, logits: Floats, bias: Floats | None) -> tuple[NDArray[np.intp], Floats]:
    """Each row's experts, best first, and their weights. Both are [rows, used]."""
    probabilities = operations.sigmoid(logits) if router.sigmoid else operations.softmax(logits)
    scores = probabilities if bias is None else probabilities + bias
    if router.groups > 1:
        grouped = _heads(scores, router.groups).copy()
        ranking = np.argsort(-np.sort(grouped)[..., -2:].sum(axis=-1), kind="stable")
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
    pairs = (heads[..., first] + 1j * heads[..., second]) * rope.turns(step.positions)[:, None]
    out[..., first], out[..., second] = pairs.real, pairs.imag
    return out
