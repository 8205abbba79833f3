"""The recurrent nodes on a GPU: the memory that their state takes, and their launches."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from quantkit.graph.nodes import Node, StateShape
from quantkit.graph.recurrent import CausalConv, DeltaRule, Mamba2
from quantkit.kernels.cuda import recurrent
from quantkit.kernels.cuda.recurrent import ConvShape, ScanShape

if TYPE_CHECKING:
    from quantkit.runtime.devices.gpu.lowering import Lowering

Recurrent = CausalConv | DeltaRule | Mamba2


def state_sizes(nodes: Iterable[Node], slots: int) -> dict[StateShape, int]:
    """The bytes of each state's one allocation."""
    return {
        node.state: slots
        * (shape_of(node).slot_bytes if isinstance(node, Recurrent) else 4 * node.state.values)
        for node in nodes
        if node.state
    }


def shape_of(node: Recurrent) -> ConvShape | ScanShape:
    return _conv_shape(node) if isinstance(node, CausalConv) else _scan_shape(node)


def _conv_shape(node: CausalConv) -> ConvShape:
    return ConvShape(node.width, node.taps, node.dilation)


def _scan_shape(node: DeltaRule | Mamba2) -> ScanShape:
    if isinstance(node, DeltaRule):
        return ScanShape(
            node.heads, node.key_heads, node.key_size, node.value_size, node.tiled, node.by_channel
        )
    return ScanShape(node.heads, node.groups, node.state_size, node.head_size)


def lower(lowering: "Lowering", node: Recurrent) -> None:
    floats = lowering.floats
    place = floats[node], lowering.device.states[node.state], lowering.step.runs
    if isinstance(node, CausalConv):
        weights = floats[node.kernel].buffer, floats[node.bias].buffer if node.bias else None
        launch = recurrent.causal_conv(_conv_shape(node), *place, floats[node.x], *weights, silu=node.silu)
    elif isinstance(node, DeltaRule):
        qkv = floats[node.q], floats[node.k], floats[node.v]
        gates = floats[node.log_decay], floats[node.beta]
        launch = recurrent.delta_rule(_scan_shape(node), *place, qkv, *gates, node.epsilon)
    else:
        xbc = floats[node.x], floats[node.b], floats[node.c]
        vectors = floats[node.a].buffer, floats[node.d].buffer
        launch = recurrent.mamba2(_scan_shape(node), *place, xbc, floats[node.dt], *vectors)
    lowering.add(launch)
