"""The sizes of recurrent states on the CPU. This imports no compiler, so that planning is quick."""

from quantkit.graph import Node
from quantkit.graph.recurrent import CausalConv, DeltaRule, Mamba2
from quantkit.graph.sparse import Pool
from quantkit.kernels.cpu.compiler.memory import GROUP, round_up
from quantkit.kernels.cpu.shapes import StateHeads


def state_heads(node: DeltaRule | Mamba2) -> StateHeads:
    if isinstance(node, DeltaRule):
        return StateHeads(node.key_size, node.value_size)
    return StateHeads(node.state_size, node.head_size)


def slot_values(node: Node) -> int:
    """The float32 values in one slot of a node's state, padding included."""
    if isinstance(node, Pool):
        return 3 * node.halves * round_up(node.width, GROUP)
    if isinstance(node, CausalConv):
        return (node.taps - 1) * round_up(node.width, GROUP)
    return node.heads * state_heads(node).values if isinstance(node, DeltaRule | Mamba2) else 0
