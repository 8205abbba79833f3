"""Which of the CPU's IQ1 to IQ3 matrices get a roomier type, which decodes faster.

It is settled last, from the RAM that the weights and the context leave spare. So it changes neither whether a
model fits, nor where its parts go, nor the default context.

A GPU cannot read the roomier type, so one that streams or caches such a matrix takes it from the file. That
is only done as far as RAM can keep the file's pages too. Beyond that, decoding comes first.
"""

from itertools import accumulate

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
    room = file_room = -host.excess // 2  # the second half is left to other programs, and the file's pages
    offloaded = {name for node in layout.offloaded for name in node.matrices if not settings.is_described}
    nodes = sorted(host.nodes, key=lambda node: isinstance(node, graph.Experts))
    for name, count in {name: count for node in nodes for name, count in node.matrices.items()}.items():
        form = weights.form(name)
        growth = stack_bytes(stored_form(form, True), count) - stack_bytes(form, count)
        if 0 < growth <= room and (in_file := form.nbytes * (name in offloaded)) <= file_room:
            chosen[name] = growth
            room, file_room = room - growth, file_room - in_file
    if not chosen or settings.choice == Choice("reference"):
        return {}
    return chosen if wants_recoding(is_described=settings.is_described) else {}


def only_recoded(layout: Placement, weights: Weights, settings: Settings) -> set[str]:
    """The matrices that RAM will have in no form that a GPU reads. A described CPU may not recode at all."""
    names = [] if settings.is_described else list(recoded_matrices(layout, weights, settings))
    ends, room = accumulate(weights.form(name).nbytes for name in names), -layout.shares[CPU].excess // 2
    return {name for name, end in zip(names, ends, strict=True) if end > room}
