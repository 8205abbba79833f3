"""The Hadamard transform."""

from typing import TYPE_CHECKING

from quantkit import graph
from quantkit.reference import operations
from quantkit.runtime.devices.device import Floats

if TYPE_CHECKING:
    from quantkit.runtime.devices.reference.device import Interpreter


def hadamard(run: "Interpreter", node: graph.Hadamard) -> Floats:
    x, (repeats, groups) = run.values[node.x], node.heads
    x = x.reshape(len(x), repeats, groups, node.width // (repeats * groups)).swapaxes(1, 2).reshape(x.shape)
    return rotated(run, x, node.signs, node.block)


def rotated(run: "Interpreter", x: Floats, signs: graph.Vector | None, block: int) -> Floats:
    return operations.hadamard(x * run.values[signs] if signs else x, block)
