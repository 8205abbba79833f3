"""The work arrays of streams and sparse attention on the CPU. This imports no compiler."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from quantkit.graph import CacheShape, Node
from quantkit.graph.sparse import Indexer, SparseAttention
from quantkit.graph.streams import StreamWeights
from quantkit.kernels.cpu.compiler.memory import GROUP, float_rows
from quantkit.kernels.cpu.sparse_shapes import FEW_ROWS, SPLITS, STREAM_COLUMNS, Cells, Sparsity, stream_sums
from quantkit.runtime.cache.step import PAGE
from quantkit.runtime.devices.device import Capacity, Floats

if TYPE_CHECKING:
    from quantkit.runtime.devices.cpu.workspace import Workspace


def cells_in(shape: CacheShape, capacity: Capacity, ratio: int) -> list[Cells]:
    """The keys, and the values if there are any."""
    parts = (shape.key_size, capacity.key_type), (shape.value_size, capacity.value_type)
    return [Cells(size, kind == "q8_0", ratio, PAGE) for size, kind in parts if size]


def sparsity_of(node: SparseAttention, capacity: Capacity) -> Sparsity:
    keys, *values = cells_in(node.stored, capacity, 1)
    group, own_values = node.heads // node.stored.kv_heads, values[0] if values else None
    return Sparsity(group, keys, own_values, *node.reach, node.sinks is not None)


def stream_parts(node: StreamWeights) -> int:
    return -(-node.x.width // STREAM_COLUMNS)


def _sums(space: "Workspace", node: StreamWeights) -> list[Floats]:
    return [space.take(float_rows, space.capacity.rows, stream_parts(node) * stream_sums(node.streams))]


def _ranks(space: "Workspace", node: Indexer) -> list[Floats]:
    blocks = space.capacity.page_count * PAGE // node.keys.ratio
    return [space.take(float_rows, space.capacity.rows, blocks + GROUP)]


def _partial(space: "Workspace", node: SparseAttention) -> list[Floats]:
    sparsity = sparsity_of(node, space.capacity)
    jobs = FEW_ROWS * node.stored.kv_heads * sparsity.teams * SPLITS
    return [space.take(float_rows, jobs, sparsity.softmax_values)]


SCRATCH: dict[type[Node], Callable[["Workspace", Any], Sequence[Any]]] = {
    StreamWeights: _sums,
    Indexer: _ranks,
    SparseAttention: _partial,
}
