"""The KV cache, RoPE and attention."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from quantkit import graph
from quantkit.graph.rope import Rope
from quantkit.reference import operations
from quantkit.reference.decode import decode
from quantkit.reference.kv_cache import nearest_q4_0
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import PAGE, Step
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.devices.reference.heads import heads_of
from quantkit.runtime.devices.views import View, cells_of, kept_part, page_table

if TYPE_CHECKING:
    from quantkit.runtime.devices.reference.device import Interpreter


class Cache:
    """A layer's keys or values, [cells, KV heads, size], in the bytes of their type."""

    def __init__(self, cells: int, kv_heads: int, size: int, type_name: str) -> None:
        self._type = type_named(type_name)
        self.data = np.zeros((cells, kv_heads, self._type.row_bytes(size)), np.uint8)

    def store(self, cells: NDArray[np.int64], new: Floats) -> None:
        if self._type.is_quantized:
            self.data[cells] = (nearest_q4_0 if self._type.name == "Q4_0" else operations.nearest_q8_0)(new)
        else:
            saturated = np.clip(new, -operations.HALF_MAX, operations.HALF_MAX)
            self.data.view(self._type.layout)[cells] = saturated

    def read(self, cells: NDArray[np.int64], head: int) -> Floats:
        return decode(self.data[cells, head], self._type)


def attention(run: "Interpreter", node: graph.Attention) -> Floats:
    step, (keys, values) = run.step, run.device.caches(node.reads)
    view = View.of(node, run.device.capacity, node in run.kept)
    own, q = (kept_part(step), run.values[node.q]) if view.kept else (step, run.rows(node.q))
    queries = _rotated(heads_of(q, node.kv_heads * node.group), node.rope, own)
    key_block, value_block = (each.block for each in run.device.capacity.formats(node))
    queries = operations.hadamard(queries, key_block)
    if node.k is not None:
        new = _rotated(heads_of(run.rows(node.k), node.kv_heads), node.rope, step)
        keys.store(cells_of(step, view.windowed), operations.hadamard(new, key_block))
    if node.v is not None:
        new = heads_of(run.rows(node.v), node.kv_heads)
        values.store(cells_of(step, view.windowed), operations.hadamard(new, value_block))
    out = np.empty((*queries.shape[:2], node.value_size), np.float32)
    firsts, stops = view.bounds(step)
    for sequence in np.unique(own.sequences):
        rows, pages = np.flatnonzero(own.sequences == sequence), page_table(step, view.windowed)[sequence]
        past = np.arange(firsts[rows].min(), stops[rows].max())
        is_seen = (firsts[rows, None] <= past) & (past < stops[rows, None])
        cells = pages[past // PAGE] * PAGE + past % PAGE
        for kv_head in range(node.kv_heads):
            k, v = keys.read(cells, kv_head), values.read(cells, kv_head)[:, : node.value_size]
            for head in range(kv_head * node.group, (kv_head + 1) * node.group):
                scores = node.scale * queries[rows, head] @ k.T
                if node.soft_cap:
                    scores = node.soft_cap * np.tanh(scores / node.soft_cap)
                sink = np.full((len(rows), 1), run.values[node.sinks][0, head] if node.sinks else -np.inf)
                scores = np.hstack([np.where(is_seen, scores, -np.inf), sink], dtype=np.float32)
                out[rows, head] = operations.softmax(scores)[:, :-1] @ v
    return operations.hadamard(out, value_block).reshape(-1, node.width)


def _rotated(heads: Floats, rope: Rope, step: Step) -> Floats:
    out, (first, second) = heads.copy(), rope.pairs(heads.shape[-1])
    pairs = (heads[..., first] + 1j * heads[..., second]) * rope.cos_sin(step.rope_positions)[:, None]
    out[..., first], out[..., second] = pairs.real, pairs.imag
    return out
