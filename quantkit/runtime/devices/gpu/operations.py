"""For each kind of node, its GPU launches and the memory that they need."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from quantkit import graph
from quantkit.graph import Node
from quantkit.graph.sparse import Indexer, Pool, Rotate, SparseAttention, StoreCells
from quantkit.graph.streams import StreamWeights
from quantkit.kernels.cuda import attention, rowwise
from quantkit.kernels.gpu.launch import Rows
from quantkit.kernels.gpu.matrix import Norm
from quantkit.runtime.devices.gpu import hadamard, products, recurrent, sparse
from quantkit.runtime.devices.gpu.layout import GpuLayout

if TYPE_CHECKING:
    from quantkit.runtime.devices.gpu.lowering import Lowering


class Operation(NamedTuple):
    lower: Callable[["Lowering", Any], None]
    """Adds the launches that write `lowering.results[node]`."""
    writes_quantized: Callable[["Lowering", Any], bool] | None = None
    """Whether they can write a matmul's quantized activations too. Otherwise they write only floats."""
    borrowed: Callable[[GpuLayout, Any, int], Sequence[int]] = lambda layout, node, rows: ()
    """The sizes of `lowering.borrowed`, for up to so many rows."""
    workspace_bytes: Callable[[GpuLayout, Any], int] = lambda layout, node: 0
    """The most that they take of `lowering.workspace`."""


def always(lowering: "Lowering", node: Node) -> bool:
    return True


def _vector(lowering: "Lowering", node: graph.Vector) -> None:
    lowering.floats[node] = Rows(lowering.device.vectors[node.weight,], 0)


def _columns(lowering: "Lowering", node: graph.Columns) -> None:
    lowering.floats[node] = products.from_column(lowering.floats[node.x], node.first)


def _logit_rows(lowering: "Lowering", node: graph.LogitRows) -> None:
    if out := lowering.results.get(node):
        lowering.add(rowwise.pick(out, lowering.floats[node.x], lowering.step.logit_rows))
    else:  # of the only row
        lowering.floats[node] = lowering.floats[node.x]


def _embedding(lowering: "Lowering", node: graph.Embedding) -> None:
    (matrix,), rows, out = lowering.matrices(node), lowering.rows[node], lowering.floats[node]
    lowering.add(*lowering.kernels.gather(lowering.gpu, matrix, lowering.step.tokens, rows, out))


def _rowwise(lowering: "Lowering", node: graph.Rowwise) -> None:
    operands = [lowering.floats[each] if isinstance(each, Node) else each for each in node.operands]
    lowering.add(rowwise.elementwise(lowering.results[node], node.formula, *operands, heads=node.heads))


def _join(lowering: "Lowering", node: graph.Join) -> None:
    front, back = ((lowering.floats[each], each.width) for each in (node.front, node.back))
    lowering.add(rowwise.join(lowering.results[node], node.heads, *front, *back))


def _attention(lowering: "Lowering", node: graph.Attention) -> None:
    def with_norm(x: Node) -> tuple[Rows, Norm | None]:
        if isinstance(x, graph.RmsNorm) and x in lowering.layout.head_norms:
            return lowering.floats[x.x], lowering.norm(x)
        return lowering.floats[x], None

    device, heads, out = lowering.device, lowering.layout.heads[node], lowering.results[node]
    (q, q_norm), (k, k_norm) = with_norm(node.q), with_norm(node.k) if node.k else (None, None)
    rope = (device.speeds[node.rope], node.rope.magnitude)
    softmax = lowering.floats[node.sinks].buffer if node.sinks else None, node.soft_cap
    layer = attention.Layer(heads, device.caches[node.reads], *rope, node.scale, q_norm, k_norm, *softmax)
    inputs = (q, k, None if node.v is None else lowering.floats[node.v])
    places, gpu = _places(lowering, node), lowering.gpu
    if out.rows == 1 or (places.block_rows > 1 and not lowering.shape.suits_graph):  # as was tuned
        gpu = gpu.variant(choices=device.attention_winners.get((heads, out.rows == 1)))
    lowering.add(*attention.attend(gpu, out, inputs, layer, places, lowering.workspace))


def _places(lowering: "Lowering", node: graph.Attention) -> attention.Places:
    return lowering.step.places[lowering.layout.views[node]]


def _attention_writes_quantized(lowering: "Lowering", node: graph.Attention) -> bool:
    return attention.writes_quantized(lowering.gpu, lowering.layout.heads[node], _places(lowering, node))


def _attention_bytes(layout: GpuLayout, node: graph.Attention) -> int:
    return layout.heads[node].scratch_bytes(layout.capacity.rows)


OPERATIONS: dict[type[Node], Operation] = {
    graph.Embedding: Operation(_embedding),
    graph.Vector: Operation(_vector),
    graph.Columns: Operation(_columns),
    graph.LogitRows: Operation(_logit_rows, always),
    graph.Elementwise: Operation(_rowwise, always),
    graph.RmsNorm: Operation(_rowwise, always),
    graph.Join: Operation(_join, always),
    graph.Hadamard: Operation(hadamard.lower, always),
    graph.Matmul: Operation(products.matmul, workspace_bytes=products.matmul_bytes),
    graph.HeadMatmul: Operation(products.head_matmul, workspace_bytes=products.head_matmul_bytes),
    graph.Experts: Operation(products.experts, always, products.expert_sizes, products.experts_bytes),
    graph.Attention: Operation(_attention, _attention_writes_quantized, workspace_bytes=_attention_bytes),
    graph.CausalConv: Operation(recurrent.lower),
    graph.DeltaRule: Operation(recurrent.lower),
    graph.Mamba2: Operation(recurrent.lower),
    StreamWeights: Operation(sparse.stream_weights, borrowed=sparse.sum_sizes),
    Rotate: Operation(sparse.rotate, always),
    Pool: Operation(sparse.pool),
    StoreCells: Operation(sparse.store),
    Indexer: Operation(sparse.indexer, borrowed=sparse.rank_sizes),
    SparseAttention: Operation(sparse.attention, always, sparse.partial_sizes),
}
