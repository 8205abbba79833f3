"""Which of the CPU's IQ1 to IQ3 matrices get a roomier type, which decodes faster.

It is settled last, from the RAM that the weights and the context leave spare. So it changes neither whether a
model fits, nor where its parts go, nor the default context.
"""

from quantkit import graph
from quantkit.graph.weights import Weights
from quantkit.kernels.backends import Choice
from quantkit.kernels.cpu.recoding import wants_recoding
from quantkit.runtime.devices.cpu.memory import stack_bytes, stored_form
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.layout import Placement


def recoded_matrices(layout: Placement, weights: Weights, settings: Settings) -> dict[str, int]:
    """The bytes that each grows by. Those that every token reads come first, and routed experts last."""
    host, chosen = layout.shares[CPU], {}
    room = -host.excess // 2  # the rest is left to other programs
    nodes = sorted(host.nodes, key=lambda node: isinstance(node, graph.Experts))
    for name, count in {name: count for node in nodes for name, count in node.matrices.items()}.items():
        form = weights.form(name)
        if 0 < (growth := stack_bytes(stored_form(form, True), count) - stack_bytes(form, count)) <= room:
            chosen[name] = growth
            room -= growth
    if not chosen or settings.choice == Choice("reference"):
        return {}
    return chosen if wants_recoding(is_described=settings.is_described) else {}
