"""The launches of the nodes of `graph/streams.py` and `graph/sparse.py`, and the memory that they borrow."""

from typing import TYPE_CHECKING

from quantkit.graph import CacheShape, Node
from quantkit.graph.sparse import Indexer, Pool, Rotate, SparseAttention, StoreCells
from quantkit.graph.streams import StreamWeights
from quantkit.kernels.cuda import rowwise, sparse
from quantkit.kernels.gpu.launch import Argument, Buffer, Launch, blocks_for, strided
from quantkit.runtime.cache.step import PAGE
from quantkit.runtime.devices.gpu.layout import GpuLayout

if TYPE_CHECKING:
    from quantkit.kernels.cuda.attention import Places
    from quantkit.runtime.devices.gpu.lowering import Lowering

_INDEX_BLOCKS = 1024  # enough to fill the largest card


def _cells(layout: GpuLayout, shape: CacheShape) -> list[sparse.Cells]:
    parts = (shape.key_size, layout.capacity.key_type), (shape.value_size, layout.capacity.value_type)
    return [sparse.Cells(size, kind == "q8_0") for size, kind in parts if size]


def _places(lowering: "Lowering", node: Node) -> "Places":
    return lowering.step.places[lowering.layout.views[node]]


def _step(places: "Places") -> tuple[Argument, ...]:
    return places.pages, places.table_stride, places.bounds, places.blocks, places.block_count


def _rows(lowering: "Lowering", node: Node | None) -> tuple[Buffer | None, int]:
    return strided(lowering.floats[node] if node else None)


def stream_weights(lowering: "Lowering", node: StreamWeights) -> None:
    (sums,), rows, width = lowering.borrowed, lowering.rows[node], node.x.width
    matrix, scale, base = (lowering.floats[each].buffer for each in (node.matrix, node.scale, node.base))
    inputs = *_rows(lowering, node.x), matrix, width, node.width
    rest = sums, scale, base, rows, width, node.iterations, float(node.floor), float(node.epsilon)
    lowering.add(
        Launch(sparse.STREAM_LOGITS, rows * (node.width + 1), sums, *inputs),
        Launch(sparse.weights_kernel(node.streams), blocks_for(rows, 32), *_rows(lowering, node), *rest),
    )


def sum_sizes(layout: GpuLayout, node: StreamWeights, rows: int) -> list[int]:
    return [4 * rows * (node.width + 1)]


def rotate(lowering: "Lowering", node: Rotate) -> None:
    inputs = *_rows(lowering, node.x), *_rows(lowering, node.table)
    sizes = node.width // node.heads, node.first, node.count, node.distance
    lowering.add(lowering.results[node].written_by(sparse.ROTATE, *inputs, *sizes))


def pool(lowering: "Lowering", node: Pool) -> None:
    runs, kernel = lowering.step.runs, sparse.pool_kernel(node.halves, PAGE)
    state = lowering.device.states[node.state], *runs.arguments, _places(lowering, node).bounds
    inputs = *_rows(lowering, node.x), *_rows(lowering, node.scores), _rows(lowering, node.bias)[0]
    blocks = runs.chain_count * blocks_for(node.width, kernel.threads)
    lowering.add(Launch(kernel, blocks, *_rows(lowering, node), *state, *inputs, node.width, node.ratio))


def store(lowering: "Lowering", node: StoreCells) -> None:
    rows, caches = lowering.rows[node], lowering.device.caches[node.cache]
    for cache, x, cells in zip(caches, node.inputs, _cells(lowering.layout, node.cache), strict=True):
        arguments = (
            cache,
            *_step(_places(lowering, node)),
            *_rows(lowering, x),
            rows,
            node.kv_heads,
            node.ratio,
        )
        lowering.add(sparse.per_warp(sparse.store_kernel(cells, PAGE), rows * node.kv_heads, *arguments))


def _most_blocks(layout: GpuLayout, node: Indexer) -> int:
    return max(1, layout.capacity.page_count * PAGE // node.keys.ratio)


def indexer(lowering: "Lowering", node: Indexer) -> None:
    keys, places = node.keys, _places(lowering, node.keys)
    scores, choice = sparse.index_kernels(_cells(lowering.layout, keys.cache)[0], PAGE)
    ranks, sizes = (lowering.borrowed[0], _most_blocks(lowering.layout, node)), (keys.ratio, node.width)
    inputs = lowering.device.caches[keys.cache][0], *_step(places), *_rows(lowering, node.q)
    for first in range(0, lowering.rows[node], sparse.INDEXED_ROWS):
        rows = min(lowering.rows[node] - first, sparse.INDEXED_ROWS)
        parts = min(blocks_for(places.reach, keys.ratio * scores.threads), blocks_for(_INDEX_BLOCKS, rows))
        rest = *_rows(lowering, node.factors), first, parts, node.heads, *sizes
        lowering.add(
            Launch(scores, rows * parts, *ranks, *inputs, *rest),
            Launch(choice, rows, *_rows(lowering, node), *ranks, places.bounds, first, *sizes),
        )


def rank_sizes(layout: GpuLayout, node: Indexer, rows: int) -> list[int]:
    return [4 * min(rows, sparse.INDEXED_ROWS) * _most_blocks(layout, node)]


def _row_warps(layout: GpuLayout, node: SparseAttention) -> int:
    kv_heads = node.stored.kv_heads
    return kv_heads * blocks_for(node.heads // kv_heads, sparse.team_size(_cells(layout, node.stored)))


def attention(lowering: "Lowering", node: SparseAttention) -> None:
    layout, rows, (partial,), kv_heads = (
        lowering.layout,
        lowering.rows[node],
        lowering.borrowed,
        node.stored.kv_heads,
    )
    near, far = (lowering.device.caches[each.cache] for each in node.stores)
    near_places, far_places = (_places(lowering, each) for each in node.stores)
    warps = rows * _row_warps(layout, node)
    splits = sparse.splits_for(warps, node.cells_seen(far_places.reach))
    caches = near[0], near[-1], near_places.pages, far[0], far[-1], *_step(far_places)
    inputs = *_rows(lowering, node.q), *_rows(lowering, node.chosen), _rows(lowering, node.sinks)[0]
    sizes = rows, splits, kv_heads, node.heads // kv_heads, *node.reach, float(node.scale)
    kernel = sparse.attend_kernel(_cells(layout, node.stored), PAGE)
    lowering.add(
        sparse.per_warp(kernel, warps * splits, partial, *caches, *inputs, *sizes),
        lowering.results[node].written_by(rowwise.MERGE, partial, node.width // node.heads, splits),
    )


def partial_sizes(layout: GpuLayout, node: SparseAttention, rows: int) -> list[int]:
    return [4 * sparse.most_split_rows(rows, _row_warps(layout, node)) * (node.width + 2 * node.heads)]
