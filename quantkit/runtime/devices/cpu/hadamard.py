"""The CPU stage of a Hadamard transform."""

from typing import TYPE_CHECKING

from quantkit import graph
from quantkit.kernels.cpu.hadamard import hadamard

if TYPE_CHECKING:
    from quantkit.runtime.devices.cpu.lowering import Lowering


def add_hadamard(lowering: "Lowering", node: graph.Hadamard) -> None:
    repeats, groups = node.heads
    size = node.width // (repeats * groups) if repeats > 1 else 0
    operands = [lowering.floats[each] for each in node.inputs]
    lowering.add_rowwise(node, hadamard, *operands, block=node.block, heads=node.heads, head_size=size)
