"""Runs nodes in plain NumPy, with float32 activations. The fast devices are tested against this."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantkit.format import GGUFFile
from quantkit.reference.decode import decode
from quantkit.reference.operations import matmul
from quantkit.runtime import graph
from quantkit.runtime.device import Device, Floats, Segment, Taps
from quantkit.runtime.graph import Node
from quantkit.runtime.step import PAGE, Step

_HALF_MAX = 65504


class ReferenceDevice(Device):
    def __init__(self, file: GGUFFile, page_count: int) -> None:
        super().__init__(file, page_count)
        self._caches: dict[tuple[int, str], NDArray[np.float16]] = {}

    def compile(self, nodes: list[Node], taps: Taps) -> Segment:
        return _Interpreter(self, nodes, taps)

    def cached(self, layer: int, role: str, cells: NDArray[np.int64], new: Floats) -> NDArray[np.float16]:
        """Store [rows, KV heads, size] in the layer's cache of keys or values, and give that cache."""
        if (layer, role) not in self._caches:
            self._caches[layer, role] = np.zeros((self.page_count * PAGE, *new.shape[1:]), np.float16)
        self._caches[layer, role][cells] = np.clip(new, -_HALF_MAX, _HALF_MAX)
        return self._caches[layer, role]


@dataclass
class _Interpreter:
    device: ReferenceDevice
    nodes: list[Node]
    taps: Taps

    def run(self, step: Step, hidden: Floats | None) -> Floats:
        values: dict[Node, Floats] = {}
        uses = Counter(source for node in self.nodes for source in node.inputs)
        with np.errstate(all="ignore"):  # logits that are not finite get one clear error later
            for node in self.nodes:
                values[node] = self._compute(node, values, step, hidden).astype(np.float32)
                uses.subtract(node.inputs)
                values = {kept: value for kept, value in values.items() if uses[kept] or kept is node}
        return values[self.nodes[-1]]

    def _compute(self, node: Node, values: dict[Node, Floats], step: Step, hidden: Floats | None) -> Floats:
        match node:
            case graph.Hidden() if hidden is not None:
                return hidden
            case graph.Embedding():
                weight = self.device.weight(node.weight)
                return decode(weight.data[step.tokens], weight.ggml_type)
            case graph.Vector():
                return self.device.weight(node.weight).decoded()
            case graph.Add():
                return values[node.left] + values[node.right]
            case graph.RmsNorm():
                mean = np.mean(np.square(values[node.x], dtype=np.float64), axis=1, keepdims=True)
                normed: Floats = values[node.x] / np.sqrt(mean + node.epsilon) * values[node.gain]
                return normed
            case graph.Matmul():
                if node.weight in self.taps:
                    self.taps[node.weight](values[node.x])
                weight = self.device.weight(node.weight)
                product = matmul(values[node.x], weight.data, weight.ggml_type)
                return product if node.addend is None else product + values[node.addend]
            case graph.SwiGLU():
                gated: Floats = values[node.gate] / (1 + np.exp(-values[node.gate])) * values[node.up]
                return gated
            case graph.Attention():
                return self._attend(node, values[node.q], values[node.k], values[node.v], step)
            case graph.LogitRows():
                return values[node.x][step.logit_rows]
        raise AssertionError(node)

    def _attend(self, node: graph.Attention, q: Floats, k: Floats, v: Floats, step: Step) -> Floats:
        turns = node.rope.turns(step.positions)[:, None, :]
        queries, new_keys = (_rotated(x.reshape(len(x), -1, node.key_size), turns) for x in (q, k))
        keys = self.device.cached(node.layer, "keys", step.cells, new_keys)
        values = self.device.cached(node.layer, "values", step.cells, v.reshape(len(v), node.kv_heads, -1))
        out = np.empty((len(q), node.kv_heads, node.group, node.value_size), np.float32)
        for sequence, pages in enumerate(step.pages):
            rows = np.flatnonzero(step.sequences == sequence)
            past = np.arange(step.positions[rows].max() + 1)
            cells = pages[past // PAGE] * PAGE + past % PAGE
            for head in range(node.kv_heads):
                group = queries[rows, head * node.group : (head + 1) * node.group]
                scores = node.scale * group @ keys[cells, head].astype(np.float32).T
                scores = np.where(past <= step.positions[rows, None, None], scores, -np.inf)
                weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
                out[rows, head] = (
                    weights @ values[cells, head].astype(np.float32) / weights.sum(-1, keepdims=True)
                )
        return out.reshape(len(q), -1)


def _rotated(heads: Floats, turns: NDArray[np.complex128]) -> Floats:
    out, count = heads.copy(), 2 * turns.shape[-1]
    pairs = (heads[..., 0:count:2] + 1j * heads[..., 1:count:2]) * turns
    out[..., 0:count:2], out[..., 1:count:2] = pairs.real, pairs.imag
    return out
