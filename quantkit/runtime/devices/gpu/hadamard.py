"""The GPU launch of a Hadamard transform."""

from typing import TYPE_CHECKING

from quantkit import graph
from quantkit.kernels.cuda.hadamard import hadamard

if TYPE_CHECKING:
    from quantkit.runtime.devices.gpu.lowering import Lowering


def lower(lowering: "Lowering", node: graph.Hadamard) -> None:
    signs = lowering.floats[node.signs] if node.signs else None
    lowering.add(hadamard(lowering.results[node], lowering.floats[node.x], signs, node.block, node.heads))
