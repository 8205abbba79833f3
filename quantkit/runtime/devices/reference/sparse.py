"""The nodes of `graph/streams.py` and `graph/sparse.py`. A block's cell is that of its last position."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from quantkit.graph import Node
from quantkit.graph.sparse import Indexer, Pool, Rotate, SparseAttention, StoreCells
from quantkit.graph.streams import StreamWeights
from quantkit.reference import operations, sparse
from quantkit.runtime.cache.step import PAGE
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.devices.reference.heads import heads_of
from quantkit.runtime.devices.reference.recurrent import scan
from quantkit.runtime.devices.views import cells_of, page_table

if TYPE_CHECKING:
    from quantkit.runtime.devices.reference.device import Interpreter


def _stream_weights(run: "Interpreter", node: StreamWeights) -> Floats:
    x, n = run.rows(node.x), node.streams
    normed = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + np.float32(node.epsilon))
    products = normed @ run.values[node.matrix].reshape(node.width, -1).T
    logits = products * np.repeat(run.values[node.scale][0], [n, n, n * n]) + run.values[node.base]
    read, write, carry = np.split(logits, [n, 2 * n], axis=1)
    carry = sparse.sinkhorn(carry.reshape(-1, n, n), node.iterations, node.floor).reshape(-1, n * n)
    return np.hstack([operations.sigmoid(read) + node.floor, 2 * operations.sigmoid(write), carry])


def _rotate(run: "Interpreter", node: Rotate) -> Floats:
    out, places = heads_of(run.rows(node.x), node.heads).copy(), np.arange(node.count)
    own, partners = np.split(run.rows(node.table)[:, None], 2, axis=-1)
    values = out[..., node.first : node.first + node.count]
    others = places + np.where(places // node.distance % 2, -node.distance, node.distance)
    values[:] = values * own + values[..., others] * partners
    return out.reshape(-1, node.width)


def _pool(run: "Interpreter", node: Pool) -> Floats:
    x, places = heads_of(run.rows(node.x), node.halves), run.step.positions % node.ratio
    scores = np.zeros_like(x)
    if node.scores and node.bias:
        biases = run.values[node.bias].reshape(node.ratio, -1)[places]
        scores = heads_of(run.rows(node.scores) + biases, node.halves)

    def advance(state: Floats, row: int) -> Floats:
        return sparse.pool(state, x[row], scores[row], not places[row])

    return scan(run, node, (node.halves, 3, node.width), advance)


def _store(run: "Interpreter", node: StoreCells) -> Floats:
    rows = (run.step.positions + 1) % node.ratio == 0
    cells = cells_of(run.step, run.device.capacity.is_windowed(node.cache))[rows]
    for cache, x in zip(run.device.caches(node.cache), (node.k, node.v), strict=True):
        if x and len(cells):
            cache.store(cells, heads_of(run.rows(x)[rows], node.kv_heads))
    return np.zeros((len(rows), node.width), np.float32)


def _read(
    run: "Interpreter", store: StoreCells, row: int, numbers: NDArray[np.int64], head: int
) -> list[Floats]:
    """The keys and the values of those cells of a row's sequence."""
    pages = page_table(run.step, run.device.capacity.is_windowed(store.cache))[run.step.sequences[row]]
    last = (numbers + 1) * store.ratio - 1
    return [
        cache.read(pages[last // PAGE] * PAGE + last % PAGE, head) for cache in run.device.caches(store.cache)
    ]


def _indexer(run: "Interpreter", node: Indexer) -> Floats:
    q = heads_of(run.rows(node.q), node.heads)
    weights = run.rows(node.factors) if node.factors else np.ones(q.shape[:2], np.float32)
    out = np.full((len(q), node.width), -1, np.float32)
    for row, blocks in enumerate((run.step.positions + 1) // node.keys.ratio):
        if blocks:
            keys, _ = _read(run, node.keys, row, np.arange(blocks), 0)
            out[row, : min(blocks, node.width)] = sparse.best_blocks(q[row], weights[row], keys, node.width)
    return out


def _seen(run: "Interpreter", node: SparseAttention, row: int) -> list[tuple[StoreCells, NDArray[np.int64]]]:
    length, found = run.step.positions[row] + 1, []
    if node.far:
        blocks, each = np.arange(length // node.block), node.block // node.far.ratio
        if node.chosen:
            blocks = (
                run.rows(node.chosen)[row, : len(blocks)].round().clip(0, len(blocks) - 1).astype(np.int64)
            )
        found.append((node.far, (blocks[:, None] * each + np.arange(each)).ravel()))
    if node.near:
        count = min(length, node.near.window or length % node.block)
        found.append((node.near, np.arange(length - count, length)))
    return [(store, numbers) for store, numbers in found if len(numbers)]


def _attention(run: "Interpreter", node: SparseAttention) -> Floats:
    kv_heads = node.stored.kv_heads
    q = run.rows(node.q).reshape(-1, kv_heads, node.heads // kv_heads, node.stored.key_size) * node.scale
    sinks = run.values[node.sinks][0] if node.sinks else np.full(node.heads, -np.inf, np.float32)
    out = np.zeros((*q.shape[:3], node.width // node.heads), np.float32)
    for row, head in np.ndindex(q.shape[:2]):
        if parts := [_read(run, store, row, numbers, head) for store, numbers in _seen(run, node, row)]:
            keys, values = map(np.vstack, zip(*parts, strict=True))
            out[row, head] = sparse.attend(q[row, head], keys, values, sinks.reshape(kv_heads, -1)[head])
    return out.reshape(-1, node.width)


OPERATIONS: dict[type[Node], Callable[["Interpreter", Any], Floats]] = {
    StreamWeights: _stream_weights,
    Rotate: _rotate,
    Pool: _pool,
    StoreCells: _store,
    Indexer: _indexer,
    SparseAttention: _attention,
}
