"""The CPU stages of the nodes of `graph/streams.py` and `graph/sparse.py`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from quantkit.graph import Node
from quantkit.graph.sparse import Indexer, Pool, Rotate, SparseAttention, StoreCells
from quantkit.graph.streams import StreamWeights
from quantkit.kernels.cpu import cells, indexer, sparse_attention, streams
from quantkit.kernels.cpu.shapes import CONV_CHANNELS
from quantkit.kernels.cpu.sparse_shapes import INDEX_PARTS, SPLITS
from quantkit.runtime.devices.cpu.sparse_arrays import cells_in, sparsity_of, stream_parts
from quantkit.runtime.devices.cpu.workspace import Integers

if TYPE_CHECKING:
    from quantkit.runtime.devices.cpu.lowering import Lowering


def _tables(lowering: "Lowering", store: StoreCells) -> Integers:
    return lowering.step.paging(lowering.device.capacity.is_windowed(store.cache)).pages


def _add_stream_weights(lowering: "Lowering", node: StreamWeights) -> None:
    floats, (sums,), rows = lowering.floats, lowering.scratch[node], lowering.counts[node].rows
    matrix, scale, base = (floats[vector][0] for vector in (node.matrix, node.scale, node.base))
    project = streams.project(sums, floats[node.x], matrix, rows, node.x.width, streams=node.streams)
    lowering.stages.add(project, stream_parts(node), rows)
    numbers = node.x.width, node.iterations, float(node.floor), float(node.epsilon)
    balance = streams.balance(floats[node], sums, scale, base, *numbers, streams=node.streams)
    lowering.stages.add(balance, times=rows)
    lowering.finish(node)


def _add_rotate(lowering: "Lowering", node: Rotate) -> None:
    inputs = lowering.floats[node.x], lowering.floats[node.table], node.width // node.heads, node.first
    lowering.add_rowwise(node, cells.rotate, *inputs, count=node.count, distance=node.distance)


def _add_pool(lowering: "Lowering", node: Pool) -> None:
    floats, runs, (positions, _) = lowering.floats, lowering.step.state_runs(), lowering.step.places()
    state = lowering.device.states(node), runs.table, runs.chains, positions
    inputs = floats[node.x], floats[node.scores or node.x], floats[node.bias or node.x][0]
    options = {"halves": node.halves, "scored": node.scores is not None}
    call = cells.pool(floats[node], *state, *inputs, node.width, node.ratio, **options)
    lowering.stages.add(call, -(-node.width // CONV_CHANNELS), runs.chain_count)
    lowering.finish(node)


def _add_store(lowering: "Lowering", node: StoreCells) -> None:
    layouts = cells_in(node.cache, lowering.device.capacity, node.ratio)
    places = *lowering.step.places(), _tables(lowering, node), node.kv_heads
    for pages, x, layout in zip(lowering.device.cache(node.cache), node.inputs, layouts, strict=False):
        call = cells.store(pages, lowering.floats[x], *places, cells=layout)
        lowering.stages.add(call, node.kv_heads, lowering.counts[node].rows)


def _add_indexer(lowering: "Lowering", node: Indexer) -> None:
    floats, (ranks,), rows = lowering.floats, lowering.scratch[node], lowering.counts[node].rows
    (layout,) = cells_in(node.keys.cache, lowering.device.capacity, node.keys.ratio)
    positions, sequences = lowering.step.places()
    inputs = floats[node.q], floats[node.factors or node.q], lowering.device.cache(node.keys.cache)[0]
    places = positions, sequences, _tables(lowering, node.keys), rows
    options = {"cells": layout, "heads": node.heads, "weighted": node.factors is not None}
    lowering.stages.add(indexer.score(ranks, *inputs, *places, node.width, **options), INDEX_PARTS, rows)
    lowering.stages.add(indexer.choose(floats[node], ranks, positions, layout.ratio, node.width), times=rows)
    lowering.finish(node)


def _add_attention(lowering: "Lowering", node: SparseAttention) -> None:
    floats, (partial,), rows = lowering.floats, lowering.scratch[node], lowering.counts[node].rows
    sparsity, kv_heads = sparsity_of(node, lowering.device.capacity), node.stored.kv_heads
    (positions, sequences), units = lowering.step.places(), kv_heads * sparsity.teams
    inputs = floats[node.q], floats[node.chosen or node.q], floats[node.sinks or node.q][0]
    caches = [
        a for store in node.stores for a in (*lowering.device.cache(store.cache), _tables(lowering, store))
    ]
    rest = positions, sequences, rows, kv_heads, float(node.scale)
    attend = sparse_attention.attend(floats[node], partial, *inputs, *caches, *rest, sparsity=sparsity)
    lowering.stages.add(attend, units * SPLITS, rows)
    merge = sparse_attention.merge(floats[node], partial, positions, rows, kv_heads, sparsity=sparsity)
    lowering.stages.add(merge, units, rows)
    lowering.finish(node)


LOWERINGS: dict[type[Node], Callable[["Lowering", Any], None]] = {
    StreamWeights: _add_stream_weights,
    Rotate: _add_rotate,
    Pool: _add_pool,
    StoreCells: _add_store,
    Indexer: _add_indexer,
    SparseAttention: _add_attention,
}
