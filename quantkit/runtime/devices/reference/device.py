"""The reference device, and its interpreter of nodes."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from quantkit import graph
from quantkit.graph import Node
from quantkit.graph.recording import Segment
from quantkit.graph.weights import Weights
from quantkit.reference import formulas, operations
from quantkit.reference.decode import decode
from quantkit.runtime.cache.step import PAGE, Step
from quantkit.runtime.devices.device import Bytes, Capacity, Floats, Program, Taps
from quantkit.runtime.devices.host import HostDevice
from quantkit.runtime.devices.reference import sparse
from quantkit.runtime.devices.reference.attention import Cache, attention
from quantkit.runtime.devices.reference.experts import experts
from quantkit.runtime.devices.reference.hadamard import hadamard
from quantkit.runtime.devices.reference.heads import heads_of
from quantkit.runtime.devices.reference.recurrent import causal_conv, delta_rule, mamba2


class ReferenceDevice(HostDevice):
    def __init__(self, weights: Weights, capacity: Capacity) -> None:
        super().__init__(weights, capacity)
        self._caches: dict[graph.CacheShape, list[Cache]] = {}

    def load(self, segments: Sequence[Segment], taps: Taps) -> Program:
        for node in (node for segment in segments for node in segment.nodes):
            if node.cache:
                self.caches(node.cache)
            if node.state:
                self.states(node.state)
        return Interpreter(self, segments, taps)

    def _cache_arrays(self) -> list[tuple[graph.CacheShape, Bytes]]:
        return [(shape, cache.data) for shape, caches in self._caches.items() for cache in caches]

    def caches(self, shape: graph.CacheShape) -> tuple[Cache, Cache]:
        """Of the keys, and of the values, which may be the same."""
        if shape not in self._caches:
            places = (self.capacity.pages_of(shape) * PAGE, shape.kv_heads)
            parts = (shape.key_size, self.capacity.key_type), (shape.value_size, self.capacity.value_type)
            self._caches[shape] = [Cache(*places, size, kind) for size, kind in parts if size]
        return self._caches[shape][0], self._caches[shape][-1]

    def states(self, shape: graph.StateShape) -> Floats:
        """[slots, values]"""
        if shape not in self._states:
            self._states[shape] = np.zeros((self.capacity.state_slots, shape.values), np.float32)
        return self._states[shape]


class Interpreter:
    def __init__(self, device: ReferenceDevice, segments: Sequence[Segment], taps: Taps) -> None:
        self.device, self._segments, self.taps = device, segments, taps
        nodes = [node for segment in segments for node in segment.nodes]
        self.kept = frozenset().union(*(segment.kept for segment in segments))
        self.weights = {name: device.weight(name) for node in nodes for name in node.weights}
        self._all_uses = Counter(source for node in nodes for source in node.inputs)
        self._all_uses.update(node for segment in segments for node in segment.outputs)

    def begin(self, step: Step) -> None:
        self.step, self._uses = step, self._all_uses.copy()
        self.values: dict[Node, Floats] = {}

    def run(self, index: int, inputs: Sequence[Floats]) -> None:
        segment = self._segments[index]
        self.values.update((node, rows.copy()) for node, rows in zip(segment.inputs, inputs, strict=True))
        with np.errstate(all="ignore"):  # logits that are not finite get one clear error later
            for node in segment.nodes:
                self.values[node] = _OPERATIONS[type(node)](self, node).astype(np.float32, copy=False)
                self._have_read(node.inputs)

    def fetch(self, index: int) -> list[Floats]:
        outputs = [self.values[node].copy() for node in self._segments[index].outputs]
        self._have_read(self._segments[index].outputs)
        return outputs

    def _have_read(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._uses[node] -= 1
            if not self._uses[node]:
                del self.values[node]

    def rows(self, node: Node) -> Floats:
        """With a Vector's row repeated."""
        values = self.values[node]
        return np.broadcast_to(values, (len(self.step.tokens), node.width))

    def embedding(self, node: graph.Embedding) -> Floats:
        weight = self.weights[node.weight]
        return decode(weight.data[self.step.tokens], weight.ggml_type)

    def vector(self, node: graph.Vector) -> Floats:
        return self.weights[node.weight].decoded().reshape(1, -1)

    def columns(self, node: graph.Columns) -> Floats:
        return self.values[node.x][:, node.first : node.first + node.width]

    def logit_rows(self, node: graph.LogitRows) -> Floats:
        return self.rows(node.x)[self.step.logit_rows]

    def rowwise(self, node: graph.Rowwise) -> Floats:
        operands = [self.values[each] if isinstance(each, Node) else each for each in node.operands]
        return formulas.compute(node.formula, operands, node.width, node.heads)

    def matmul(self, node: graph.Matmul) -> Floats:
        self.show(node.weight, self.values[node.x])
        product = node.scale * self.product(self.values[node.x], node.weight)
        return product if node.addend is None else product + self.values[node.addend]

    def head_matmul(self, node: graph.HeadMatmul) -> Floats:
        self.show(node.weight, self.values[node.x])
        x = heads_of(self.values[node.x], node.heads)[..., : node.columns]
        return np.hstack([self.product(x[:, h], node.weight, h, node.heads) for h in range(node.heads)])

    def join(self, node: graph.Join) -> Floats:
        front, back = (heads_of(self.values[each], node.heads) for each in (node.front, node.back))
        count = (node.width - node.front.width) // node.heads
        return np.concatenate([front, back[..., -count:]], axis=-1).reshape(-1, node.width)

    def show(self, key: str | tuple[str, int], x: Floats) -> None:
        if key in self.taps:
            self.taps[key](x)

    def product(self, x: Floats, name: str, part: int = 0, parts: int = 1) -> Floats:
        """With one of the equal matrices that a weight stacks."""
        weight = self.weights[name]
        rows = len(weight.data) // parts
        return operations.matmul(x, weight.data[part * rows : (part + 1) * rows], weight.ggml_type)


_OPERATIONS: dict[type[Node], Callable[[Interpreter, Any], Floats]] = {
    graph.Embedding: Interpreter.embedding,
    graph.Vector: Interpreter.vector,
    graph.Columns: Interpreter.columns,
    graph.LogitRows: Interpreter.logit_rows,
    graph.Elementwise: Interpreter.rowwise,
    graph.RmsNorm: Interpreter.rowwise,
    graph.Join: Interpreter.join,
    graph.Matmul: Interpreter.matmul,
    graph.HeadMatmul: Interpreter.head_matmul,
    graph.Hadamard: hadamard,
    graph.Experts: experts,
    graph.Attention: attention,
    graph.CausalConv: causal_conv,
    graph.DeltaRule: delta_rule,
    graph.Mamba2: mamba2,
    **sparse.OPERATIONS,
}
