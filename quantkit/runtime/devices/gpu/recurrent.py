"""The recurrent nodes on a GPU: the memory that their state takes, and their launches."""

from collections.abc import Iterable, Mapping

from quantkit.graph.nodes import Node, StateShape
from quantkit.graph.recurrent import CausalConv, DeltaRule, Mamba2
from quantkit.kernels.cuda import recurrent
from quantkit.kernels.cuda.recurrent import ConvShape, Runs, ScanShape
from quantkit.kernels.gpu.launch import Buffer, Launch, Rows

Recurrent = CausalConv | DeltaRule | Mamba2


def state_sizes(nodes: Iterable[Node], slots: int) -> dict[StateShape, int]:
    """The bytes of each state's one allocation."""
    return {node.state: slots * shape_of(node).slot_bytes for node in nodes if isinstance(node, Recurrent)}


def shape_of(node: Recurrent) -> ConvShape | ScanShape:
    return _conv_shape(node) if isinstance(node, CausalConv) else _scan_shape(node)


def _conv_shape(node: CausalConv) -> ConvShape:
    return ConvShape(node.width, node.taps)


def _scan_shape(node: DeltaRule | Mamba2) -> ScanShape:
    if isinstance(node, DeltaRule):
        return ScanShape(node.heads, node.key_heads, node.key_size, node.value_size, node.tiled)
    return ScanShape(node.heads, node.groups, node.state_size, node.head_size)


def launch(node: Recurrent, out: Rows, floats: Mapping[Node, Rows], state: Buffer, runs: Runs) -> Launch:
    """`floats` has the values of its inputs, with any strides."""
    if isinstance(node, CausalConv):
        weights = floats[node.kernel].buffer, floats[node.bias].buffer if node.bias else None
        x = floats[node.x]
        return recurrent.causal_conv(_conv_shape(node), out, state, runs, x, *weights, silu=node.silu)
    if isinstance(node, DeltaRule):
        qkv, gates = (
            (floats[node.q], floats[node.k], floats[node.v]),
            (floats[node.log_decay], floats[node.beta]),
        )
        return recurrent.delta_rule(_scan_shape(node), out, state, runs, qkv, *gates, node.epsilon)
    xbc, vectors = (
        (floats[node.x], floats[node.b], floats[node.c]),
        (floats[node.a].buffer, floats[node.d].buffer),
    )
    return recurrent.mamba2(_scan_shape(node), out, state, runs, xbc, floats[node.dt], *vectors)
